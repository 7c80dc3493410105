"""The preprocessing of a benchmark's images."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from tta_methods.config.schema import Config
from tta_methods.data.images import CROP_FRACTION, resize_and_crop, stretch_image
from tta_methods.errors import InputError
from tta_methods.io.files import hash_values, normalize_json
from tta_methods.io.migrations import get_stored_crop_mode
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.transforms import ImageTransform
from tta_methods.runtime.prefetch import convert_to_float_images


@dataclass(frozen=True)
class Preprocessing:
    """Converts decoded images to model inputs. The fields are hashed into a result's protocol.

    Attributes:
        kind: "checkpoint" for the weights' preprocessing; "paper" for that of the ViDA, ADMA and MiDEA
            tables; "cotta" for the papers' geometry with the weights' normalization; "whole" for a
            segmentation model's, which does not crop; "transform" for the model's own transform.
        size: The model's input height and width.
        interpolation: The resampling filter.
        second_crop: Whether pre-cropped images are resized and cropped again. The papers resize
            ImageNet-C's 224 pixels to 256 and crop 224.
        mean: The per-channel mean that the method subtracts.
        std: The per-channel standard deviation that the method divides by.
        crop: The weights' `(crop_mode, crop_pct)`, for images of arbitrary size.
        transform: The model's own transform. A protocol has the hash of its signature.
    """

    kind: str
    size: list[int]
    interpolation: str
    second_crop: bool
    mean: list[float]
    std: list[float]
    crop: tuple[str, float] | None = None
    transform: ImageTransform | None = None

    @classmethod
    def from_config(cls, cfg: Config, metadata: ModelMetadata) -> Self:
        """Return the preprocessing that `cfg` selects for the model with `metadata`."""
        kind = cfg.model.preprocessing
        if transform := metadata.transform:
            if kind not in ("auto", "checkpoint"):
                raise InputError(f"MODEL.PREPROCESSING {kind} would replace the model's own transform.")
            size, mean, std = metadata.image_size, metadata.mean, metadata.std
            return cls("transform", size, metadata.interpolation, False, mean, std, transform=transform)
        if cfg.task.is_dense:
            if kind not in ("auto", "checkpoint"):
                raise InputError(f"MODEL.PREPROCESSING {kind} crops, so it is only for classifiers.")
            return cls("whole", metadata.image_size, "bilinear", False, metadata.mean, metadata.std)
        if kind == "auto":
            kind = (
                "paper"
                if cfg.dataset.is_papers_model(metadata.architecture, cfg.model.ckpt_path)
                else "checkpoint"
            )
        if kind == "checkpoint":
            crop = None if cfg.dataset.is_precropped else (metadata.crop_mode, metadata.crop_pct)
            return cls(
                kind, metadata.image_size, metadata.interpolation, False, metadata.mean, metadata.std, crop
            )
        mean, std = ([0.0] * 3, [1.0] * 3) if kind == "paper" else (metadata.mean, metadata.std)
        return cls(kind, metadata.image_size, "bilinear", cfg.dataset.uses_second_crop, mean, std)

    def to_dict(self) -> dict[str, Any]:
        """Return the `preprocessing` entry of a result's protocol."""
        fields = asdict(self) | {"transform": self.transform and hash_values(self.transform.signature)}
        values = {name: value for name, value in normalize_json(fields).items() if value is not None}
        if self.crop:
            values["crop"][0] = get_stored_crop_mode(self.crop[0])
        return values

    def apply_on_host(self, image: Image.Image) -> Image.Image | np.ndarray:
        """Return `image` resized and cropped. It runs in the data loader's workers."""
        if self.transform:
            return self.transform(image)
        if self.kind == "whole":
            return stretch_image(image, self.size)
        if self.crop:
            return resize_and_crop(image, self.size, self.interpolation, *self.crop, self.mean)
        if not self.second_crop:
            return image
        height, width = self.size
        image = image.resize(
            (round(width / CROP_FRACTION), round(height / CROP_FRACTION)), Image.Resampling.BILINEAR
        )
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))

    def apply_on_device(self, pixels: Tensor) -> Tensor:
        """Convert uint8 `pixels` of shape `(N, H, W, 3)` to floats in [0, 1] of shape `(N, 3, *size)`."""
        images = convert_to_float_images(pixels)
        if list(images.shape[2:]) == self.size:
            return images
        if self.kind != "checkpoint":
            return F.interpolate(images, self.size, mode="bilinear")
        mode = "bilinear" if self.interpolation == "bilinear" else "bicubic"
        return F.interpolate(images, self.size, mode=mode, antialias=True).clamp(0, 1)  # as Pillow does
