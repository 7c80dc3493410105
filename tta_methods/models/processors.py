"""The image processors of `transformers`, as a model's preprocessing metadata."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from tta_methods.console import logger
from tta_methods.errors import InputError
from tta_methods.io.files import normalize_json
from tta_methods.models.hub import read_model_json
from tta_methods.models.loader_registry import wrap_load_errors
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.preprocessing import apply_transform
from tta_methods.models.transforms import ImageTransform


def read_processor_config(source: str) -> dict[str, Any]:
    """Return the image processor's config in the directory or hub model `source`, or {} if it has none."""
    if not source:
        return {}
    config = read_model_json(source, "preprocessor_config.json")
    return config or read_model_json(source, "processor_config.json").get("image_processor", {})


def apply_processor(metadata: ModelMetadata, source: str) -> ModelMetadata:
    """Return `metadata` with the preprocessing of the image processor of `source`, if it has one."""
    if not read_processor_config(source):
        return metadata
    from transformers import AutoImageProcessor

    with wrap_load_errors(f"the processor of {source}", None):
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    return apply_image_processor(metadata, processor, source)


def apply_image_processor(metadata: ModelMetadata, processor: Any, source: str) -> ModelMetadata:
    """Return `metadata` with the preprocessing of `processor`, the image processor of the model `source`.

    The processor itself is kept only if no built-in resize and crop gives its pixels on the probe photos.
    """
    config = normalize_json(processor.to_dict())
    metadata = replace(metadata, **parse_normalization(config), crop_mode="center_down")
    with suppress(LookupError, TypeError, ValueError):  # the fields only give the first candidate to compare
        metadata = replace(metadata, **_parse_geometry(config))
    try:
        transform = ImageTransform(processor)
    except InputError as error:  # a processor that keeps the aspect ratio has no fixed output size
        logger.warning(
            f"Resizing to {metadata.image_size} in place of the image processor of {source}. {error}"
        )
        return metadata
    observed = apply_transform(metadata, transform)
    if observed.needs_transform:
        return replace(observed, processor=config)
    if np.allclose(observed.mean + observed.std, metadata.mean + metadata.std, rtol=1e-4, atol=1e-5):
        observed = replace(observed, mean=metadata.mean, std=metadata.std)  # unrounded
    return replace(observed, transform=None)


def rebuild_processor(config: Mapping[str, Any]) -> ImageTransform:
    """Return the image processor whose `to_dict` gave `config`."""
    import transformers

    name = str(config.get("image_processor_type"))
    if "ImageProcessor" not in name or not hasattr(transformers, name):
        raise InputError(f"transformers has no image processor named {name}.")
    return ImageTransform(getattr(transformers, name).from_dict(dict(config)))


def parse_normalization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `mean` and `std`, for images in [0, 1], that an image processor's `config` states."""
    white_level = 255 * config["rescale_factor"] if config.get("do_rescale") else 255
    do_normalize = config.get("do_normalize")
    mean = np.resize(config["image_mean"] if do_normalize else 0, 3)
    std = np.resize(config["image_std"] if do_normalize else 1, 3)
    return {"mean": (mean / white_level).tolist(), "std": (std / white_level).tolist()}


def _parse_geometry(config: Mapping[str, Any]) -> dict[str, Any]:
    resize_size = config["size"]
    crop_size = config.get("crop_size") if config.get("do_center_crop") else None
    side = resize_size.get("shortest_edge") or resize_size["height"]
    if crop_size:
        image_size = [crop_size["height"], crop_size["width"]]
    else:
        image_size = [side, resize_size.get("width") or side]
    return {
        "image_size": image_size,
        "crop_mode": "center_down" if resize_size.get("shortest_edge") else "squash",
        "crop_pct": config.get("crop_pct") or image_size[0] / side,
        "interpolation": Image.Resampling(config["resample"]).name.lower(),
    }
