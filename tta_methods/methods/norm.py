"""AdaBN: test-time batch normalization."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.errors import InputError
from tta_methods.models.backbones.patches import PatchBackbone
from tta_methods.models.batch_norm import (
    AlphaBatchNorm,
    TrainingBatchNorm,
    convert_batch_norms,
    update_running_statistics,
)
from tta_methods.registry import register
from tta_methods.settings import Fraction, Settings, setting


@dataclass(frozen=True, kw_only=True)
class NormSettings(Settings):
    """Settings of `Norm`."""

    statistics: Literal["batch", "alpha", "ema"] = setting(
        "batch", "batch, alpha (mixed with the source's) or ema; the last two follow Schneider et al., 2020."
    )
    share: Fraction = setting(0.1, "Weight of the batch statistics, for alpha and ema.")

    def get_unused_fields(self) -> dict[str, str]:
        return {"share": "statistics is batch"} if self.statistics == "batch" else {}

    def scaled(self, factor: float) -> dict[str, Any]:
        return {} if self.statistics == "batch" else {"share": min(1, self.share * factor)}


@register("norm")
class Norm(TTAMethod):
    """Batch norms use the stream's statistics. On a ViT this equals Source."""

    citation = Citation(
        "Li et al.", "Revisiting Batch Normalization for Practical Domain Adaptation", "", "2016"
    )
    settings_class = NormSettings
    cost = "1 F, or 2 F for ema"
    writes_only_through_ops = True
    predicts_with = "model"
    settings: NormSettings

    def setup(self) -> None:
        if not (self.model.get_batch_norms() or isinstance(self.model, PatchBackbone)):
            raise InputError(
                f"norm has nothing to adapt in this {type(self.model.network).__name__}: it has no batch "
                "norm with running statistics. If they were fused into the convolutions, pass the unfused "
                "model. Otherwise, try keel or neo."
            )
        if self.settings.statistics == "batch":
            self.model.use_batch_statistics()
        elif self.settings.statistics == "alpha":
            convert_batch_norms(self.model.get_batch_norms(), AlphaBatchNorm, alpha=self.settings.share)
        else:
            self.with_buffers = self.model.get_batch_norms()
            convert_batch_norms(self.with_buffers, TrainingBatchNorm, momentum=self.settings.share)
            self.predicts_after_adapting = bool(self.with_buffers)

    def step(self, images: Tensor) -> Tensor:
        if self.with_buffers:
            with update_running_statistics(self.with_buffers):
                self.finite.require(self.model.logits(images).isfinite())
        return self.model.logits(images)
