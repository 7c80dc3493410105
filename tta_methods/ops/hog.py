"""Histograms of oriented gradients: ADMA's reconstruction target."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

BINS = 9
CELL_SIZE = 8


def get_cell_size(patch_side: int) -> int:
    """Return the divisor of `patch_side` nearest to the published 8 pixels, such as 7 for 14."""
    divisors = [side for side in range(1, patch_side + 1) if patch_side % side == 0]
    return min(divisors, key=lambda side: abs(side - CELL_SIZE))


def pad_to_grid(images: Tensor, patch: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Crop or zero-pad `images` to `grid` patches of size `patch`, as a patch embedding does."""
    return F.pad(images, (0, grid[1] * patch[1] - images.shape[3], 0, grid[0] * patch[0] - images.shape[2]))


def hog(images: Tensor, patch: tuple[int, int], grid: tuple[int, int]) -> Tensor:
    """Return one descriptor per patch, `(B, N, width)`, ordered by channel, bin, cell row and cell column.

    Args:
        images: Shape `(B, C, H, W)`.
        patch: The patch size (height, width).
        grid: The number of patches (rows, columns).
    """
    images = pad_to_grid(images, patch, grid)
    padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
    # Sobel with the differences first: flat areas give exactly 0, so rounding error is never normalized.
    horizontal = padded[..., :-2] - padded[..., 2:]
    vertical = padded[..., :-2, :] - padded[..., 2:, :]
    gx = horizontal[..., :-2, :] + 2 * horizontal[..., 1:-1, :] + horizontal[..., 2:, :]
    gy = vertical[..., :-2] + 2 * vertical[..., 1:-1] + vertical[..., 2:]
    magnitude = torch.hypot(gx, gy)
    bins = (torch.atan2(gx, gy) / math.pi * BINS).floor() % BINS

    cell = (get_cell_size(patch[0]), get_cell_size(patch[1]))
    sums = [
        F.avg_pool2d(magnitude * (bins == bin_index), cell, divisor_override=1) for bin_index in range(BINS)
    ]
    cells = F.normalize(torch.stack(sums, dim=2), dim=2).flatten(1, 2)
    cells_per_patch = (patch[0] // cell[0], patch[1] // cell[1])
    return F.unfold(cells, cells_per_patch, stride=cells_per_patch).transpose(1, 2)
