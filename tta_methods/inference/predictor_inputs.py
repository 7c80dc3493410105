"""The inputs of a `Predictor` call: the accepted image types, and the request that they become."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tta_methods.data.decoding import convert_pil_image, convert_to_rgb
from tta_methods.errors import InputError
from tta_methods.inference.frames import Frame, FrameReader

ImageInput = Image.Image | np.ndarray | torch.Tensor | str | os.PathLike | bytes
CHANNEL_COUNTS = (1, 3, 4)
MAX_REPR_LENGTH = 60


@dataclass(frozen=True)
class PredictionRequest:
    """The preprocessed images of one call.

    Attributes:
        frames: The images.
        adapt: Whether the model adapts to them.
        is_monitored: Whether they enter the metrics' window.
        start_time: The value of `time.perf_counter` at the start of the call.
        decode_seconds: The duration of their decoding and preprocessing.
    """

    frames: Sequence[Frame]
    adapt: bool
    is_monitored: bool
    start_time: float
    decode_seconds: float

    @property
    def batch_key(self) -> bool | None:
        """Equal for requests that may share a batch, or `None` if this one needs its own.

        Unmonitored images are not from the stream, and a non-finite pixel skips its whole batch's update.
        """
        pixel_arrays: list[Any] = [frame.pixels for frame in self.frames]
        is_finite = all(pixels.dtype == np.uint8 or np.isfinite(pixels).all() for pixels in pixel_arrays)
        return self.adapt if self.is_monitored and is_finite else None


def is_image_batch(images: Any) -> bool:
    """Return whether `images` is a list, a tuple or a 4-dimensional array."""
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def convert_to_image(image: Any, reader: FrameReader, bgr: bool) -> Image.Image:
    """Return `image`, an `ImageInput`, in RGB. `reader` decodes files, and `bgr` applies only to arrays."""
    if isinstance(image, str | os.PathLike):
        return reader.read_image(Path(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return reader.read_image(bytes(image))
    if isinstance(image, Image.Image) and min(image.size):
        return convert_pil_image(image, reader.white_level)
    if isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        is_channels_first = (
            image.ndim == 3 and image.shape[0] in CHANNEL_COUNTS and image.shape[2] not in CHANNEL_COUNTS
        )
        image = (image.permute(1, 2, 0) if is_channels_first else image).cpu().numpy()
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and _is_image_shape(image.shape)):
        is_array = isinstance(image, np.ndarray | torch.Tensor)
        actual = f"{image.dtype} of shape {tuple(image.shape)}" if is_array else repr(image)[:MAX_REPR_LENGTH]
        raise InputError(
            "An image must be a PIL image, a path, a file's bytes, or a uint8 array of height × width with "
            f"1, 3 or 4 channels; got {actual}."
        )
    rgb_image = convert_to_rgb(Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image))
    return Image.merge("RGB", rgb_image.split()[::-1]) if bgr else rgb_image


def _is_image_shape(shape: Sequence[int]) -> bool:
    return 0 not in shape and (len(shape) == 2 or (len(shape) == 3 and shape[2] in CHANNEL_COUNTS))
