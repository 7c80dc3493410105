"""Lazily decoded image sequences, and resizing to a model's input size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from PIL import Image

from tta_methods.data.decoding import read_image
from tta_methods.errors import InputError
from tta_methods.io.files import hash_values

CROP_FRACTION = 224 / 256
IMAGENET_C_CROP: dict[str, Any] = {"crop_mode": "imagenet_c", "crop_pct": CROP_FRACTION}
FULL_FRAME_CROP: dict[str, Any] = {"crop_mode": "squash", "crop_pct": 1.0}
MAX_RESIZE_SIDE = 8192  # above this, only the cropped region is resized, to bound the memory


class Images(Protocol):
    """A sequence of images that are decoded on demand."""

    def read(self, index: int) -> Image.Image:
        """Return the RGB image at `index`."""

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        """Return a cheap hash of the images at `indices`, or of all images."""

    def select_range(self, skip: int, count: int) -> Self:
        """Return at most `count` images after the first `skip`. A `count` of -1 selects all of them."""

    def list_files(self) -> set[Path]:
        """Return the files that contain the images."""


@dataclass(frozen=True)
class ImageFiles(Images):
    """`Images` in the files `names` under `root`, decoded with `white_level`.

    Segments share one list of `names`, so memory does not grow with the length of a stream.
    """

    root: Path
    names: Sequence[str]
    white_level: float | None = None

    def read(self, index: int) -> Image.Image:
        return read_image(self.root / self.names[index], self.white_level)

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        names = self.names if indices is None else [self.names[index] for index in indices]
        return hash_values([(name, (self.root / name).stat().st_size) for name in names])

    def select_range(self, skip: int, count: int) -> "ImageFiles":
        return replace(self, names=self.names[get_subset_slice(skip, count, len(self.names))])

    def list_files(self) -> set[Path]:
        return {self.root / name for name in self.names}


@dataclass(frozen=True)
class ImageRows(Images):
    """`Images` in the `rows` of the .npy file at `path`: uint8, shape `(count, height, width, 3)`."""

    path: Path
    rows: range

    def read(self, index: int) -> Image.Image:
        try:  # memory-mapped per call, so that resident memory does not grow with the stream
            return Image.fromarray(np.array(np.load(self.path, mmap_mode="r")[self.rows[index]]))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"Cannot read {self.path}: {error}") from error

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        return hash_values(
            self.rows.start, self.rows.stop, [self.read(index).tobytes().hex() for index in (0, -1)]
        )

    def select_range(self, skip: int, count: int) -> "ImageRows":
        return replace(self, rows=self.rows[get_subset_slice(skip, count, len(self.rows))])

    def list_files(self) -> set[Path]:
        return {self.path}


@dataclass(frozen=True)
class ImageArray(Images):
    """`Images` in memory, as uint8 `pixels` of shape `(count, height, width, 3)`."""

    pixels: np.ndarray

    def read(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        return hash_values(len(self.pixels), self.pixels[0].tobytes().hex())

    def select_range(self, skip: int, count: int) -> "ImageArray":
        return ImageArray(self.pixels[get_subset_slice(skip, count, len(self.pixels))])

    def list_files(self) -> set[Path]:
        return set()


def get_subset_slice(skip: int, count: int, total_count: int) -> slice:
    """Return the slice of `count` (-1 for all) of `total_count` images after the first `skip`."""
    if skip >= total_count:
        raise InputError(f"Skipping {skip} of {total_count} images leaves none.")
    return slice(skip, None if count == -1 else skip + count)


def stretch_image(image: Image.Image, size: Sequence[int]) -> Image.Image:
    """Return `image` resized to `size` (height, width). At scale 1/2, it equals OpenCV's bilinear filter."""
    return image.resize((size[1], size[0]), Image.Resampling.BILINEAR, reducing_gap=1)


def crop_like_imagenet_c(
    image: Image.Image, size: Sequence[int], interpolation: str = "bicubic"
) -> Image.Image:
    """Resize and center-crop 7/8 of an image, as ImageNet-C did.

    A small image is cropped less, so that cropping never adds upscaling. One of the target size is unchanged.

    Args:
        image: The clean image.
        size: The target height and width.
        interpolation: The name of a Pillow resampling filter.

    Returns:
        An image of `size`.
    """
    height, width = size
    cover_scale = max(height / image.height, width / image.width)
    scale = min(max(1, cover_scale), cover_scale / CROP_FRACTION)
    left = max((image.width - width / scale) // 2, 0)
    top = max((image.height - height / scale) // 2, 0)
    box = (left, top, min(left + width / scale, image.width), min(top + height / scale, image.height))
    return image.resize((width, height), Image.Resampling[interpolation.upper()], box)


def resize_and_crop(
    image: Image.Image,
    size: Sequence[int],
    interpolation: str,
    mode: str,
    crop_pct: float,
    fill: Sequence[float],
) -> Image.Image:
    """Resize to `size / crop_pct` and center-crop to `size`. An image of the target size is unchanged.

    Args:
        image: The RGB image.
        size: The target height and width.
        interpolation: The name of a Pillow resampling filter.
        mode: One of timm's crop modes; `"center_down"`, which rounds an odd margin down as transformers
            does; or the mode of `IMAGENET_C_CROP`.
        crop_pct: The fraction of each side that the crop retains.
        fill: The color of any padding, in [0, 1].

    Returns:
        An image of `size`.
    """
    height, width = size
    if mode == IMAGENET_C_CROP["crop_mode"] or image.size == (width, height):
        return crop_like_imagenet_c(image, size, interpolation)
    halve_margin = (
        (lambda margin: margin // 2) if mode == "center_down" else (lambda margin: round(margin / 2))
    )
    mode = mode.removesuffix("_down")
    resized = [math.floor(round(side / crop_pct, 6)) for side in (width, height)]
    if mode == "center" and width == height:
        resized = [int(resized[0] * side / min(image.size)) for side in image.size]
    elif mode != "squash":
        scale = (max if mode == "center" else min)(resized[0] / image.width, resized[1] / image.height)
        resized = [max(1, round(side * scale)) for side in image.size]
    margins = [resized[0] - width, resized[1] - height]
    left, top = (halve_margin(margin) if margin >= 0 else -(-margin // 2) for margin in margins)
    resample = Image.Resampling[interpolation.upper()]
    if mode == "center" and max(resized) > MAX_RESIZE_SIDE:
        x_scale, y_scale = image.width / resized[0], image.height / resized[1]
        box = (left * x_scale, top * y_scale, (left + width) * x_scale, (top + height) * y_scale)
        return image.resize((width, height), resample, box)
    canvas = Image.new("RGB", (width, height), tuple(round(255 * value) for value in np.resize(fill, 3)))
    canvas.paste(image.resize((resized[0], resized[1]), resample), (-left, -top))
    return canvas
