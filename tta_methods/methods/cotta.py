"""CoTTA: a mean teacher with augmentation averaging and stochastic restore."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.class_count import interpolate_by_class_count
from tta_methods.ops.losses import Loss, cross_entropy, hard_cross_entropy, symmetric_cross_entropy
from tta_methods.ops.scales import (
    NEAR_SCALES,
    PUBLISHED_SCALES,
    average_view_probabilities,
    forward_multi_scale,
)
from tta_methods.ops.views import forward_augmented_views
from tta_methods.registry import register
from tta_methods.settings import (
    BelowOne,
    Count,
    Fraction,
    NonNegative,
    OptimSettings,
    Scales,
    Settings,
    setting,
)

PUBLISHED_THRESHOLDS = {10: 0.92, 100: 0.72, 1000: 0.1}  # by the number of classes


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(OptimSettings):
    """Settings shared with SVDP. The defaults are those published for a ViT on ImageNet-C."""

    lr: NonNegative = setting(1e-4, "Learning rate.")
    threshold: Fraction | None = setting(
        None, "Augment below this source confidence; None selects it by the number of classes."
    )
    scales: Scales = setting(PUBLISHED_SCALES, "Scales of a segmentation model's teacher views.")
    ema: Fraction = setting(0.999, "EMA decay of the teacher.")
    restore: BelowOne = setting(0.001, "Probability that stochastic restore resets a weight at each step.")


@dataclass(frozen=True, kw_only=True)
class CoTTASettings(TeacherSettings):
    """Settings of `CoTTA`."""

    views: Count = setting(32, "Number of augmented views, for a classifier.")
    symmetric: bool = setting(True, "Use symmetric cross-entropy; the CIFAR recipes do not.")

    presets: ClassVar = {
        "segmentation": {
            "optimizer": "Adam",
            "lr": 1e-5,
            "threshold": 0.69,
            "restore": 0.01,
            "scales": NEAR_SCALES,
        }
    }


@register("cotta")
class CoTTA(TTAMethod):
    """A mean teacher that averages augmented views at low source confidence, with stochastic restore."""

    citation = Citation("Wang et al.", "Continual Test-Time Domain Adaptation", "CVPR", "2022")
    settings_class: ClassVar[type[Settings]] = CoTTASettings
    cost = "3 F + 1 B, and 31 F more at low confidence"
    writes_only_through_ops = True
    segments = True
    predicts_with: str | None = "teacher"  # if it never augments

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.teacher = self.model.frozen_copy()
        self.anchor = self.model.frozen_copy()
        weights = self.model.weights_and_biases()
        self.optimize(weights)
        self.ema = self.moving_average(self.teacher.weights_and_biases(), weights, self.settings.ema)
        self.predicts_with = "teacher" if self.settings.threshold == 0 else None
        self.restore = self.stochastic_restore(weights, self.settings.restore)

    def choose_branch(self, images: Tensor) -> Tensor:
        """Return whether the source confidence on `images` is low. Segmentation decides per pixel."""
        if self.model.segments:
            return images.new_zeros(())
        probabilities = self.anchor.logits(images).softmax(1)
        return probabilities.amax(1).mean() < self.get_threshold(probabilities.shape[1])

    def get_threshold(self, num_classes: int) -> float:
        """Return the confidence threshold for a model with `num_classes` classes."""
        threshold = self.settings.threshold
        return (
            interpolate_by_class_count(PUBLISHED_THRESHOLDS, num_classes) if threshold is None else threshold
        )

    @property
    def counts(self) -> dict[str, int]:
        return {} if self.model.segments else {"augmented_batches": int(self.branch_taken)}

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        criterion: Loss = symmetric_cross_entropy if settings.symmetric else cross_entropy
        if self.model.segments:
            target = self.compute_pixel_target(
                images, forward_multi_scale(self.teacher, images, settings.scales)
            )
            criterion = hard_cross_entropy
        elif self.branch_taken:
            target = forward_augmented_views(self.teacher, images, self.generator, settings.views).mean(0)
        else:
            target = self.teacher.logits(images)

        self.update(criterion(target, self.model.logits(images)).mean(), then=self.ema)
        self.restore()
        return target

    def compute_pixel_target(self, images: Tensor, views: Tensor) -> Tensor:
        """Return log-probabilities: the unaugmented view's where the source is confident, else the mean's.

        Args:
            images: Shape `(B, 3, H, W)`.
            views: The teacher's logits from `forward_multi_scale`, shape `(V, B, C, H, W)`.
        """
        is_confident = self.anchor.logits(images).softmax(1).amax(1, keepdim=True) > self.get_threshold(
            views.shape[2]
        )
        return torch.where(is_confident, views[0].log_softmax(1), average_view_probabilities(views))
