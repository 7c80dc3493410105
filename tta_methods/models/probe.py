"""The check at load: run a copy of the user's model, and choose a backbone that reproduces its logits."""

import inspect
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tta_methods.errors import InputError, get_first_line
from tta_methods.models.backbones.backbone import Backbone, expand_binary_logits, has_grayscale_input
from tta_methods.models.backbones.generic_vit import GenericViT, find_token_layout
from tta_methods.models.backbones.outputs import (
    ModuleCall,
    OutputSpec,
    get_output_tensor,
    is_close,
    make_probe_images,
    observe_outputs,
    record_calls,
    validate_output_shape,
)
from tta_methods.models.backbones.segmenter import resize_maps
from tta_methods.models.backbones.vit import ViT
from tta_methods.models.backbones.wrapped_vit import WrappedViT, find_encoder_name
from tta_methods.models.input_correction import pop_input_correction
from tta_methods.models.loader_registry import list_loaders
from tta_methods.models.metadata import METADATA_ATTRIBUTE
from tta_methods.models.model_copy import copy_model, unwrap_model
from tta_methods.models.probe_cache import compute_structure_key
from tta_methods.runtime.device import Runtime
from tta_methods.runtime.engine import use_engine

FALLBACK_IMAGE_SIDES = (32, 64, 224, 28, 16, 8, 96, 128, 256, 299, 384)  # for a model that declares no size
SEGMENTATION_IMAGE_SIDE = 64
MAX_CACHED_PROBES = 128
SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError)


@dataclass(frozen=True)
class ModelProbe:
    """What a forward pass showed about a model.

    Attributes:
        outputs: The number of outputs, their activation and the head.
        backbone_class: The backbone that reproduces the model's logits.
        backbone_options: Its additional constructor arguments.
        patch_error: Why the patch tokens of a ViT in the model cannot be used, if they cannot.
    """

    outputs: OutputSpec
    backbone_class: type[Backbone] = Backbone
    backbone_options: dict[str, Any] = field(default_factory=dict)
    patch_error: str | None = None

    def create_backbone(
        self,
        network: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        runtime: Runtime,
        class_indices: Sequence[int] | None = None,
    ) -> Backbone:
        """Return the backbone of `network`. `mean`, `std`, `runtime` and `class_indices` are `Backbone`'s."""
        return self.backbone_class(
            network, mean, std, runtime, class_indices, self.outputs, **self.backbone_options
        )


_probes: dict[Hashable, ModelProbe] = {}


def get_backbone_class(model: nn.Module) -> type[Backbone]:
    """Return the `Backbone` class that a loader declares for `model`. `probe_model` may choose another."""
    classes = (loader.get_backbone_class(unwrap_model(model)) for loader in list_loaders())
    return next(filter(None, classes), Backbone)


def probe_model(model: nn.Module, image_size: Sequence[int] | None = None) -> ModelProbe:
    """Run a copy of `model` on probe images, unless a model of the same structure has been run.

    Args:
        model: The user's module. It is neither called nor modified.
        image_size: The `(height, width)` or `(channels, height, width)` that it must accept. By default, the
            first of its declared sizes and of `FALLBACK_IMAGE_SIDES` that it accepts.

    Returns:
        The observations. If the model accepts none of the default sizes, `outputs.input_shape` is None and
        its last linear layer is assumed to be the head.

    Raises:
        InputError: If the model is no classifier, cannot run, or cannot be separated from its copy.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    model = unwrap_model(model)
    key = _get_cache_key(model, image_size)
    probe = _probes.get(key)
    if probe is None or (image_size and probe.outputs.image_size != tuple(image_size[-2:])):
        device = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
        runtime = Runtime(device, "fp32")
        with (
            runtime.select_device(),
            runtime.use_full_precision(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            use_engine("eager"),
        ):
            probe = _run_probe(model, image_size, runtime)
        _store_probe(key, probe)
    return probe


def share_probe(copy: nn.Module, probe: ModelProbe) -> None:
    """Make `probe_model` return `probe`, the result for another model, for its equivalent `copy`."""
    _store_probe(_get_cache_key(copy, None), probe)


def _get_cache_key(model: nn.Module, image_size: Sequence[int] | None) -> tuple[Hashable, tuple[int, ...]]:
    known_size = image_size or getattr(getattr(model, METADATA_ATTRIBUTE, None), "image_size", None)
    return compute_structure_key(model), tuple(known_size or ())


def _store_probe(key: tuple[Hashable, tuple[int, ...]], probe: ModelProbe) -> None:
    if len(_probes) >= MAX_CACHED_PROBES:
        _probes.clear()
    _probes[key] = _probes[key[0], probe.outputs.image_size] = probe


def _run_probe(model: nn.Module, image_size: Sequence[int] | None, runtime: Runtime) -> ModelProbe:
    name = type(model).__name__
    if not isinstance(model, torch.jit.ScriptModule):
        first_parameter = next(iter(inspect.signature(model.forward).parameters), None)
        if first_parameter == "input_ids":
            raise InputError(
                f"{name} is not an image classifier: its forward takes text (input_ids). For CLIP or "
                "SigLIP, call create_zero_shot_classifier. Wrap another model in a module that maps images "
                "to logits."
            )
    network = copy_model(model).float().eval()
    pop_input_correction(network)
    declared_class = get_backbone_class(model)
    errors = []
    for shape in _list_input_shapes(model, image_size, declared_class.segments):
        images = make_probe_images(shape, runtime.device)
        try:
            with record_calls(network) as calls, _OriginalTensorGuard(model):
                output = network(images.clone())
        except InputError:
            raise
        except Exception as error:  # raised by the user's code
            errors.append(f"{name} fails on a float32 batch of shape {tuple(images.shape)}: ")
            errors[-1] += f"{type(error).__name__}: {get_first_line(error)}"
            if not isinstance(error, SHAPE_ERRORS):
                raise InputError(errors[-1]) from error
            continue
        outputs = get_output_tensor(output)
        if not declared_class.segments:
            validate_output_shape(outputs, len(images))
            outputs = outputs.reshape(len(images), -1)
        spec = replace(observe_outputs(outputs.float(), calls), input_shape=shape)
        return _choose_backbone(network, declared_class, spec, calls, images, outputs.float(), runtime)
    if image_size:
        raise InputError(errors[0])
    return ModelProbe(_assume_outputs(model), declared_class)


def _list_input_shapes(
    model: nn.Module, image_size: Sequence[int] | None, is_segmentation: bool
) -> list[tuple[int, ...]]:
    """Return the `(channels, height, width)` to try, in order."""
    if image_size and len(image_size) == 3:
        return [tuple(image_size)]
    sizes: list[Any] = [image_size] if image_size else [*_list_declared_sizes(model), *FALLBACK_IMAGE_SIDES]
    if is_segmentation:  # it takes any size, and its own can be large
        sizes.insert(0, SEGMENTATION_IMAGE_SIDE)
    stem_channels = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)
    channel_counts = [1] if has_grayscale_input(model) else [3, stem_channels]
    pairs = [(size, size) if isinstance(size, int) else tuple(size)[-2:] for size in sizes]
    return list(dict.fromkeys((count, *pair) for pair in pairs for count in channel_counts))


def _list_declared_sizes(model: nn.Module) -> Iterator[Any]:
    """Yield the sizes that `model` and its submodules state. `pretrained_cfg` is the least reliable."""
    modules = [vars(module) for module in model.modules()]
    sizes = [getattr(getattr(model, METADATA_ATTRIBUTE, None), "image_size", None)]
    sizes += [attributes.get(name) for attributes in modules for name in ("img_size", "image_size")]
    sizes += [getattr(attributes.get("config"), "image_size", None) for attributes in modules]
    sizes += [(attributes.get("pretrained_cfg") or {}).get("input_size") for attributes in modules]
    return (size for size in sizes if size and isinstance(size, int | tuple | list))


def _assume_outputs(model: nn.Module) -> OutputSpec:
    """Return the outputs of a model that ends in its last linear layer. The first batch verifies them."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not layers:
        return OutputSpec(0)
    name, head = layers[-1]
    return OutputSpec(head.out_features, head_name=name, classifier_name=name, output_layer_names=(name,))


def _choose_backbone(
    network: nn.Module,
    declared_class: type[Backbone],
    spec: OutputSpec,
    calls: Sequence[ModuleCall],
    images: Tensor,
    outputs: Tensor,
    runtime: Runtime,
) -> ModelProbe:
    """Return the probe with the most capable backbone that gives the model's `outputs` for `images`."""

    def find_mismatch(probe: ModelProbe) -> str | None:
        try:
            backbone = probe.create_backbone(network, [0.0], [1.0], runtime)
            actual = backbone.run_self_test(images[:1])
        except Exception as error:  # a hook or a fast path met code that it does not support
            return get_first_line(error)
        if backbone.segments:
            expected = resize_maps(expand_binary_logits(outputs[:1]), images.shape[2:])
        else:
            logits_calls = [call.outputs for call in calls if call.name == spec.logits_module_name]
            expected = backbone.convert_outputs(outputs, logits_calls)[:1]
        return None if is_close(actual, expected) else "two passes over one image give different logits"

    if declared_class is not Backbone and declared_class.can_bypass_forward(network):
        probe = ModelProbe(spec, declared_class)
        if not find_mismatch(probe):
            return probe
    if declared_class.segments:
        probe = ModelProbe(spec, declared_class, {"calls_network": True})
        if find_mismatch(probe):
            raise InputError(
                f"A hook or a replaced forward changes the logits of this {type(network).__name__}, which is "
                "not supported for this segmentation model."
            )
        return probe
    if any(map(ViT.supports_network, network.modules())):
        try:
            encoder_name = find_encoder_name(network, calls, images.shape)
        except InputError as error:
            return ModelProbe(spec, patch_error=str(error))
        candidates = [
            ModelProbe(spec, WrappedViT, {"encoder_name": encoder_name, "accepts_any_token_count": accepts})
            for accepts in (True, False)
        ]
    else:
        layout = find_token_layout(calls, images.shape)
        candidates = [ModelProbe(spec, GenericViT, {"layout": layout})] if layout else []
    mismatch = None
    for probe in candidates:
        if not (mismatch := find_mismatch(probe)):
            return probe
    return ModelProbe(spec, patch_error=mismatch)


class _OriginalTensorGuard(TorchFunctionMode):
    """Raises `InputError` before an operation uses a parameter or buffer of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.class_name = type(model).__name__
        self.names = {
            id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in _list_arguments([args, kwargs]):
            if id(value) in self.names:
                raise InputError(
                    f"A copy of this {self.class_name} still uses the original's {self.names[id(value)]}, so "
                    "adapting would not reach the copy. A replaced forward, a hook or a lambda refers to the "
                    "original module: remove it, or move its code into the forward method of a subclass."
                )
        return function(*args, **(kwargs or {}))


def _list_arguments(value: Any) -> list[Any]:
    """Flatten the lists, tuples and dictionaries in `value`. torch's `tree_leaves` is far slower."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in _list_arguments(item)]
