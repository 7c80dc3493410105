"""Tent: entropy minimization."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.losses import entropy, hard_cross_entropy
from tta_methods.registry import register
from tta_methods.settings import NonNegative, OptimSettings, setting


@dataclass(frozen=True, kw_only=True)
class NormTuningSettings(OptimSettings):
    """Settings shared by the methods that take Tent's learning rate."""

    lr: NonNegative = setting(2.5e-4, "Learning rate.")


@dataclass(frozen=True, kw_only=True)
class TentSettings(NormTuningSettings):
    """Settings of `Tent`. The "Tent" of the published ACDC tables has `hard_labels=True`."""

    hard_labels: bool = setting(
        False, "Use cross-entropy against the predicted class in place of the entropy."
    )

    presets: ClassVar = {"segmentation": {"optimizer": "Adam", "lr": 1e-4}}


@register("tent")
class Tent(TTAMethod):
    """Entropy minimization on the affine parameters of the normalization layers."""

    citation = Citation(
        "Wang et al.", "Tent: Fully Test-Time Adaptation by Entropy Minimization", "ICLR", "2021"
    )
    settings_class = TentSettings
    cost = "1 F + 1 B"
    writes_only_through_ops = True
    segments = True
    predicts_with = "model"

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.optimize(self.model.norm_parameters())

    def step(self, images: Tensor) -> Tensor:
        logits = self.model.logits(images)
        loss = hard_cross_entropy(logits, logits) if self.settings.hard_labels else entropy(logits)
        self.update(loss.mean())
        return logits
