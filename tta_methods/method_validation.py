"""Checks that a method supports the model, task, source data and images that it is given."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.patches import PatchBackbone
from tta_methods.models.backbones.vit import ViT
from tta_methods.models.probe import probe_model
from tta_methods.models.validation import validate_classifier
from tta_methods.models.zero_shot import find_text_tower
from tta_methods.settings import Settings

if TYPE_CHECKING:
    from tta_methods.base import TTAMethod

# Bicubic resizing overshoots [0, 1] slightly. Normalized or 0-255 images exceed it by far more.
PIXEL_RANGE_TOLERANCE = 0.4


def validate_model(method_class: type["TTAMethod"], network: nn.Module) -> None:
    """Raise `InputError` unless `method_class` supports `network`, as returned by its `prepare_model`."""
    probe = probe_model(network)
    if probe.backbone_class.is_black_box and not method_class.supports_black_box:
        raise InputError(
            f"{method_class.name} needs the model's gradients or features, but an ONNX model provides "
            "only its outputs. Use keel, or pass the PyTorch model."
        )
    validate_task(method_class, probe.backbone_class.segments)
    if isinstance(network, torch.jit.ScriptModule) and not method_class.supports_torchscript:
        raise InputError(
            f"{method_class.name} requires access to the model's layers, which TorchScript hides. "
            "Pass the original module."
        )
    if method_class.needs_text_encoder and not find_text_tower(network):
        raise InputError(
            f"{method_class.name} adapts the text side of a zero-shot model, so it needs CLIP or SigLIP with "
            f"its text tower, which this {type(network).__name__} lacks. An export has none."
        )
    if method_class.needs_patches and probe.patch_error:
        raise InputError(
            f"{method_class.name} works on patch tokens, but cannot use those of the ViT in this "
            f"{type(network).__name__}: {probe.patch_error.rstrip('.')}. Try keel."
        )
    if method_class.needs_patches and not issubclass(probe.backbone_class, PatchBackbone):
        raise InputError(
            f"{method_class.name} works on patch tokens, so it needs a vision transformer (a ViT, DeiT, "
            f"BEiT or EVA, alone or inside your module), not a {type(network).__name__}. "
            "For other models, try keel."
        )
    encoder_name = probe.backbone_options.get("encoder_name")
    encoder = network.get_submodule(encoder_name) if encoder_name else network
    if method_class.needs_class_token and not ViT.has_class_attention(encoder):
        raise InputError(
            f"{method_class.name} needs a ViT with a class token, standard blocks and absolute positions. "
            "Inside a wrapper, it must be timm's."
        )


def complete_probe(method: "TTAMethod", images: Tensor) -> None:
    """Probe the model of `method` at the size of `images`, if it accepted no size when it was loaded."""
    assumed = method.model.outputs
    if assumed.input_shape is not None:
        return
    validate_classifier(method.model.network, images.shape[1:])
    observed = probe_model(method.model.network, images.shape[1:]).outputs
    if method.needs_head and (observed.head_name, observed.num_outputs) != (
        assumed.head_name,
        assumed.num_outputs,
    ):
        raise InputError(
            f"{method.name} assumed the head {assumed.head_name}, but the logits do not come from that "
            f"layer. Set model.image_size = {tuple(images.shape[2:])}, so that the head is found at load."
        )
    for module in method.modules():
        if isinstance(module, Backbone) and module.outputs.input_shape is None:
            module.outputs = observed


def validate_gradient_path(method: "TTAMethod", loss: Tensor) -> None:
    """Raise `InputError` if `loss` depends on none of the parameters that `method` trains."""
    if not loss.requires_grad:
        raise InputError(
            f"{method.name} has nothing to adapt in this {type(method.model.network).__name__}: no gradient "
            "reaches the parameters that it trains. Remove torch.no_grad() and detach() from the model's "
            "forward, or use a method without gradients, such as neo."
        )


def validate_task(method_class: type["TTAMethod"], is_segmentation: bool) -> None:
    """Raise `InputError` unless `method_class` supports the task that `is_segmentation` selects."""
    name = method_class.name
    if is_segmentation and not method_class.segments:
        raise InputError(f"{name} only classifies. To segment, try keel, midea or adma.")
    if not (is_segmentation or method_class.classifies):
        raise InputError(f"{name} only segments, so it needs a segmentation model and label maps.")


def validate_source_data(method_class: type["TTAMethod"], settings: Settings, has_source_data: bool) -> None:
    """Raise `InputError` if `method_class` with `settings` requires source data and not `has_source_data`."""
    accepts_statistics = getattr(method_class, "accepts_source_statistics", False)
    if settings.source_use() == "required" and not has_source_data and not accepts_statistics:
        raise InputError(
            f"With these settings, {method_class.name} needs labelled source images. Set SOURCE.DATA_DIR in "
            "a config, or pass source=... to create()."
        )


def validate_batch(images: object, channel_count: int) -> None:
    """Raise `InputError` unless `images` is a non-empty float NCHW tensor.

    `channel_count` is the length of the model's normalization mean; 1 accepts any number of channels.
    """
    if not isinstance(images, Tensor):
        raise InputError(f"images must be a tensor, got {type(images).__name__}.")
    has_valid_shape = images.ndim == 4 and images.numel() > 0 and channel_count in (1, images.shape[1])
    if not (has_valid_shape and images.is_floating_point()):
        raise InputError(
            "images must be floats in [0, 1], shaped batch × channels × height × width, "
            f"got {images.dtype} of shape {tuple(images.shape)}."
        )


def validate_pixel_range(images: Tensor) -> None:
    """Raise `InputError` if the finite values of `images` are far outside [0, 1]. It synchronizes a GPU."""
    minimum, maximum = map(float, images.detach().aminmax())
    if not math.isfinite(maximum - minimum):
        minimum, maximum = map(float, images.detach().nan_to_num(0, 0, 0).aminmax())
    if minimum < -PIXEL_RANGE_TOLERANCE or maximum > 1 + PIXEL_RANGE_TOLERANCE:
        raise InputError(
            f"images must be in [0, 1], but their values span [{minimum:.3g}, {maximum:.3g}]. "
            "Do not normalize them: the method applies the model's normalization."
        )
