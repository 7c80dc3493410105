"""ViDA: homeostatic visual domain adapters."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.adapters import inject_adapters, scale_adapters
from tta_methods.ops.losses import Loss, cross_entropy, hard_cross_entropy, symmetric_cross_entropy
from tta_methods.ops.scales import (
    NEAR_SCALES,
    PUBLISHED_SCALES,
    average_view_probabilities,
    forward_multi_scale,
)
from tta_methods.ops.views import forward_augmented_views
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import (
    AtLeastTwo,
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    OptimSettings,
    Scales,
    SourceUse,
    setting,
)

UNCERTAINTY_SCALE = 0.1


@dataclass(frozen=True, kw_only=True)
class ViDASettings(OptimSettings):
    """The defaults are those published for ImageNet-C. The warm-up's are ours: none are published."""

    lr: NonNegative = setting(5e-7, "Learning rate.")
    adapter_lr: NonNegative = setting(2e-7, "Learning rate of the adapters.")
    low_rank: Count = setting(1, "Rank of the low-rank adapter.")
    high_rank: Count = setting(128, "Rank of the high-rank adapter.")
    views: AtLeastTwo = setting(10, "Augmented views for the uncertainty, for a classifier.")
    scales: Scales = setting(PUBLISHED_SCALES, "Scales of a segmentation model's teacher views.")
    threshold: NonNegative = setting(
        0.2, "Uncertainty threshold Θ above which the high-rank adapter gains weight."
    )
    symmetric: bool = setting(True, "Use symmetric cross-entropy; the CIFAR recipes do not.")
    ema: Fraction = setting(0.999, "EMA decay of the teacher.")
    adapter_ema: Fraction = setting(0.8, "EMA decay of the teacher's adapters.")
    restore: BelowOne = setting(0.0, "Probability that stochastic restore resets a weight at each step.")
    warm_up_images: Natural = setting(50_000, "Source images for the adapters' warm-up, at most one epoch.")
    warm_up_lr: NonNegative = setting(1e-5, "Learning rate of the warm-up.")

    presets: ClassVar = {
        "segmentation": {
            "optimizer": "Adam",
            "lr": 1e-4,
            "adapter_lr": 1e-4,
            "adapter_ema": 0.999,
            "restore": 0.01,
            "scales": NEAR_SCALES,
        }
    }

    def source_use(self) -> SourceUse:
        return "optional" if self.warm_up_images else "none"


@register("vida")
class ViDA(TTAMethod):
    """A mean teacher with a low-rank and a high-rank adapter, which uncertainty balances."""

    citation = Citation(
        "Liu et al.",
        "ViDA: Homeostatic Visual Domain Adapter for Continual Test Time Adaptation",
        "ICLR",
        "2024",
    )
    settings_class = ViDASettings
    cost = "12 F + 1 B"
    writes_only_through_ops = True
    segments = True
    settings: ViDASettings
    scales: Tensor

    def setup(self) -> None:
        settings = self.settings
        student = self.model
        student.use_batch_statistics()
        self.optimize(student.parameters())
        self.adapters = inject_adapters(student.get_adapter_layers(), (settings.low_rank, settings.high_rank))
        self.optimize(self.adapters, settings.adapter_lr)
        self.register_buffer("scales", torch.ones(2))
        self._initialize_teacher()

    def learn_from_source(self, source: SourceData) -> None:
        """Warm up the adapters alone, on the labeled `source` data."""
        optimizer = torch.optim.Adam(self.adapters, self.settings.warm_up_lr)
        for images, labels in source.batches(self.settings.warm_up_images):
            F.cross_entropy(self.model.logits(images), labels).backward(inputs=self.adapters)
            optimizer.step()
            optimizer.zero_grad()
        self._initialize_teacher()

    def _initialize_teacher(self) -> None:
        settings = self.settings
        adapters = set(self.adapters)
        self.teacher = self.model.frozen_copy()
        self.ema = self.moving_average(
            self.teacher.parameters(),
            self.model.parameters(),
            lambda parameter: settings.adapter_ema if parameter in adapters else settings.ema,
        )
        self.restore = self.stochastic_restore(self.model.parameters(), settings.restore)

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        scale_adapters(self.teacher, self.scales)  # those of the previous step
        if self.model.segments:
            views = forward_multi_scale(self.teacher, images, settings.scales)
        else:
            views = forward_augmented_views(self.teacher, images, self.generator, settings.views)
        uncertainty = UNCERTAINTY_SCALE * views.var(0).mean()

        high_rank_offset = torch.where(uncertainty >= settings.threshold, uncertainty, -uncertainty)
        self.scales.copy_(torch.stack([1 - high_rank_offset, 1 + high_rank_offset]))
        scale_adapters(self, self.scales)

        criterion: Loss = symmetric_cross_entropy if settings.symmetric else cross_entropy
        if self.model.segments:
            target = average_view_probabilities(views)
            criterion = hard_cross_entropy
        else:
            target = self.teacher.logits(images)
        self.update(criterion(target, self.model.logits(images)).mean(), then=self.ema)
        self.restore()
        return target
