"""RPL: robust pseudo-labeling."""

from dataclasses import dataclass

from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.registry import register
from tta_methods.settings import NonNegative, OptimSettings, Positive, setting


@dataclass(frozen=True, kw_only=True)
class RPLSettings(OptimSettings):
    """Settings of `RPL`."""

    lr: NonNegative = setting(5e-4, "Learning rate.")
    q: Positive = setting(0.8, "Exponent of the loss: near 0 is cross-entropy, and 1 is the absolute error.")


@register("rpl")
class RPL(TTAMethod):
    """Generalized cross-entropy against the predicted class, on the normalization layers."""

    citation = Citation("Rusak et al.", "If your data distribution shifts, use self-learning", "TMLR", "2022")
    settings_class = RPLSettings
    cost = "1 F + 1 B"
    writes_only_through_ops = True
    predicts_with = "model"
    settings: RPLSettings

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.optimize(self.model.norm_parameters())

    def step(self, images: Tensor) -> Tensor:
        q = self.settings.q
        logits = self.model.logits(images)
        self.update(((1 - logits.softmax(1).max(1).values ** q) / q).mean())
        return logits
