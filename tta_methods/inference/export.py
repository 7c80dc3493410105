"""Write an adapted model in its library's format or as ONNX, and verify the file against the method."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tta_methods import method_export
from tta_methods.base import Method, TTAMethod
from tta_methods.data.classes import get_display_names
from tta_methods.errors import InputError, get_first_line, require_extra
from tta_methods.fallback.wrapper import get_active_method, unwrap_method
from tta_methods.io.migrations import get_stored_crop_mode
from tta_methods.io.ownership import OutputKind, lock_output, validate_output, write_output
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.outputs import is_close, make_probe_images
from tta_methods.models.checkpoint import get_loader_for_metadata, load_model, save_model
from tta_methods.models.input_correction import pop_input_correction
from tta_methods.models.loader_registry import get_model_metadata
from tta_methods.models.loaders.onnx_models import ONNX_METADATA_VERSION, OnnxModel, encode_statistics
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.model_copy import copy_model, unwrap_model
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE, STATISTICS_KEY, SourceStatistics
from tta_methods.models.wrapping import build_backbone
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.engine import use_engine

EXPORT_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx", "")
INPUT_CORRECTION_SUFFIXES = (".safetensors", ".onnx")
EXCLUDED_CLASS_BIAS = -1e4
MIN_LOG_PROBABILITY = -30.0  # Lower values, such as those of excluded classes, are compared as equal.
MAX_EMBEDDED_WEIGHT_BYTES = 2 * 10**9  # A protobuf message holds 2 GiB, including the graph.
EXPORT = OutputKind("a new path, which an export requires")

Verifier = Callable[[Path], None]


def validate_export_path(path: Path) -> None:
    """Raise `InputError` unless `path` is new and its suffix names a supported format."""
    if path.suffix not in EXPORT_SUFFIXES:
        raise InputError(
            "The export path must end in .safetensors, .pt, .pth or .onnx, or have no suffix for a "
            f"transformers directory; got {path}."
        )
    if path.exists():
        raise InputError(f"{path} exists. Choose another name for the export.")
    if path.suffix == ".onnx":
        for module in ("onnxscript", "onnxruntime"):
            require_extra(module, "onnx", "Writing ONNX")
        validate_output(_get_external_data_path(path), EXPORT)


def validate_export(method: Method, metadata: ModelMetadata, path: Path) -> None:
    """Raise `InputError` unless `method`, whose model has `metadata`, can be exported to `path`."""
    validate_export_path(path)
    method_export.validate_export(unwrap_method(method))
    if unwrap_method(method).model.is_black_box and path.suffix != ".onnx":
        raise InputError(
            f"An ONNX model can be exported only as ONNX: the path must end in .onnx, got {path}."
        )
    if not (path.suffix or get_loader_for_metadata(metadata).supports_directory_export):
        raise InputError(
            f"Only a transformers model can be exported as a directory. For {metadata.architecture}, the "
            "export path must end in .safetensors, .pt or .onnx."
        )
    correction = method_export.build_input_correction(get_active_method(method), metadata.image_size)
    if correction is not None and path.suffix not in INPUT_CORRECTION_SUFFIXES:
        raise InputError(
            f"{path} cannot hold the active input correction, and without it would not predict like "
            f"{method.name}. Export to ONNX (.onnx) or to .safetensors, which hold it."
        )


@contextmanager
def lock_export(path: Path) -> Iterator[None]:
    """Lock the export `path`, and delete the lock file afterwards.

    Deleting a lock file lets two later writers hold different locks. That is safe here, because an export
    never replaces an existing file.
    """
    lock = lock_output(path, EXPORT)
    try:
        yield
    finally:
        lock.release()
        lock.path.with_name(f".{lock.path.name}.lock").unlink(missing_ok=True)


def export_model(method: Method, source_model: nn.Module, path: Path) -> None:
    """Write the inference model of `method` to `path`, in the format of its suffix.

    Args:
        method: The adapted method.
        source_model: The model that `method` was built from, with its metadata.
        path: A new file or directory. It is created only if it reopens with the predictions of `method`.
    """
    metadata = get_model_metadata(source_model)
    validate_export(method, metadata, path)
    verify = partial(_verify_export, get_active_method(method), source_model, path)
    with lock_export(path):
        model = metadata.attach(method.export())
        if path.suffix == ".onnx":
            write = _write_edited_onnx if isinstance(model, OnnxModel) else _write_traced_onnx
            write(model, metadata, path, verify)
            return
        with write_output(path, EXPORT) as temporary:
            if path.suffix == ".safetensors":
                save_model(model, temporary)
            else:
                _write_library_format(model, metadata, temporary, is_directory=not path.suffix)
            verify(temporary)


def _verify_export(method: TTAMethod, source_model: nn.Module, path: Path, staged_path: Path) -> None:
    """Raise `InputError` unless `staged_path`, which becomes `path`, reopens and predicts like `method`."""
    failure = f"The export {path} was not written"
    advice = "Export to another format, or keep the method's state."
    try:
        backbone = _reopen_export(staged_path, path.suffix, source_model)
    except (InputError, RuntimeError) as error:
        cause = " ".join(str(error).replace(str(staged_path), str(path)).split()).rstrip(".")
        raise InputError(f"{failure}, because it cannot be opened again: {cause}. {advice}") from error
    images = make_probe_images((3, *get_model_metadata(source_model).image_size))
    images = (255 * images).round() / 255  # an ONNX model may take uint8 pixels
    for image in images.split(1):  # ONNX was traced with another batch size
        with torch.no_grad(), use_engine("plain"):
            logits = [backbone.logits(image), method_export.compute_frozen_logits(method, image)]
        actual, expected = (values.log_softmax(1).clamp(min=MIN_LOG_PROBABILITY) for values in logits)
        if not expected.isfinite().all():
            raise InputError(f"{failure}, because the logits of {method.name} are not finite.")
        if not is_close(actual, expected):
            difference = f"have the shape {tuple(actual.shape)}"
            if actual.shape == expected.shape:
                difference = f"differ by up to {float((actual - expected).abs().max()):.3g}"
            raise InputError(
                f"{failure}, because it does not predict like {method.name}: on a probe image, its "
                f"log-probabilities {difference}. {advice}"
            )


def _reopen_export(path: Path, suffix: str, source_model: nn.Module) -> Backbone:
    """Return the backbone of the export at `path`, opened as a user opens the format `suffix`."""
    metadata = get_model_metadata(source_model)
    if suffix in (".pt", ".pth"):
        model = copy_model(unwrap_model(source_model)).float().cpu()
        model.load_state_dict(torch.load(path))
        return _build_cpu_backbone(model, metadata, metadata.class_indices)
    model = load_model(path, source_model if suffix == ".safetensors" and metadata.is_user_module else "")
    return _build_cpu_backbone(model, get_model_metadata(model), None if suffix else metadata.class_indices)


def _write_library_format(model: nn.Module, metadata: ModelMetadata, path: Path, is_directory: bool) -> None:
    _exclude_other_classes(model, metadata)
    if is_directory:
        get_loader_for_metadata(metadata).save_directory(model, metadata, path)
        return
    with path.open("wb") as file:  # Given a path, torch.save discards the errno of a failure.
        torch.save(model.state_dict(), file)


def _exclude_other_classes(model: nn.Module, metadata: ModelMetadata) -> None:
    """Lower the bias of the classes outside the subset, for a format that keeps all outputs of `model`."""
    if metadata.class_indices:
        bias = torch.full((metadata.num_classes,), EXCLUDED_CLASS_BIAS)
        bias[list(metadata.class_indices)] = 0
        _build_cpu_backbone(model, metadata, list(range(metadata.num_classes))).shift_logits(model, bias)


def _build_cpu_backbone(
    model: nn.Module, metadata: ModelMetadata, class_indices: list[int] | None
) -> Backbone:
    runtime = Runtime.resolve("cpu", "fp32", "plain")
    return build_backbone(model, runtime, metadata.mean, metadata.std, class_indices)


class _OnnxWrapper(nn.Module):
    """Maps normalized RGB images to the method's logits."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.logits(images * self.backbone.std + self.backbone.mean)


def _write_traced_onnx(model: nn.Module, metadata: ModelMetadata, path: Path, verify: Verifier) -> None:
    backbone = _build_cpu_backbone(model, metadata, metadata.class_indices)
    try:
        with use_engine("plain"), warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                _OnnxWrapper(backbone).eval(),
                (torch.zeros(2, 3, *metadata.image_size),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise InputError(f"torch cannot write this {metadata.architecture} as ONNX: {cause}") from error
    program.model.metadata_props.update(_get_onnx_properties(backbone, metadata))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    weight_bytes = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())
    _write_onnx_model(program.model_proto, weight_bytes, path, verify)


def _write_edited_onnx(model: Any, metadata: ModelMetadata, path: Path, verify: Verifier) -> None:
    """Write the file of `model`, an `OnnxModel`, with the corrections that were added to it."""
    import onnx

    from tta_methods.inference.onnx_editing import insert_input_correction, insert_logit_shift

    signature, backbone = model.session.signature, _build_cpu_backbone(model, metadata, None)
    properties = _get_onnx_properties(backbone, replace(metadata, class_indices=None))
    if metadata.class_indices:
        properties["class_indices"] = json.dumps(metadata.class_indices)
    proto = onnx.load(model.session.path, "protobuf")
    onnx.helper.set_model_props(
        proto, {entry.key: entry.value for entry in proto.metadata_props} | properties
    )
    if (correction := pop_input_correction(model)) is not None:
        insert_input_correction(proto, signature, correction)
    _exclude_other_classes(model, metadata)
    if model.logit_shift is not None:
        insert_logit_shift(proto, signature, model.logit_shift)
    weight_bytes = sum(file.stat().st_size for file in (model.session.path, *signature.data_files))
    _write_onnx_model(proto, weight_bytes, path, verify)


def _get_onnx_properties(backbone: Backbone, metadata: ModelMetadata) -> dict[str, str]:
    properties = {
        "format_version": ONNX_METADATA_VERSION,
        "task": metadata.task,
        "architecture": metadata.architecture,
        "classes": get_display_names(metadata.label_space),
        "image_size": metadata.image_size,
        "interpolation": metadata.interpolation,
        "crop_mode": get_stored_crop_mode("squash" if backbone.segments else metadata.crop_mode),
        "crop_pct": 1.0 if backbone.segments else metadata.crop_pct,
        "mean": backbone.mean.flatten().expand(3).tolist(),
        "std": backbone.std.flatten().expand(3).tolist(),
    }
    flags = {
        "has_input_correction": backbone.has_input_correction,
        "reduce_labels": metadata.reduce_labels,
        "needs_transform": metadata.needs_transform,
    }
    properties |= {name: True for name, is_set in flags.items() if is_set}
    if statistics := getattr(backbone.network, STATISTICS_ATTRIBUTE, None):
        input_statistics = SourceStatistics(input=statistics.input, image_count=statistics.image_count)
        properties[STATISTICS_KEY] = encode_statistics(input_statistics)
    return {key: json.dumps(value) for key, value in properties.items()}


def _write_onnx_model(proto: Any, weight_bytes: int, path: Path, verify: Verifier) -> None:
    """Weights that exceed protobuf's size limit become external data, which is committed before the graph."""
    import onnx

    with write_output(path, EXPORT) as graph_file:
        if weight_bytes <= MAX_EMBEDDED_WEIGHT_BYTES:
            graph_file.write_bytes(proto.SerializeToString())
            verify(graph_file)
            return
        # The graph stores the data file's name, so both are staged under their final names.
        with (
            write_output(_get_external_data_path(path), EXPORT) as data_file,
            tempfile.TemporaryDirectory(prefix=graph_file.name, dir=graph_file.parent) as staging_directory,
        ):
            staged_path = Path(staging_directory, path.name)
            onnx.save(
                proto, staged_path, save_as_external_data=True, location=_get_external_data_path(path).name
            )
            verify(staged_path)
            _get_external_data_path(staged_path).replace(data_file)
            staged_path.replace(graph_file)


def _get_external_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
