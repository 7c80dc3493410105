"""MEMO's views: a random crop, mixed with three chains of AugMix operations at the lowest severity."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.runtime.generator import Generator

CHAIN_COUNT = 3
MAX_CHAIN_DEPTH = 3
OPERATIONS = range(9)
AUTOCONTRAST, EQUALIZE, POSTERIZE, SOLARIZE, ROTATE, SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y = OPERATIONS
MAX_SHIFT = 1 / 8  # CIFAR's 4 pixels of 32


def augmix(image: Tensor, generator: Generator, views: int, crop: str) -> Tensor:
    """Return augmented views of one image, shape `(views, C, H, W)`.

    Args:
        image: Shape `(C, H, W)`, in [0, 1].
        generator: The source of random samples.
        views: The number of views.
        crop: "resized" for a random resized crop, or "shifted" for a translation.
    """
    cropped = _warp_affine(
        image.expand(views, -1, -1, -1), _build_crop_matrices(generator.uniform(5, views), crop)
    )
    chains = (255 * cropped).round().repeat_interleave(CHAIN_COUNT, dim=0)
    depths = 1 + (MAX_CHAIN_DEPTH * generator.uniform(len(chains))).long()
    for depth, (choices, levels, signs) in enumerate(generator.uniform(MAX_CHAIN_DEPTH, 3, len(chains))):
        choices = (len(OPERATIONS) * choices).long().masked_fill(depths <= depth, -1).cpu()
        for operation in OPERATIONS:
            if len(rows := (choices == operation).nonzero()[:, 0].to(image.device)):
                chains[rows] = apply_operation(
                    operation, chains[rows], 0.1 + 0.9 * levels[rows], (signs[rows] - 0.5).sign()
                )
    weights = F.normalize(-generator.uniform(views, CHAIN_COUNT).log(), p=1)  # Dirichlet(1, 1, 1)
    mixed = (weights[..., None, None, None] * chains.unflatten(0, (views, CHAIN_COUNT))).sum(1) / 255
    return mixed.lerp(cropped, generator.uniform(views, 1, 1, 1))


def apply_operation(operation: int, images: Tensor, levels: Tensor, signs: Tensor) -> Tensor:
    """Return `images` after one AugMix operation.

    Args:
        operation: One of `OPERATIONS`.
        images: Shape `(B, C, H, W)`, with whole values from 0 to 255.
        levels: The magnitudes in [0, 1], shape `(B,)`.
        signs: The directions of a geometric operation, ±1, shape `(B,)`.
    """
    from torchvision.transforms.v2 import functional as vision

    if operation in (AUTOCONTRAST, EQUALIZE):
        return (vision.equalize if operation == EQUALIZE else vision.autocontrast)(images.byte()).float()
    if operation == POSTERIZE:
        return images - images % 16
    if operation == SOLARIZE:
        return torch.where(images >= 256 - (25.6 * levels).floor().view(-1, 1, 1, 1), 255 - images, images)
    matrices = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    sides = images.shape[:1:-1]
    axis = int(operation in (SHEAR_Y, SHIFT_Y))
    if operation == ROTATE:
        angles = signs * (3 * levels).floor().deg2rad()
        matrices[:, 0, 0] = matrices[:, 1, 1] = angles.cos()
        matrices[:, 0, 1] = -angles.sin() * sides[1] / sides[0]
        matrices[:, 1, 0] = angles.sin() * sides[0] / sides[1]
    elif operation in (SHEAR_X, SHEAR_Y):  # about the upper left corner
        matrices[:, axis, 1 - axis] = matrices[:, axis, 2] = (
            0.03 * signs * levels * sides[1 - axis] / sides[axis]
        )
    else:
        matrices[:, axis, 2] = 2 * signs * (levels * sides[axis] / 30).floor() / sides[axis]
    return _warp_affine(images, matrices).round()


def _build_crop_matrices(samples: Tensor, crop: str) -> Tensor:
    """Return affine matrices for random crops, each flipped with probability 0.5."""
    area = 0.08 + 0.92 * samples[0]
    aspect = (4 / 3) ** (2 * samples[1] - 1)
    flip = samples[2]
    positions = 2 * samples[3:].T - 1
    sizes = torch.stack([area * aspect, area / aspect], dim=1).sqrt().clamp(max=1)
    if crop == "shifted":
        sizes = torch.ones_like(sizes)
    offsets = positions * (2 * MAX_SHIFT if crop == "shifted" else 1 - sizes)
    sizes[:, 0] *= (flip - 0.5).sign()
    return torch.cat([sizes.diag_embed(), offsets[..., None]], dim=2)


def _warp_affine(images: Tensor, matrices: Tensor) -> Tensor:
    """`matrices` map output coordinates to input coordinates, both in [−1, 1], with zero padding."""
    return F.grid_sample(images, F.affine_grid(matrices, list(images.shape), False), align_corners=False)
