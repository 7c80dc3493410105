"""Corruptions that need only NumPy and Pillow.

Each function takes an `image` of shape `(height, width, 3)` in [0, 1], a `severity` from 1 to 5 and a random
`generator`, and returns unclipped pixels of the same shape.
"""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter


def _add_gaussian_noise(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    return image + generator.normal(0, 0.11 * severity, image.shape)


def _add_salt_and_pepper_noise(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    mask = generator.random((*image.shape[:2], 1)) < 0.06 * severity
    return np.where(mask, generator.integers(0, 2, mask.shape), image)


def _apply_gaussian_blur(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    blur = ImageFilter.GaussianBlur(0.018 * severity * min(image.shape[:2]))
    return np.asarray(Image.fromarray((255 * image).astype(np.uint8)).filter(blur)) / 255


def _apply_horizontal_motion_blur(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    radius = max(1, round(0.035 * severity * image.shape[1]))
    padded = np.pad(image, ((0, 0), (radius, radius), (0, 0)), mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, 2 * radius + 1, axis=1).mean(-1)


def _add_haze(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    return 0.7 + (image - 0.7) * 0.64**severity


def _add_brightness_gradient(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    return image + 0.2 * severity * np.linspace(0, 1, image.shape[1])[:, None]


def _add_horizontal_banding(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    wave = np.sin(2 * np.pi * (6 * np.linspace(0, 1, len(image)) + generator.random()))
    return image + 0.11 * severity * (wave > 0.3)[:, None, None]


def _add_low_frequency_color_noise(image: np.ndarray, severity: int, generator: Generator) -> np.ndarray:
    noise = Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8))
    noise = noise.resize((image.shape[1], len(image)), Image.Resampling.BICUBIC)
    return image + 0.135 * severity * (np.asarray(noise) / 255 - image)


# The keys are values of CORRUPTION.TYPE. Results store them, and the random seeds derive from them.
SIMPLE_CORRUPTIONS = {
    "grain": _add_gaussian_noise,
    "salt": _add_salt_and_pepper_noise,
    "soft_focus": _apply_gaussian_blur,
    "streaks": _apply_horizontal_motion_blur,
    "haze": _add_haze,
    "glare": _add_brightness_gradient,
    "bars": _add_horizontal_banding,
    "mottle": _add_low_frequency_color_noise,
}
