"""Batched inference on many augmented views."""

from collections.abc import Callable

import torch
from torch import Tensor

from tta_methods.models.backbones.backbone import Backbone
from tta_methods.ops.augment import cotta_augment
from tta_methods.runtime.engine import is_reference_engine
from tta_methods.runtime.generator import Generator

# Larger passes use more memory and are no faster.
MAX_PIXELS_PER_PASS = {"cuda": 128 * 224**2, "cpu": 8 * 224**2}


def forward_augmented_views(
    model: Backbone,
    images: Tensor,
    generator: Generator,
    view_count: int,
    forward: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Return the outputs for views from `cotta_augment`, shape `(view_count, B, ...)`.

    Args:
        model: The model whose logits are returned.
        images: Shape `(B, C, H, W)`.
        generator: The source of random samples.
        view_count: The number of views.
        forward: Computes another output of `model` in place of the logits.
    """
    views_per_pass = MAX_PIXELS_PER_PASS.get(images.device.type, 0) // images[:, 0].numel()
    if is_reference_engine() or model.has_batch_dependence or not views_per_pass:
        views_per_pass = 1
    sizes = [min(views_per_pass, view_count - start) for start in range(0, view_count, views_per_pass)]
    outputs = [(forward or model.logits)(cotta_augment(images, generator, size)) for size in sizes]
    return torch.cat(outputs).unflatten(0, (view_count, -1))
