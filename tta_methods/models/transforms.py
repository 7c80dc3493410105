"""A user's evaluation transform or an image processor, split into pixels and a normalization."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from PIL import Image

from tta_methods.data.images import stretch_image
from tta_methods.errors import InputError, get_first_line

Transform = Callable[..., Any]

PROBE_SIZES = ((241, 323), (299, 203))  # a landscape and a portrait photo, as height and width
# How libraries pass an image to a transform, in the order in which they are tried.
CALLING_CONVENTIONS: dict[str, Callable[[Transform, Image.Image], Any]] = {
    "pil": lambda function, image: function(image),
    "keyword": lambda function, image: function(image=np.array(image)),
    "tensor": lambda function, image: function(torch.from_numpy(np.array(image)).permute(2, 0, 1)),
    "array": lambda function, image: function(np.array(image)),
    "float": lambda function, image: function(torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255),
}
OUTPUT_KEYS = ("image", "pixel_values")  # of albumentations and of `transformers`
REPEAT_COUNT = 3
REPEAT_COUNT_AFTER_RANDOM_DRAW = 100
MAX_ROUNDING_ERROR = 0.01  # in 8-bit levels, as are the next two
MAX_PIXEL_ERROR = 2.0  # Pillow's and torch's implementations of one filter differ by this much
MAX_OVERSHOOT = 64
NORMALIZATION_DECIMALS = 6
SIGNATURE_LENGTH = 47


@cache
def make_probe_photo(height: int, width: int) -> Image.Image:
    """Return a fixed image of `height` and `width`, with enough texture to tell resampling filters apart."""
    generator = np.random.default_rng(0)
    colors = Image.fromarray(generator.integers(80, 176, (6, 6, 3), np.uint8)).resize((width, height))
    pixels = np.asarray(colors, float)
    for cell_side in (1, 4, 12):
        noise = generator.integers(-16, 17, (height // cell_side + 1, width // cell_side + 1, 3))
        pixels = pixels + noise.repeat(cell_side, 0).repeat(cell_side, 1)[:height, :width]
    return Image.fromarray(pixels.astype(np.uint8))


def quantize_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels`, which an `ImageTransform` may give as floats, as uint8 for display."""
    return pixels if pixels.dtype == np.uint8 else pixels.round().clip(0, 255).astype(np.uint8)


class ImageTransform:
    """Runs a transform in full and inverts its normalization, because methods take unnormalized images.

    All properties are observed on probe images, so the transform may be any callable.

    Args:
        function: A deterministic torchvision or albumentations pipeline, image processor or function.
        image_size: The model's input height and width. Required if `function` gives no fixed size.

    Attributes:
        function: The user's transform.
        image_size: The output height and width.
        mean: The normalization mean for images in [0, 1]. Empty if `function` returns 8-bit images.
        std: The normalization standard deviation. Empty if `mean` is.
        signature: JSON values that identify the transform, for `is_same_signature`.
    """

    def __init__(self, function: Transform, image_size: Sequence[int] | None = None) -> None:
        if not callable(function) or inspect.isclass(function):
            raise InputError(f"transform must be a callable that takes an image; got {function!r}.")
        self.function = function
        photos = [make_probe_photo(*size) for size in PROBE_SIZES]
        self._convention = _find_calling_convention(function, photos[0])
        self._validate_determinism(photos[0])
        outputs = [self._run_function(photo) for photo in photos]
        sizes = tuple(output.shape[:2] for output in outputs)
        self._preserves_size = sizes == PROBE_SIZES
        self.image_size = _resolve_image_size(sizes, image_size)
        self.mean, self.std = (
            ([], []) if outputs[0].dtype == np.uint8 else self._measure_normalization(outputs)
        )
        pixels = self._restore_pixels(outputs[0]).ravel()
        samples = pixels[np.linspace(0, len(pixels) - 1, SIGNATURE_LENGTH).astype(int)]
        self.signature = {
            "image_size": self.image_size,
            "normalization": self.mean + self.std,
            "pixels": samples.round().astype(int).tolist(),
        }

    @property
    def is_normalizing(self) -> bool:
        """Whether the outputs are neither 8-bit images nor floats in [0, 1]."""
        return any(self.mean) or any(value != 1 for value in self.std)

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return the transformed RGB `image` before normalization, with shape `(H, W, 3)` and white at 255.

        The array is uint8, or float32 if the transform produces fractional levels.
        """
        if self._preserves_size:
            image = stretch_image(image, self.image_size)
        output = self._run_function(image)
        if list(output.shape[:2]) != self.image_size:
            raise InputError(
                f"The transform maps an image of {image.width}x{image.height} pixels to "
                f"{output.shape[1]}x{output.shape[0]}, but batches require the fixed size "
                f"{self.image_size[1]}x{self.image_size[0]}. Add a crop to the transform."
            )
        return self._restore_pixels(output)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> bytes:
        """Spawned workers need lambdas and local classes, which `pickle` cannot serialize."""
        try:
            return cloudpickle.dumps(vars(self))
        except Exception as error:  # raised by the user's objects
            raise InputError(
                f"The transform cannot be sent to worker processes: {get_first_line(error)}. "
                "Set TEST.NUM_WORKERS 0."
            ) from error

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def _run_function(self, image: Image.Image) -> np.ndarray:
        try:
            with torch.no_grad():
                output = CALLING_CONVENTIONS[self._convention](self.function, image.copy())
        except Exception as error:  # raised by the user's code
            raise InputError(_describe_failure(error, image)) from error
        return _convert_output(output)

    def _restore_pixels(self, output: np.ndarray) -> np.ndarray:
        if not self.mean:
            return output
        mean, std = np.asarray(self.mean, np.float32), np.asarray(self.std, np.float32)
        pixels = (255 * (output * std + mean)).astype(np.float32)
        quantized = quantize_pixels(np.nan_to_num(pixels))
        return quantized if np.abs(pixels - quantized).max() <= MAX_ROUNDING_ERROR else pixels

    def _validate_determinism(self, photo: Image.Image) -> None:
        advice = "Pass the evaluation transform, not the training augmentation."
        for step in _iterate_steps(self.function):
            if isinstance(probability := getattr(step, "p", None), float) and 0 < probability < 1:
                raise InputError(
                    f"The transform is random: {type(step).__name__} has p={probability}. {advice}"
                )
        random_state = _get_random_state()
        expected = self._run_function(photo)
        repeat_count = REPEAT_COUNT if random_state == _get_random_state() else REPEAT_COUNT_AFTER_RANDOM_DRAW
        if not all(np.array_equal(self._run_function(photo), expected, True) for _ in range(repeat_count)):
            raise InputError(f"The transform is random: it gives different outputs for one image. {advice}")

    def _measure_normalization(self, outputs: Sequence[np.ndarray]) -> tuple[list[float], list[float]]:
        """Any affine map preserves the model's inputs. This one gives methods natural images if possible."""
        values = np.concatenate([output.reshape(-1, 3) for output in outputs]).astype(float)
        if not np.isfinite(values).all() or not np.ptp(values, 0).all():
            raise InputError("The transform returns constant or non-finite values for a probe photo.")
        with np.errstate(all="ignore"):
            flat = [
                self._run_function(Image.new("RGB", PROBE_SIZES[0], color)) for color in ("black", "white")
            ]
            low, high = np.sort([array[len(array) // 2, array.shape[1] // 2] for array in flat], 0).astype(
                float
            )
            levels = 255 * (np.quantile(values, [0.25, 0.75], axis=0) - low) / (high - low)
        if not (np.abs(levels - 127.5) <= 127.5 + MAX_OVERSHOOT).all():  # as under per-image standardization
            low, high = values.min(0), values.max(0)
        mean, std = (np.round(array / (high - low), NORMALIZATION_DECIMALS) + 0.0 for array in (-low, 1))
        return mean.tolist(), std.tolist()


def is_same_signature(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    """Return whether `first` and `second`, each a signature or None, agree up to library rounding."""
    if not (first and second):
        return not (first or second)
    return (
        first["image_size"] == second["image_size"]
        and len(first["normalization"]) == len(second["normalization"])
        and np.allclose(first["normalization"], second["normalization"], rtol=1e-3, atol=1e-5)
        and np.allclose(first["pixels"], second["pixels"], rtol=0, atol=MAX_PIXEL_ERROR)
    )


def _find_calling_convention(function: Transform, photo: Image.Image) -> str:
    """Prefer one that gives floats: torchvision v2 steps skip input types that they do not support."""
    eight_bit_convention = None
    errors = []
    for name, call in CALLING_CONVENTIONS.items():
        if name == "float" and eight_bit_convention:
            break
        try:
            if _convert_output(call(function, photo.copy())).dtype != np.uint8:
                return name
            eight_bit_convention = eight_bit_convention or name
        except Exception as error:  # raised by the user's code
            errors.append(error)
    if eight_bit_convention:
        return eight_bit_convention
    output_error = next((error for error in errors if isinstance(error, InputError)), None)
    raise output_error or InputError(_describe_failure(errors[0], photo)) from errors[0]


def _convert_output(output: Any) -> np.ndarray:
    """Return a transform's `output` as a uint8 or float32 array of shape `(H, W, 3)`."""
    if isinstance(output, Mapping):
        output = next((output[key] for key in OUTPUT_KEYS if key in output), output)
    if isinstance(output, list) and len(output) == 1:
        output = output[0]
    if not isinstance(output, torch.Tensor | np.ndarray | Image.Image):
        raise InputError(f"The transform must return one image or tensor, not a {type(output).__name__}.")
    if isinstance(output, torch.Tensor):
        output = (output.float() if output.is_floating_point() else output).numpy(force=True)
    array = np.asarray(output)
    shape = array.shape
    array = array[0] if array.ndim == 4 and len(array) == 1 else np.atleast_3d(array)
    if array.ndim == 3 and len(array) in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (1, 3):
        raise InputError(f"The transform must return one image with 1 or 3 channels; got shape {shape}.")
    return np.broadcast_to(array, (*array.shape[:2], 3)).astype(np.uint8 if array.dtype == np.uint8 else "f4")


def _resolve_image_size(
    output_sizes: Sequence[Sequence[int]], stated_size: Sequence[int] | None
) -> list[int]:
    height, width = output_sizes[0]
    if output_sizes[0] != output_sizes[1]:
        if not stated_size:
            raise InputError(
                "The transform's output size depends on the image, but batches require a fixed size. Add a "
                "resize and a crop to it, or state the size with image_size or MODEL.IMAGE_SIZE."
            )
        return list(stated_size)
    if stated_size and list(stated_size) != [height, width]:
        raise InputError(
            f"The transform returns images of {width}x{height} pixels, but image_size is "
            f"{stated_size[1]}x{stated_size[0]}. Leave image_size out."
        )
    return [height, width]


def _iterate_steps(function: Any) -> Iterator[Any]:
    yield function
    with suppress(TypeError):  # `transforms` is not a list of steps
        for step in getattr(function, "transforms", ()):
            yield from _iterate_steps(step)


def _get_random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, numpy_index, *_ = numpy_state
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), bytes(numpy_keys), numpy_index


def _describe_failure(error: Exception, image: Image.Image) -> str:
    return (
        f"The transform fails on an RGB image of {image.width}x{image.height} pixels: "
        f"{type(error).__name__}: {get_first_line(error)}"
    )
