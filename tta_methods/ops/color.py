"""Color operations on images of shape `(..., 3, H, W)` in [0, 1], with per-image factors."""

import torch
from torch import Tensor

from tta_methods.models.backbones.backbone import convert_to_grayscale


def adjust_color(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """Return `images` scaled in `brightness`, `contrast` or `saturation`; two of the three must be 1."""
    grayscale = convert_to_grayscale(images)
    base = ((1 - contrast) * grayscale.mean((-2, -1), keepdim=True)).addcmul(grayscale, 1 - saturation)
    return base.addcmul(images, brightness * contrast * saturation).clamp(0, 1)


def adjust_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Return `images` with their hue rotated by `turns`, a fraction of the full circle."""
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, dim=-3)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    sixths = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, (blue - red).add(chroma, alpha=2), (red - green).add(chroma, alpha=4)),
    ) / chroma.clamp(min=1e-12)
    # The closed form of HSV to RGB, with offsets 5, 3 and 1 for red, green and blue.
    sector = (torch.arange(5, 0, -2, device=images.device).view(3, 1, 1) + 6 * turns + sixths) % 6
    return value.addcmul(chroma, torch.minimum(sector, 4 - sector).clamp(0, 1), value=-1)
