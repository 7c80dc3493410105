"""Selection and masking of patches."""

import math
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.models.backbones.backbone import Backbone, capture_inputs
from tta_methods.models.backbones.patches import PatchBackbone
from tta_methods.models.backbones.vit import ViT
from tta_methods.runtime.generator import Generator

DEFAULT_PATCH_GRID = (7, 7)  # for a network without patches


def compute_fraction_count(count: int, ratio: float) -> int:
    """Return ⌊`ratio` · `count`⌋."""
    return math.floor(round(ratio * count, 6))  # 0.29 · 100 is just under 29 in floating point


def select_top_indices(scores: Tensor, ratio: float) -> Tensor:
    """Return the indices of the ⌊`ratio` · N⌋ highest `scores` in each row of shape `(B, N)`."""
    return scores.topk(compute_fraction_count(scores.shape[1], ratio)).indices


def convert_indices_to_mask(indices: Tensor, patch_count: int) -> Tensor:
    """Return a mask of shape `(B, patch_count)` that is true at `indices`, shape `(B, K)`."""
    return indices.new_zeros(len(indices), patch_count, dtype=torch.bool).scatter(1, indices, True)


def mask_top_scores(scores: Tensor, ratio: float) -> Tensor:
    """Return a mask that is true at the highest fraction `ratio` of each row of `scores`, `(B, N)`."""
    return convert_indices_to_mask(select_top_indices(scores, ratio), scores.shape[1])


@torch.no_grad()
def forward_with_uncertainty(model: PatchBackbone, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `model`'s logits for `images`, and each patch's dropout variance in the first MLP, `(B, N)`."""
    layer = model.get_first_mlp_output_layer()
    with capture_inputs([layer]) as hidden:
        logits = model.logits(images)
    return logits, model.reduce_to_patches(compute_dropout_variance(hidden[0], layer), images)


def compute_dropout_variance(hidden: Tensor, layer: nn.Linear) -> Tensor:
    """Return the variance of the channel mean of `layer(hidden)` under dropout on `hidden`, up to a factor.

    At dropout rate p the variance is exactly p / (1 − p) · Σₖ (w̄ₖ hₖ)², with w̄ the mean row of the weight.
    Only the sum is returned, since a ranking needs neither samples nor p.
    """
    return (hidden * layer.weight.mean(0)).square().sum(-1)


def supports_patch_dropping(model: Backbone) -> TypeGuard[ViT]:
    """Return whether `model` can run on a subset of its patches."""
    return isinstance(model, ViT) and model.supports_patch_dropping


def forward_partial_view(model: Backbone, images: Tensor, keep_ratio: float, generator: Generator) -> Tensor:
    """Return the logits for a random subset of each image's patches.

    Args:
        model: A ViT drops the other patches, which saves compute. Other models see the mean color there.
        images: Shape `(B, C, H, W)`.
        keep_ratio: The fraction of the patches to keep.
        generator: The source of random samples.
    """
    grid = model.get_patch_grid(images) if isinstance(model, PatchBackbone) else DEFAULT_PATCH_GRID
    keep_indices = select_top_indices(generator.uniform(len(images), math.prod(grid)), keep_ratio)
    if supports_patch_dropping(model):
        return model(images, keep=keep_indices, tokens=False).logits
    pixel_mask = F.interpolate(
        convert_indices_to_mask(keep_indices, math.prod(grid)).view(-1, 1, *grid).float(), images.shape[2:]
    )
    return model.logits(torch.lerp(model.mean, images, pixel_mask))
