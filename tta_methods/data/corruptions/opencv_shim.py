"""The OpenCV functions that `imagecorruptions` calls, implemented with SciPy, scikit-image and Pillow.

That library installs the desktop build of OpenCV, which cannot be imported without libGL. The headless
build does not help: both install the package `cv2`, and the later one overwrites the earlier. The shim is
used on every machine, so a stream does not depend on the installed OpenCV. Names and signatures are OpenCV's.
"""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage, signal
from skimage import feature

CV_8U, DIST_L2, INTER_CUBIC, THRESH_TRUNC = range(4)
COLOR_BGR2BGRA, COLOR_BGRA2BGR, COLOR_GRAY2BGRA, COLOR_RGB2GRAY = range(4)


@cache
def imread(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB"))[..., ::-1]


def resize(image: np.ndarray, dsize: tuple[int, int], interpolation: int) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize(dsize, Image.Resampling.BICUBIC))


def cvtColor(image: np.ndarray, code: int) -> np.ndarray:
    if code == COLOR_RGB2GRAY:
        return image @ np.array([0.299, 0.587, 0.114], image.dtype)
    if code == COLOR_BGRA2BGR:
        return image[..., :3]
    channels = [image] * 3 if code == COLOR_GRAY2BGRA else [image]
    return np.dstack([*channels, np.ones(image.shape[:2], image.dtype)])


def GaussianBlur(image: np.ndarray, ksize: tuple[int, int], sigmaX: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, sigmaX, mode="mirror", radius=ksize[0] // 2)


def filter2D(image: np.ndarray, depth: int, kernel: np.ndarray) -> np.ndarray:
    padded = np.pad(image.astype(float), len(kernel) // 2, mode="reflect")
    filtered = signal.correlate(padded, kernel.astype(float), mode="valid", method="fft")
    return filtered.round().clip(0, 255).astype(np.uint8) if image.dtype == np.uint8 else filtered


def blur(image: np.ndarray, ksize: tuple[int, int]) -> np.ndarray:
    return filter2D(image, -1, np.full(ksize, 1 / np.prod(ksize)))


def Canny(image: np.ndarray, low: int, high: int) -> np.ndarray:
    return 255 * feature.canny(image.astype(float), 0, low, high, mode="nearest").astype(np.uint8)


def distanceTransform(image: np.ndarray, metric: int, mask_size: int) -> np.ndarray:
    return ndimage.distance_transform_edt(image).astype(np.float32)


def threshold(image: np.ndarray, limit: float, maximum: float, kind: int) -> tuple[float, np.ndarray]:
    return limit, np.minimum(image, limit)


def equalizeHist(image: np.ndarray) -> np.ndarray:
    cumulative_counts = np.bincount(image.ravel()).cumsum()[image] - np.sum(image == image.min())
    return np.round(255 * cumulative_counts / max(cumulative_counts.max(), 1)).astype(np.uint8)
