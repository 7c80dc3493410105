"""NEO (ICLR 2026): adaptation without optimization, by re-centering the features."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.registry import register
from tta_methods.settings import Fraction, Settings, setting


@dataclass(frozen=True, kw_only=True)
class NEOSettings(Settings):
    """Settings of `NEO`."""

    decay: Fraction = setting(0.9, "EMA decay of the mean feature, per batch; published for batches of 64.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"decay": max(0, 1 - (1 - self.decay) * factor)}


@register("neo")
class NEO(TTAMethod):
    """Subtracts a running mean from the feature that enters the frozen classifier."""

    settings_class = NEOSettings
    cost = "1 F"
    writes_only_through_ops = True
    needs_head = True
    settings: NEOSettings
    logit_mean_ema: Tensor

    def setup(self) -> None:
        self.register_buffer("logit_mean_ema", torch.zeros(self.model.num_classes))

    def step(self, images: Tensor) -> Tensor:
        # The head is linear, so the mean can be tracked in logit space: W(φ − μ) + b = logits − Wμ.
        logits = self.model.logits(images)
        mean = logits.mean(0)
        if self.model.head.bias is not None:
            mean = mean - self.model.select_class_logits(self.model.head.bias[None])[0]
        self.logit_mean_ema.lerp_(mean, 1 - self.settings.decay)
        return logits - self.logit_mean_ema
