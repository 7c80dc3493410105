"""Decode image files to 8-bit RGB in their EXIF orientation, as an image viewer displays them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tta_methods.data.hdr import convert_hdr_to_srgb, read_hdr_codes
from tta_methods.errors import InputError

# Pillow registers these formats, but decodes them through an external program or not at all.
EXCLUDED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
MAX_UINT12 = 2**12 - 1
MAX_UINT14 = 2**14 - 1
MAX_UINT16 = 2**16 - 1
UINT8_TO_UINT16 = 257
FLOAT_RANGE_TOLERANCE = 0.05  # resampling overshoots [0, 1]
TIFF_SIGNED_INTEGER = 2


class UnreadableImageError(InputError):
    """The image at `path` cannot be decoded, for `reason`."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "Cannot read the image {}: {}".format(*self.args)


@cache
def list_readable_formats() -> list[str]:
    """Return the names of the formats that Pillow decodes itself."""
    Image.init()
    return [name for name in Image.ID if name not in EXCLUDED_FORMATS]


@contextmanager
def open_image(source: Path | bytes) -> Iterator[Any]:
    """Yield the Pillow image of `source`, a path or bytes. Errors become `UnreadableImageError`."""
    name = source if isinstance(source, Path) else f"of {len(source)} bytes"
    try:
        if isinstance(source, Path) and source.exists() and not source.is_file():
            raise OSError("it is not a regular file")  # opening a named pipe would block
        file = BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=list_readable_formats()) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(name, "it is damaged, or in a format that Pillow cannot read.") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(name, getattr(error, "strerror", None) or str(error)) from error


def read_image(path: Path | bytes, white_level: float | None = None, min_side: int = 0) -> Image.Image:
    """Decode an image file.

    Args:
        path: The file's path or content.
        white_level: The value of white in a file with more than 8 bits per channel.
        min_side: If positive, a JPEG file is decoded at a scale down to 1/8 that leaves both sides at least
            this long.

    Returns:
        An 8-bit RGB image.
    """
    with open_image(path) as file:
        hdr_codes = read_hdr_codes(file)
        if not _has_high_bit_depth(file):
            if min_side:
                file.draft(None, (min_side, min_side))
            ImageOps.exif_transpose(file, in_place=True)
            return _convert_hdr_image(file, hdr_codes) if hdr_codes else convert_to_rgb(file)
        white_level = white_level or _get_header_white_level(file)
        values, alpha = _read_high_bit_depth_values(file, path)
        if hdr_codes and values.dtype.kind == "u":
            signal = np.broadcast_to(np.atleast_3d(values), (*values.shape[:2], 3))
            image = convert_hdr_to_srgb(signal, *hdr_codes)
        else:
            image = convert_to_8bit(values, white_level)
    return _composite_alpha(image, alpha)


def convert_pil_image(image: Image.Image, white_level: float | None) -> Image.Image:
    """Return an in-memory `image` as `read_image` would decode its file with `white_level`."""
    try:
        hdr_codes = read_hdr_codes(image)
        oriented = ImageOps.exif_transpose(image)
        if oriented.mode.startswith(("I", "F")):
            return convert_to_rgb(convert_to_8bit(np.asarray(oriented), white_level))
        return _convert_hdr_image(oriented, hdr_codes) if hdr_codes else convert_to_rgb(oriented)
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(image, "filename", "") or "in memory", str(error)) from error


def is_opaque_8bit(path: Path) -> bool:
    """Return whether the image at `path` is opaque 8-bit SDR, so that no setting affects its decoding."""
    with open_image(path) as file:
        return not (_has_high_bit_depth(file) or file.has_transparency_data or read_hdr_codes(file))


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, composited on white. An all-zero alpha channel is treated as unused."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox():
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def convert_to_8bit(values: np.ndarray, white_level: float | None) -> Image.Image:
    """Return an 8-bit image of `values`, shape `(height, width[, channels])`, with `white_level` at 255.

    Raises:
        ValueError: If `white_level` is `None` and `values` do not determine it, or if most values exceed it.
    """
    is_float = values.dtype.kind == "f"
    values = np.nan_to_num(values, posinf=0, neginf=0)
    white_level = white_level or _infer_white_level(values)
    if not white_level or (values > white_level).mean() > 1 / 2:
        cause = (
            f"most lie above {white_level:g}" if white_level else "the file does not say which value is white"
        )
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and {cause}. State the white level "
            "with INPUT.WHITE_LEVEL (--white-level in `fit`), such as 4095 for 12 bits."
        )
    if is_float:
        scaled = (values * (255 / white_level)).round()
    else:
        scaled = values.astype(float) * 256 // (white_level + 1)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def _infer_white_level(values: np.ndarray) -> float | None:
    if values.dtype.kind == "f":
        is_unit_range = values.min() >= -FLOAT_RANGE_TOLERANCE and values.max() <= 1 + FLOAT_RANGE_TOLERANCE
        return 1 if is_unit_range else None
    # Sensors with 10 to 14 bits are stored as uint16, so such values are ambiguous, unless they are
    # 8-bit values that were widened.
    if values.dtype.str[1:] == "u2" and (values.max() > MAX_UINT14 or not (values % UINT8_TO_UINT16).any()):
        return MAX_UINT16
    return None


def _convert_hdr_image(image: Image.Image, hdr_codes: tuple[int, int]) -> Image.Image:
    """Convert an HDR image that Pillow decodes to 8 bits per channel."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    signal = UINT8_TO_UINT16 * np.asarray(image.convert("RGB"), np.uint16)
    return _composite_alpha(convert_hdr_to_srgb(signal, *hdr_codes), alpha)


def _composite_alpha(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha is not None:
        image = Image.merge("RGBA", [*image.convert("RGB").split(), alpha])
    return convert_to_rgb(image)


def _has_high_bit_depth(file: Any) -> bool:
    return file.mode.startswith(("I", "F")) or _is_signed(file) or ";16" in _get_raw_mode(file)


def _is_signed(file: Any) -> bool:
    return (
        file.format == "TIFF" and file.tag_v2.get(ExifTags.Base.SampleFormat, (1,))[0] == TIFF_SIGNED_INTEGER
    )


def _get_raw_mode(file: Any) -> str:
    """Return Pillow's name for the stored pixel layout of a PNG or TIFF `file`, or an empty string."""
    arguments = file.tile[0].args if file.format in ("PNG", "TIFF") and file.tile else ""
    return arguments if isinstance(arguments, str) else arguments[0]


def _get_header_white_level(file: Any) -> float | None:
    if file.format == "PPM" and file.mode != "F":  # Pillow rescales by the header's maximum
        return MAX_UINT16
    return MAX_UINT12 if _get_raw_mode(file) == "I;12" else None


def _read_high_bit_depth_values(file: Any, path: Path | bytes) -> tuple[np.ndarray, Image.Image | None]:
    """Return the grayscale or color values of `file`, and its alpha channel or `None`."""
    raw_mode = _get_raw_mode(file)
    is_signed = _is_signed(file)
    image = ImageOps.exif_transpose(file)
    values = np.asarray(image)
    if values.ndim == 2:
        return values.view(np.int8) if is_signed and image.mode == "L" else values, None
    if image.mode == "CMYK":
        return UINT8_TO_UINT16 * np.asarray(image.convert("RGB"), np.uint16), None
    # Pillow decodes only the high byte of a color channel. With the byte order swapped, it gives the low one.
    if raw_mode == "LA;16B":
        swapped_mode, channels = "RGBA", slice(1, 2)
    else:
        swapped_mode, channels = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B"), slice(3)
    with open_image(path) as reopened:
        reopened.tile = [
            tile._replace(args=swapped_mode if tile.args == raw_mode else (swapped_mode, *tile.args[1:]))
            for tile in reopened.tile
        ]
        low_bytes = np.asarray(ImageOps.exif_transpose(reopened))[..., channels]
    alpha = image.getchannel("A") if image.mode == "RGBA" else None
    return values[..., :3].astype(np.uint16) << 8 | low_bytes, alpha
