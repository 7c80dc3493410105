"""What a forward pass shows about a model's outputs: their number, their activation, and the head."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError, format_truncated_list

RELATIVE_TOLERANCE = 1e-3  # of the largest absolute value
MIN_PROBABILITY = 1e-37  # just above the smallest normal float32
HEAD_ATTRIBUTE_NAMES = {"classifier", "fc", "head", "heads", "last_linear"}

Activation = Literal["none", "softmax", "log_softmax", "sigmoid"]


@dataclass(frozen=True)
class ModuleCall:
    """One call of a submodule.

    Attributes:
        name: The qualified name of the submodule.
        module: The submodule.
        input_shape: The shape of its first argument, or () if that is no tensor.
        output_shape: The shape of its first output, or () if that is no tensor.
        inputs: The first argument as `(batch_size, width)`, if it has one vector per image.
        outputs: The same for the first output.
    """

    name: str
    module: Any
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    inputs: Tensor | None
    outputs: Tensor | None


@dataclass(frozen=True)
class OutputSpec:
    """The outputs of a model. Submodules are given by their qualified names.

    Attributes:
        num_outputs: The number of outputs per image or pixel, or 0 if it is unknown.
        activation: The function that the model applies to its logits.
        logits_module_name: The submodule whose output enters `activation`, if there is one.
        head_name: The linear layer or 1 × 1 convolution that produces the logits, alone or with others.
        classifier_name: The submodule that maps the head's input to the logits on its own, if there is one.
        output_layer_names: The linear layers and convolutions with `num_outputs` channels, in call order.
        is_head_removed: Whether the outputs come from an `nn.Identity` that replaces a head.
        input_shape: The `(channels, height, width)` of the probe images, or None if the model has not run.
    """

    num_outputs: int
    activation: Activation = "none"
    logits_module_name: str | None = None
    head_name: str | None = None
    classifier_name: str | None = None
    output_layer_names: tuple[str, ...] = ()
    is_head_removed: bool = False
    input_shape: tuple[int, ...] | None = None

    @property
    def is_grayscale(self) -> bool:
        """Whether the model takes only images with one channel."""
        return self.input_shape is not None and self.input_shape[0] == 1

    @property
    def image_size(self) -> tuple[int, ...] | None:
        """The height and width of the probe images."""
        return self.input_shape and self.input_shape[1:]


def make_probe_images(shape: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Return two fixed random images in [0, 1] on `device`, each of `shape`."""
    return torch.rand(2, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device)


@contextmanager
def record_calls(network: nn.Module) -> Iterator[list[ModuleCall]]:
    """Yield a list that collects the calls of the submodules of `network`, in the order of their returns."""
    calls: list[ModuleCall] = []
    names = {module: name for name, module in network.named_modules() if name}

    def record_call(module: nn.Module, args: tuple, output: Any) -> None:
        tensors = [get_first_tensor(args), get_first_tensor(output)]
        input_shape, output_shape = (() if tensor is None else tuple(tensor.shape) for tensor in tensors)
        calls.append(
            ModuleCall(names[module], module, input_shape, output_shape, *map(_copy_vectors, tensors))
        )

    with ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # which does not support hooks
                hooks.enter_context(module.register_forward_hook(record_call))
        yield calls


def get_first_tensor(value: Any) -> Any:
    """Return `value` or, of a tuple, its first element. Return None if that is no tensor."""
    value = value[0] if isinstance(value, tuple) and value else value
    return value if isinstance(value, Tensor) else None


def _copy_vectors(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.ndim or not tensor.is_floating_point() or tensor.shape[2:].numel() != 1:
        return None
    return tensor.detach().reshape(len(tensor), tensor.shape[1:].numel()).float().clone()


def get_output_tensor(output: Any) -> Tensor:
    """Return the tensor in a model's `output`. Raise `InputError` if it is not that of a classifier."""
    while isinstance(output, tuple) and len(output) == 1:
        output = output[0]
    if isinstance(output, Tensor):
        return output
    fields = output[0] if isinstance(output, list) and output else output
    keys = [str(key) for key in fields] if isinstance(fields, Mapping) else []
    if any("boxes" in key for key in keys):
        raise InputError(
            f"This model is an object detector: it returns {format_truncated_list(keys)}. Only classifiers "
            "and semantic segmentation models are supported."
        )
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(logits, Tensor):
        return logits
    content = f" with {format_truncated_list(keys)}" if keys else ""
    raise InputError(
        f"The model must return a tensor of logits, not a {type(output).__name__}{content}. Wrap a "
        "classifier in a module that returns only its logits. Object detectors are not supported."
    )


def validate_output_shape(outputs: Tensor, batch_size: int) -> None:
    """Raise `InputError` unless `outputs` has one vector of class scores for each of `batch_size` images."""
    shape = tuple(outputs.shape)
    if outputs.ndim == 4:
        raise InputError(
            f"This model returns maps of shape {shape}. To segment, use a SegFormer of transformers, or a "
            "model from `tta-bench fit`."
        )
    if outputs.ndim > 2 or shape[:1] != (batch_size,) or not outputs.is_floating_point():
        raise InputError(
            f"The model must return float logits of shape (batch_size, num_classes), but for {batch_size} "
            f"images it returns {outputs.dtype} of shape {shape}. Object detectors, and models that return "
            "tokens or class indices, are not supported."
        )


def is_close(actual: Tensor | None, expected: Tensor) -> bool:
    """Return whether `actual` equals `expected`, up to `RELATIVE_TOLERANCE` of the largest finite value."""
    if actual is None or actual.shape != expected.shape:
        return False
    tolerance = RELATIVE_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def invert_activation(outputs: Tensor, activation: Activation) -> Tensor:
    """Return logits, up to a constant per image, whose `activation` gives `outputs`."""
    if activation == "softmax":
        return outputs.float().clamp(min=MIN_PROBABILITY).log()
    return outputs


def observe_outputs(outputs: Tensor, calls: Sequence[ModuleCall]) -> OutputSpec:
    """Describe `outputs`, shape `(batch_size, num_outputs, ...)`, given the `calls` that produced them."""
    layers = [
        call
        for call in calls
        if isinstance(call.module, nn.Linear | nn.Conv2d) and call.output_shape[:2] == outputs.shape[:2]
    ]
    layer_names = tuple(dict.fromkeys(call.name for call in layers))
    if outputs.ndim > 2:
        head_name = layers[-1].name if layers else None
        return OutputSpec(outputs.shape[1], head_name=head_name, output_layer_names=layer_names)

    last_calls = {call.name: call for call in calls}.values()
    candidates = [
        call for call in last_calls if call.outputs is not None and call.outputs.shape == outputs.shape
    ]
    activation, logits_call = _find_activation(outputs, candidates)
    logits: Any = logits_call.outputs if logits_call else outputs
    matches = [call for call in candidates if is_close(call.outputs, logits)]
    heads = [call for call in layers if call.outputs is not None]
    # If several layers add up to the logits, as under LoRA or distillation, the head is the widest.
    exact_names = {call.name for call in matches}
    head = max(
        reversed(heads), key=lambda call: (call.name in exact_names, call.input_shape[1]), default=None
    )
    classifiers = [
        call for call in matches if head and head.inputs is not None and is_close(call.inputs, head.inputs)
    ]
    has_identity_head = any(
        isinstance(call.module, nn.Identity) and call.name.rpartition(".")[2] in HEAD_ATTRIBUTE_NAMES
        for call in matches
    )
    return OutputSpec(
        num_outputs=outputs.shape[1],
        activation=activation,
        logits_module_name=logits_call.name if logits_call else None,
        head_name=head.name if head else None,
        classifier_name=classifiers[-1].name if classifiers else None,
        output_layer_names=layer_names,
        is_head_removed=has_identity_head and not classifiers,
    )


def _find_activation(outputs: Tensor, candidates: Sequence[Any]) -> tuple[Activation, ModuleCall | None]:
    """Return the activation that produced `outputs`, and the last of the `candidates` that is its input."""
    ones = torch.ones_like(outputs[:, 0])
    is_in_unit_range = bool(outputs.min() >= 0 and outputs.max() <= 1)
    activation: Activation
    if outputs.shape[1] > 1 and is_in_unit_range and is_close(outputs.sum(1), ones):
        activation, apply_activation = "softmax", lambda logits: logits.softmax(1)
    elif outputs.shape[1] > 1 and is_close(outputs.exp().sum(1), ones):
        activation, apply_activation = "log_softmax", lambda logits: logits.log_softmax(1)
    elif is_in_unit_range:
        activation, apply_activation = "sigmoid", torch.sigmoid
    else:
        return "none", None
    expected = invert_activation(outputs, activation)
    for call in reversed(candidates):
        actual = invert_activation(apply_activation(call.outputs), activation)
        if is_close(actual, expected) and not call.outputs.equal(outputs):
            return activation, call
    return "none" if activation == "sigmoid" else activation, None
