"""ZeroSiam: entropy minimization with an asymmetric predictor, which resists collapse."""

from dataclasses import dataclass

from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.feature_predictor import FeaturePredictor
from tta_methods.ops.losses import entropy, kl_divergence
from tta_methods.registry import register
from tta_methods.settings import NonNegative, OptimSettings, setting

REFERENCE_BATCH_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class ZeroSiamSettings(OptimSettings):
    """Settings of `ZeroSiam`. The defaults are the published ones for ViT-B."""

    lr: NonNegative = setting(5e-3, "Learning rate of the norm layers at a batch of 64; scaled by B/64.")
    nesterov: bool = setting(False, "Whether SGD uses Nesterov momentum.")
    predictor_lr: NonNegative = setting(
        5e-3, "Learning rate of the predictor at a batch of 64; scaled by B/64."
    )

    def get_learning_rate(self, batch_size: int) -> float:
        return self.lr * batch_size / REFERENCE_BATCH_SIZE


@register("zerosiam")
class ZeroSiam(TTAMethod):
    """Minimizes the entropy behind a linear predictor, and the divergence from the prediction without it."""

    citation = Citation(
        "Chen et al.",
        "ZeroSiam: An Efficient Asymmetry for Test-Time Entropy Optimization without Collapse",
        "ICLR",
        "2026",
    )
    settings_class = ZeroSiamSettings
    cost = "1 F + 1 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_with = "model"
    settings: ZeroSiamSettings

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.predictor = FeaturePredictor(self.model)
        self.optimize(self.model.norm_parameters(), self.settings.lr)
        self.optimize(self.predictor.parameters(), self.settings.predictor_lr)

    def step(self, images: Tensor) -> Tensor:
        output = self.model(images, tokens=False)
        target, online = output.logits.detach(), self.predictor(self.model, output.feature)
        loss = entropy(online) + kl_divergence(online, target) + kl_divergence(target, online)
        self.update(loss.mean(), lr_scale=len(images) / REFERENCE_BATCH_SIZE)
        return target
