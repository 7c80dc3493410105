"""Draw label maps as color overlays."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb

import numpy as np
from PIL import Image

from tta_methods.data import cityscapes_classes

FIRST_HUE = 0.58
GOLDEN_ANGLE = 0.381966  # in turns; as a hue increment, it separates any number of classes
SATURATIONS_AND_VALUES = ((0.85, 1.0), (0.9, 0.6), (0.4, 0.95))
OPACITY = 0.55


def build_palette(classes: Sequence[str]) -> np.ndarray:
    """Return uint8 colors of shape `(len(classes), 3)`. Cityscapes' `classes` get their official colors."""
    if list(classes) == cityscapes_classes.NAMES:
        return np.array(cityscapes_classes.COLORS, np.uint8)
    colors = [
        hsv_to_rgb(
            (FIRST_HUE + index * GOLDEN_ANGLE) % 1,
            *SATURATIONS_AND_VALUES[index % len(SATURATIONS_AND_VALUES)],
        )
        for index in range(len(classes))
    ]
    return (255 * np.array(colors)).astype(np.uint8)


def draw_overlay(image: np.ndarray, labels: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """Blend each pixel with the color of its class.

    Args:
        image: uint8 pixels of shape `(height, width, 3)`.
        labels: Class indices of shape `(height, width)`. Pixels with a negative label are unchanged.
        palette: The result of `build_palette`.

    Returns:
        uint8 pixels with the shape of `image`.
    """
    colors = Image.fromarray(palette.take(labels, 0, mode="clip"))
    blended = np.asarray(Image.blend(Image.fromarray(image), colors, OPACITY))
    return np.where(labels[..., None] < 0, image, blended) if labels.min() < 0 else blended
