"""The ImageNet-C corruptions (Hendrycks and Dietterich, 2019) with explicit seeds."""

import sys
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any, Literal, get_args

import numpy as np

from tta_methods.data.corruptions.simple import SIMPLE_CORRUPTIONS

Corruption = Literal[
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur",
    "motion_blur", "zoom_blur", "snow", "frost", "fog",
    "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
    "speckle_noise", "gaussian_blur", "spatter", "saturate",
]  # fmt: skip
IMAGENET_C_CORRUPTIONS: tuple[Corruption, ...] = get_args(Corruption)
STANDARD_CORRUPTIONS = IMAGENET_C_CORRUPTIONS[:15]  # in the benchmarks' order; the other four are for tuning
CLEAN = "none"  # the conventional name for uncorrupted images
DARKNESS = "darkness"  # not part of ImageNet-C
GENERATED_CORRUPTIONS = (*IMAGENET_C_CORRUPTIONS, *SIMPLE_CORRUPTIONS, DARKNESS, CLEAN)
PHOTONS_PER_WHITE_PIXEL = 20_000
GAMMA = 2.2
MIN_IMAGE_SIDE = 32


def corrupt_image(image: np.ndarray, corruption: str, severity: int, seed: int) -> np.ndarray:
    """Apply one corruption. The result depends only on the arguments.

    Args:
        image: uint8 pixels of shape `(height, width, 3)`.
        corruption: One of `GENERATED_CORRUPTIONS` other than `CLEAN`.
        severity: From 1 to 5.
        seed: The random seed.

    Returns:
        uint8 pixels with the shape of `image`.
    """
    if corruption == DARKNESS:
        return darken_image(image, severity, seed)
    if corruption in SIMPLE_CORRUPTIONS:
        corrupted = SIMPLE_CORRUPTIONS[corruption](image / 255, severity, np.random.default_rng(seed))
        return (255 * corrupted.clip(0, 1)).round().astype(np.uint8)
    library = _import_imagecorruptions()
    # These two do not use NumPy's global generator.
    options = {"seed": seed} if corruption in ("glass_blur", "impulse_noise") else {}
    previous_state = np.random.get_state()
    np.random.seed(seed)
    try:
        return library.corrupt(image, severity, corruption, **options)
    finally:
        np.random.set_state(previous_state)


def darken_image(image: np.ndarray, severity: int, seed: int) -> np.ndarray:
    """Return the uint8 `image` underexposed by `severity + 1` stops, with shot noise drawn from `seed`."""
    expected_photons = PHOTONS_PER_WHITE_PIXEL * (image / 255) ** GAMMA / 2 ** (severity + 1)
    photons = np.random.default_rng(seed).poisson(expected_photons)
    return (255 * (photons / PHOTONS_PER_WHITE_PIXEL) ** (1 / GAMMA)).round().astype(np.uint8)


@cache
def _import_imagecorruptions() -> ModuleType:
    """Import a private copy that uses `opencv_shim`. `cv2` and `imagecorruptions` are unchanged."""
    from tta_methods.data.corruptions import opencv_shim

    installed_spec: Any = find_spec("imagecorruptions")
    spec: Any = spec_from_file_location("_tta_imagecorruptions", installed_spec.origin)
    library = sys.modules[spec.name] = module_from_spec(spec)
    previous_modules = {"cv2": sys.modules["cv2"]} if "cv2" in sys.modules else {}
    sys.modules["cv2"] = opencv_shim
    try:
        spec.loader.exec_module(library)
    finally:
        del sys.modules["cv2"]
        sys.modules.update(previous_modules)
    return library
