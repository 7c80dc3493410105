"""The metadata that a model carries in addition to its weights."""

from dataclasses import dataclass, replace
from typing import Any

from tta_methods.label_space import LabelSpace
from tta_methods.models.transforms import ImageTransform

METADATA_ATTRIBUTE = "tta_metadata"
ZERO_SHOT_MODEL_TYPE = "zero_shot"  # the `model_type` in the `config` of a zero-shot classifier
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class ModelMetadata:
    """Everything needed to rebuild a model and preprocess its inputs, like timm's `PretrainedCfg`.

    Attributes:
        architecture: The name by which a loader creates the model.
        num_classes: The number of logits of the head.
        classes: The class names, or None if unknown.
        image_size: The input height and width.
        mean: The normalization mean of each channel, for images in [0, 1].
        std: The normalization standard deviation of each channel.
        interpolation: The Pillow resampling filter, in lower case.
        task: "classification" or "segmentation".
        config: The `transformers` config, if `architecture` does not determine the layers.
        crop_mode: "imagenet_c", which `fit` uses; timm's "center", "squash" or "border"; or "center_down",
            the center crop of `transformers`.
        crop_pct: The fraction of the resized image's side that the crop retains.
        reduce_labels: See `LabelSpace`.
        class_indices: The outputs to which the model is restricted, or None for all.
        source_quantile_range: For a segmentation model, `compute_source_quantile_range` of its training data.
        transform: The user's transform or the image processor, which replaces the built-in resize and crop.
            It is never stored.
        needs_transform: Whether `crop_mode`, `crop_pct` and `interpolation` only approximate the transform.
        processor: The config from which `transform` is rebuilt, if it is an image processor.
        is_user_module: Whether the user's code built the module, so that `architecture` may not rebuild it.
    """

    architecture: str
    num_classes: int
    classes: list[str] | None
    image_size: list[int]
    mean: list[float]
    std: list[float]
    interpolation: str
    task: str = "classification"
    config: dict[str, Any] | None = None
    crop_mode: str = "imagenet_c"
    crop_pct: float = 0.875
    reduce_labels: bool = False
    class_indices: list[int] | None = None
    source_quantile_range: list[list[float]] | None = None
    transform: ImageTransform | None = None
    needs_transform: bool = False
    processor: dict[str, Any] | None = None
    is_user_module: bool = False

    @property
    def label_space(self) -> LabelSpace:
        """The classes of the model. A single logit represents two classes."""
        names = self.classes
        if names and len(names) == 1:
            names = [f"not {names[0]}", *names]
        return LabelSpace(max(2, self.num_classes), names, self.class_indices, self.reduce_labels)

    @property
    def is_zero_shot(self) -> bool:
        """Whether the model is the image tower of CLIP or SigLIP, or an export of one."""
        return (self.config or {}).get("model_type") == ZERO_SHOT_MODEL_TYPE

    def attach(self, model: Any, **overrides: Any) -> Any:
        """Store this metadata, with `overrides`, on `model` so that copies inherit it. Return `model`."""
        setattr(model, METADATA_ATTRIBUTE, replace(self, **overrides))
        return model
