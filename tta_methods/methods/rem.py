"""REM: ranked entropy minimization."""

import math
from dataclasses import dataclass
from itertools import combinations

from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.models.backbones.vit import ViT
from tta_methods.ops.losses import cross_entropy, entropy
from tta_methods.ops.masking import compute_fraction_count
from tta_methods.registry import register
from tta_methods.settings import BelowOne, NonNegative, OptimizerName, OptimSettings, setting


@dataclass(frozen=True, kw_only=True)
class REMSettings(OptimSettings):
    """Settings of `REM`."""

    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative = setting(1e-3, "Learning rate.")
    mask_ratios: tuple[BelowOne, ...] = setting((0.1, 0.2), "Fraction of the patches that each view drops.")
    ranking_weight: NonNegative = setting(1.0, "Weight λ of the entropy ranking loss.")
    margin: NonNegative = setting(0.0, "Margin of the ranking loss, as a fraction of ln C.")


@register("rem")
class REM(TTAMethod):
    """Drops increasing fractions of the most attended patches, and ranks the predictions' entropies."""

    citation = Citation(
        "Han et al.", "Ranked Entropy Minimization for Continual Test-Time Adaptation", "ICML", "2025"
    )
    settings_class = REMSettings
    cost = "3 F + 3 B, on fewer tokens"
    writes_only_through_ops = True
    predicts_with = "model"
    needs_patches = True
    needs_class_token = True
    settings: REMSettings
    model: ViT

    def setup(self) -> None:
        self.optimize(self.model.get_lower_norm_parameters())

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        unmasked, attention = self.model.forward_with_class_attention(images)
        least_attended = attention.argsort(1)
        view_logits = [unmasked.logits]
        for ratio in sorted(settings.mask_ratios):
            keep = least_attended[:, : compute_fraction_count(attention.shape[1], 1 - ratio)]
            view_logits.append(self.model(images, keep=keep, tokens=False).logits)

        loss = images.new_zeros(())
        margin = settings.margin * math.log(unmasked.logits.shape[1])
        for less_masked, more_masked in combinations(view_logits, 2):
            ranking = (entropy(less_masked) - entropy(more_masked).detach() + margin).relu()
            loss = (
                loss
                + (
                    cross_entropy(less_masked.detach(), more_masked) + settings.ranking_weight * ranking
                ).mean()
            )
        self.update(loss)
        return unmasked.logits
