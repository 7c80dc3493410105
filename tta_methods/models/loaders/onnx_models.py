"""ONNX files, run by ONNX Runtime on the CPU as black boxes: without gradients or features."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tta_methods.data.images import FULL_FRAME_CROP
from tta_methods.errors import (
    InputError,
    format_truncated_list,
    get_first_line,
    require_extra,
    validate_format_version,
)
from tta_methods.io.files import hash_file, hash_values
from tta_methods.io.migrations import RENAMED_CROP_MODES
from tta_methods.models.backbones.backbone import (
    Backbone,
    BackboneOutput,
    convert_to_grayscale,
    expand_binary_logits,
)
from tta_methods.models.backbones.outputs import invert_activation
from tta_methods.models.backbones.segmenter import resize_maps
from tta_methods.models.loader_registry import ModelLoader, ModelSpec, register_loader
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE, STATISTICS_KEY, SourceStatistics
from tta_methods.models.weight_files import Weights
from tta_methods.runtime.device import Runtime

ONNX_METADATA_VERSION = 1
INPUT_DTYPES = ("float32", "float16", "float64", "uint8")
CHANNEL_COUNTS = (1, 3)
# Operators that may follow the final activation without changing its meaning.
PASS_THROUGH_OPERATORS = {
    "Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze", "Transpose",
}  # fmt: skip
SIGMOID_EPSILON = 1e-7
ORT_FATAL_SEVERITY = 4  # Errors are raised, so ONNX Runtime need not log them too.


@dataclass(frozen=True)
class OnnxSignature:
    """The interface of an ONNX graph. A dimension that is not fixed is 0.

    Attributes:
        input_name: The name of the image input.
        input_dtype: Its NumPy type, one of `INPUT_DTYPES`.
        input_shape: Its batch size, channel count, height and width.
        is_channels_last: Whether its layout is NHWC.
        output_name: The name of the output with the class scores.
        final_operator: The operator that computes those scores, such as "Softmax".
        task: "classification" or "segmentation".
        properties: The metadata of an export of this package, or nothing for another file.
        data_files: The external data files.
    """

    input_name: str
    input_dtype: str
    input_shape: tuple[int, ...]
    is_channels_last: bool
    output_name: str
    final_operator: str
    task: str
    properties: Mapping[str, Any]
    data_files: tuple[Path, ...]


def is_onnx_path(path: str | Path) -> bool:
    """Return whether the suffix of `path` is that of an ONNX file."""
    return Path(path).suffix.lower() == ".onnx"


def read_onnx_signature(path: Path) -> OnnxSignature:
    """Return the interface of the ONNX file `path`, or raise `InputError` if it is not supported."""
    if not path.is_file():
        raise InputError(f"There is no ONNX file at {path}.")
    for module in ("onnx", "onnxruntime"):
        require_extra(module, "onnx", "Running an ONNX model")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(f"{path} is not a valid ONNX file: {get_first_line(error)}") from error
    graph = model.graph
    if not graph.output:
        raise InputError(f"{path} is not a valid ONNX file: it has no graph outputs.")
    weight_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weight_names]
    if len(inputs) != 1:
        names = format_truncated_list([value.name for value in inputs])
        raise InputError(f"{path} must have one input, a batch of images, but it has {len(inputs)}: {names}.")
    dtype, shape = _get_dtype(inputs[0]), _get_shape(inputs[0])
    is_channels_last = len(shape) == 4 and shape[1] not in CHANNEL_COUNTS and shape[3] in CHANNEL_COUNTS
    if dtype not in INPUT_DTYPES or len(shape) != 4 or not (is_channels_last or shape[1] in (0, 1, 3)):
        raise InputError(
            f"The input of {path} must be a float or uint8 batch of images with 1 or 3 channels, as NCHW or "
            f"NHWC, but it is {dtype} of shape {[size or '?' for size in shape]}."
        )
    output = _select_output(graph.output, path)
    output_shape = _get_shape(output)
    is_dense = len(output_shape) == 4 and output_shape[1:].count(1) < 2
    properties = _parse_properties({entry.key: entry.value for entry in model.metadata_props}, path)
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    locations = {
        entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
    }
    return OnnxSignature(
        input_name=inputs[0].name,
        input_dtype=dtype,
        input_shape=tuple(shape[axis] for axis in (0, 3, 1, 2)) if is_channels_last else shape,
        is_channels_last=is_channels_last,
        output_name=output.name,
        final_operator=getattr(find_final_node(graph, output.name), "op_type", ""),
        task=properties.get("task", "segmentation" if is_dense else "classification"),
        properties=properties,
        data_files=tuple(path.parent / location for location in sorted(locations)),
    )


def _get_dtype(value: Any) -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    element_type = value.type.tensor_type.elem_type
    return tensor_dtype_to_np_dtype(element_type).name if element_type else "no tensor"


def _get_shape(value: Any) -> tuple[int, ...]:
    return tuple(max(0, dimension.dim_value) for dimension in value.type.tensor_type.shape.dim)


def _select_output(outputs: Sequence[Any], path: Path) -> Any:
    """Return the only float output, or else the one named "logits"."""
    candidates = [value for value in outputs if _get_dtype(value).startswith("float")]
    if len(candidates) > 1 and not any("boxes" in value.name for value in candidates):
        candidates = [value for value in candidates if value.name == "logits"]
    if len(candidates) != 1:
        descriptions = [f"{value.name} ({_get_dtype(value)})" for value in outputs]
        raise InputError(
            f"{path} must have one float output with the class scores, or one named 'logits', but it has "
            f"{format_truncated_list(descriptions)}. Object detectors are not supported."
        )
    return candidates[0]


def find_final_node(graph: Any, output_name: str) -> Any:
    """Return the node of `graph` that computes `output_name`, before `PASS_THROUGH_OPERATORS`, or None."""
    for node in reversed(graph.node):  # in topological order
        if output_name in node.output:
            if node.op_type not in PASS_THROUGH_OPERATORS:
                return node
            output_name = node.input[0]
    return None


def _parse_properties(stored: Mapping[str, str], path: Path) -> dict[str, Any]:
    """Return the metadata that an export wrote, without the entries that other tools have added."""
    if not {"format_version", "crop_mode"} <= stored.keys():
        return {}
    names = {*ModelMetadata.__dataclass_fields__, "format_version", "has_input_correction", STATISTICS_KEY}
    try:
        properties = {key: json.loads(value) for key, value in stored.items() if key in names}
    except ValueError as error:
        raise InputError(f"The metadata values of {path} must be JSON: {error}") from error
    validate_format_version(properties.pop("format_version"), ONNX_METADATA_VERSION, path)
    return properties | {
        "crop_mode": RENAMED_CROP_MODES.get(properties["crop_mode"], properties["crop_mode"])
    }


def encode_statistics(statistics: SourceStatistics) -> dict[str, Any]:
    """Return `statistics` as a JSON value for the metadata of an export."""
    tensors, header = statistics.to_tensors()
    content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    return {"header": header, "tensors": base64.b64encode(content).decode()}


class OnnxSession:
    """An ONNX Runtime session for the file `path` with `signature`. Copies of a model share it."""

    def __init__(self, path: Path, signature: OnnxSignature) -> None:
        import onnxruntime

        self.path, self.signature = path, signature
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = ORT_FATAL_SEVERITY
        # Spinning threads would compete with torch's, which run between two calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
            raise InputError(f"ONNX Runtime cannot load {path}: {get_first_line(error)}") from error

    def __deepcopy__(self, memo: object) -> "OnnxSession":
        return self

    def run_batch(self, inputs: np.ndarray) -> np.ndarray:
        """Return the scores of `inputs`, in the graph's layout and type. A fixed batch size is padded."""
        signature = self.signature
        batch_size = signature.input_shape[0] or len(inputs)
        outputs = []
        for start in range(0, len(inputs), batch_size):
            batch = inputs[start : start + batch_size]
            padded = batch if len(batch) == batch_size else np.resize(batch, (batch_size, *batch.shape[1:]))
            try:
                (scores,) = self._session.run([signature.output_name], {signature.input_name: padded})
            except Exception as error:
                cause = " ".join(str(error).split())
                raise ValueError(f"{self.path} fails on an input of shape {padded.shape}: {cause}") from error
            if batch_size == 1 and scores.ndim < 2:  # `squeeze()` also removes the batch dimension
                scores = scores.reshape(1, -1)
            outputs.append(scores[: len(batch)])
        return np.concatenate(outputs)


class OnnxModel(nn.Module):
    """Maps normalized NCHW images to logits through `session`. A uint8 graph takes images in [0, 1].

    Attributes:
        fingerprint: A hash of the file and its external data.
        has_input_correction: Whether the graph corrects its input, as an export of Keel may.
        takes_raw_pixels: Whether the graph normalizes its input itself.
        logit_shift: Added to the logits of a classifier, shape `(num_outputs,)`. An export sets it.
    """

    def __init__(self, session: OnnxSession) -> None:
        super().__init__()
        signature = session.signature
        self.session = session
        self.fingerprint = hash_values(*map(hash_file, (session.path, *signature.data_files)))
        self.has_input_correction = bool(signature.properties.get("has_input_correction"))
        self.takes_raw_pixels = signature.input_dtype == "uint8"
        self.logit_shift: Tensor | None = None

    def forward(self, images: Tensor) -> Tensor:
        """Return the fp32 logits of `images`, shape `(batch_size, channels, height, width)`."""
        signature = self.session.signature
        inputs = images.detach().float().cpu()
        if signature.input_shape[1] == 1:
            inputs = convert_to_grayscale(inputs)
        if self.takes_raw_pixels:
            inputs = (255 * inputs).nan_to_num().round().clamp(0, 255)
        if signature.is_channels_last:
            inputs = inputs.movedim(1, -1)
        array = np.ascontiguousarray(inputs.numpy(), signature.input_dtype)
        scores = torch.from_numpy(self.session.run_batch(array)).to(images.device, torch.float32)
        if signature.task == "segmentation":
            scores = scores.movedim(-1, 1) if signature.is_channels_last else scores
        elif scores.shape[1:].numel() == max(scores.shape[1:], default=1):
            scores = scores.reshape(len(scores), -1)
        if signature.final_operator == "Sigmoid":
            scores = scores.logit(SIGMOID_EPSILON)
        elif signature.final_operator == "Softmax":
            scores = invert_activation(scores, "softmax")
        return scores if self.logit_shift is None else scores + self.logit_shift.to(scores)


class OnnxBackbone(Backbone):
    """The backbone of an `OnnxModel`. It takes the arguments of `Backbone`."""

    is_black_box = True

    def __init__(
        self, network: OnnxModel, mean: Sequence[float], std: Sequence[float], runtime: Runtime, *args: Any
    ) -> None:
        if network.takes_raw_pixels and (any(mean) or set(std) != {1}):
            raise InputError(
                f"{network.session.path} takes uint8 pixels and normalizes them itself, so mean and std must "
                f"be omitted; got mean={list(mean)}, std={list(std)}."
            )
        # The graph determines the precision, and a CUDA graph cannot capture a call to ONNX Runtime.
        super().__init__(network, mean, std, replace(runtime, precision="fp32", engine="eager"), *args)

    @property
    def has_input_correction(self) -> bool:
        return super().has_input_correction or self.network.has_input_correction

    def shift_logits(self, network: Any, shift: Tensor) -> None:
        total = torch.zeros(self.outputs.num_outputs)
        indices = slice(None) if self.class_indices is None else self.class_indices.cpu()
        total[indices] = shift[1] - shift[0] if len(total) == 1 else shift
        network.logit_shift = total if network.logit_shift is None else total + network.logit_shift


class OnnxSegmenter(OnnxBackbone):
    """The backbone of an ONNX segmentation model."""

    segments = True

    def forward(self, images: Tensor, *, tokens: bool = True) -> BackboneOutput:
        """Return the logits of `images` at their size. `tokens` is unused."""
        maps = expand_binary_logits(self.network(self.normalize_images(images)))
        logits = resize_maps(maps, images.shape[2:])
        return BackboneOutput(logits, logits)


def load_onnx_model(path: Path, image_size: list[int] | None = None) -> OnnxModel:
    """Return the ONNX file `path` as a module with metadata. `image_size` is required if it is not fixed."""
    signature = read_onnx_signature(path)
    for data_file in signature.data_files:
        if not data_file.is_file():
            raise InputError(f"{path} stores its weights as external data in {data_file}, which is missing.")
    size = _resolve_image_size(signature, image_size, path)
    model = OnnxModel(OnnxSession(path, signature)).eval()
    try:
        shape = model(torch.zeros(1, 3, *size)).shape
    except ValueError as error:
        raise InputError(str(error)) from error
    if len(shape) != (4 if signature.task == "segmentation" else 2):
        raise InputError(
            f"The output of {path} must have the shape (batch_size, num_classes), or (batch_size, "
            f"num_classes, height, width), but it is {tuple(shape)}. Object detectors are not supported."
        )
    if signature.final_operator == "Sigmoid" and shape[1] > 1:
        raise InputError(
            f"{path} ends in a sigmoid over {shape[1]} outputs, as a multi-label model does. Every method "
            "assumes a softmax with one class per image."
        )
    fields: dict[str, Any] = {
        "architecture": path.name,
        "classes": None,
        "mean": [0.0] * 3 if model.takes_raw_pixels else [],
        "std": [1.0] * 3 if model.takes_raw_pixels else [],
        "interpolation": "bilinear",
        **FULL_FRAME_CROP,
        **signature.properties,
        "task": signature.task,
        "num_classes": shape[1],
        "image_size": size,
    }
    fields.pop("has_input_correction", None)
    if encoded := fields.pop(STATISTICS_KEY, None):
        tensors = safetensors.torch.load(base64.b64decode(encoded["tensors"]))
        setattr(model, STATISTICS_ATTRIBUTE, SourceStatistics.from_tensors(tensors, encoded["header"], path))
    if fields["classes"] == list(map(str, range(shape[1]))):  # an export of a model without class names
        fields["classes"] = None
    return ModelMetadata(**fields).attach(model)


def _resolve_image_size(signature: OnnxSignature, image_size: list[int] | None, path: Path) -> list[int]:
    graph_size = list(signature.input_shape[2:])
    size = image_size or (graph_size if all(graph_size) else signature.properties.get("image_size"))
    if not size:
        raise InputError(
            f"{path} takes images of any size, so the size that it was trained on is required: pass "
            "image_size, or set MODEL.IMAGE_SIZE."
        )
    if any(fixed not in (0, side) for fixed, side in zip(graph_size, size, strict=True)):
        raise InputError(f"{path} takes images with a height and width of {graph_size} pixels, not {size}.")
    return size


@register_loader("onnx")
class OnnxLoader(ModelLoader):
    """Loads a file whose name ends in .onnx."""

    priority = 0
    is_imagenet_only = False

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        return is_onnx_path(name)

    def create(self, spec: ModelSpec) -> OnnxModel:
        if not spec.pretrained or spec.num_classes:
            raise InputError(f"{spec.name} cannot be trained: an ONNX model provides no gradients.")
        return load_onnx_model(Path(spec.name), spec.image_size)

    def get_backbone_class(self, model: Any) -> type[Backbone] | None:
        if not isinstance(model, OnnxModel):
            return None
        return OnnxSegmenter if model.session.signature.task == "segmentation" else OnnxBackbone

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        raise InputError(f"{spec.name} holds its own weights, so those of {path} cannot be loaded into it.")
