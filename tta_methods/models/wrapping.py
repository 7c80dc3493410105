"""Wrap a user's module in a `Backbone`."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone, has_grayscale_input
from tta_methods.models.loader_registry import find_model_metadata, list_loaders
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.model_copy import copy_model, unfreeze_batch_norms, unwrap_model
from tta_methods.models.probe import probe_model, share_probe
from tta_methods.models.zero_shot import needs_class_names
from tta_methods.runtime.device import Runtime

PerChannel = float | Sequence[float] | Tensor


def convert_to_patch_model(model: nn.Module) -> nn.Module:
    """Return an equivalent timm ViT if a loader can convert `model`, and otherwise `model`."""
    converted = (loader.convert_to_timm(unwrap_model(model)) for loader in list_loaders())
    return next(filter(None, converted), model)


def find_observed_metadata(model: nn.Module) -> ModelMetadata | None:
    """Return the metadata of `model`, if any, with the class count that a forward pass shows.

    If the head was replaced, the former class names are dropped.
    """
    metadata = find_model_metadata(model)
    if metadata is None or needs_class_names(model):
        return metadata
    outputs = probe_model(model).outputs
    if outputs.input_shape is None or outputs.is_head_removed or outputs.num_outputs == metadata.num_classes:
        return metadata
    return replace(metadata, num_classes=outputs.num_outputs, classes=None, class_indices=None)


@torch.no_grad()
def build_backbone(
    model: nn.Module,
    runtime: Runtime,
    mean: PerChannel | None,
    std: PerChannel | None,
    class_indices: Sequence[int] | None = None,
) -> Backbone:
    """Return a backbone around a deep copy of `model`.

    Args:
        model: A module that takes normalized images.
        runtime: The device, precision and engine.
        mean: The normalization mean. If it and `std` are None, both come from the model's metadata.
        std: The normalization standard deviation.
        class_indices: The outputs to restrict the model to. By default, those in its metadata.
    """
    model = unwrap_model(model)
    probe, metadata = probe_model(model), find_observed_metadata(model)
    if mean is None and std is None and metadata and metadata.mean:
        mean, std = metadata.mean, metadata.std
    class_indices = class_indices or (metadata.class_indices if metadata else None)
    if mean is None or std is None:
        raise InputError(
            f"The normalization of this {type(model).__name__} is required: pass both mean=... and std=..., "
            "or mean=0, std=1 if it takes images in [0, 1]."
        )
    means, stds = (torch.as_tensor(value).flatten().tolist() for value in (mean, std))
    if min(stds) <= 0:
        raise InputError(f"std must be positive, not {std}.")
    if has_grayscale_input(model) or probe.outputs.is_grayscale:
        means, stds = [fmean(means)], [fmean(stds)]
    network = copy_model(model).float()
    unfreeze_batch_norms(network)
    if metadata and metadata != find_model_metadata(model):
        metadata.attach(network)
    backbone = probe.create_backbone(network, means, stds, runtime, class_indices)
    share_probe(network, probe)
    return backbone
