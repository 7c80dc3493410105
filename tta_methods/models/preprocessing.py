"""Preprocess an image for a model, and compare the built-in resize and crop with a transform."""

from dataclasses import replace
from itertools import product

import numpy as np
from PIL import Image

from tta_methods.data.images import resize_and_crop
from tta_methods.errors import InputError
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.transforms import MAX_PIXEL_ERROR, PROBE_SIZES, ImageTransform, make_probe_photo

CROP_MODES = ("center", "center_down", "squash", "border")
INTERPOLATIONS = ("bilinear", "bicubic", "nearest", "lanczos")
RAMP_SIDE = 256


def preprocess_image(image: Image.Image, metadata: ModelMetadata) -> Image.Image | np.ndarray:
    """Return `image` at a classifier's input size, by the transform or else the geometry in `metadata`."""
    if metadata.transform:
        return metadata.transform(image)
    return resize_and_crop(
        image,
        metadata.image_size,
        metadata.interpolation,
        metadata.crop_mode,
        metadata.crop_pct,
        metadata.mean,
    )


def apply_transform(metadata: ModelMetadata, transform: ImageTransform) -> ModelMetadata:
    """Return `metadata` with `transform`, its size and normalization, and the nearest built-in geometry.

    Files store that geometry, because they cannot store the transform.
    """
    mean, std = (transform.mean, transform.std) if transform.mean else (metadata.mean, metadata.std)
    metadata = replace(
        metadata, image_size=transform.image_size, mean=mean, std=std, transform=None, processor=None
    )
    geometry = _find_nearest_geometry(metadata, transform)
    if metadata.task == "segmentation" and (geometry.crop_mode, geometry.crop_pct) != ("squash", 1):
        raise InputError(
            "A segmentation model's transform must resize the full image, without crop or padding."
        )
    return replace(geometry, transform=transform)


def _find_nearest_geometry(metadata: ModelMetadata, transform: ImageTransform) -> ModelMetadata:
    """Return the first geometry that reproduces `transform`, or else the nearest, with `needs_transform`."""
    photos = [make_probe_photo(*size) for size in PROBE_SIZES]
    try:
        expected = [transform(photo).astype(float) for photo in photos]
        resized_width = _measure_resized_width(transform)
    except InputError:  # the transform gives its size only for one aspect ratio
        return replace(metadata, crop_mode="squash", crop_pct=1.0, needs_transform=True)

    def compute_errors(candidate: ModelMetadata, index: int) -> np.ndarray:
        fill = replace(candidate, mean=candidate.mean or [0.0])
        return np.abs(np.asarray(preprocess_image(photos[index], fill)) - expected[index])

    width = metadata.image_size[1]
    sides = dict.fromkeys(max(width, resized_width + offset) for offset in (0, -1, 1))
    modes = dict.fromkeys(
        [metadata.crop_mode, *CROP_MODES] if metadata.crop_mode in CROP_MODES else CROP_MODES
    )
    candidates = [metadata] if metadata.crop_mode in CROP_MODES and metadata.task == "classification" else []
    candidates += [
        replace(metadata, interpolation=interpolation, crop_pct=width / side, crop_mode=mode)
        for interpolation, side, mode in product(INTERPOLATIONS, sides, modes)
    ]
    mean_errors = []
    for candidate in candidates:
        errors = compute_errors(candidate, 0)
        mean_errors.append(errors.mean())
        if errors.max() <= MAX_PIXEL_ERROR and compute_errors(candidate, 1).max() <= MAX_PIXEL_ERROR:
            return replace(candidate, needs_transform=False)
    return replace(candidates[np.argmin(mean_errors)], needs_transform=True)


def _measure_resized_width(transform: ImageTransform) -> int:
    """Return the width to which `transform` resizes a square before it crops, from the slope of a ramp."""
    ramp = Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE).convert("RGB")
    pixels = transform(ramp)
    row = pixels[len(pixels) // 2, :, 1]
    columns = np.arange(len(row))[len(row) // 8 : len(row) - len(row) // 8]
    slope = abs(np.polyfit(columns, row[columns], 1)[0])
    return round(RAMP_SIDE / np.clip(slope, RAMP_SIDE / (4 * len(row)), RAMP_SIDE / len(row)))
