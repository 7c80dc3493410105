"""DeYO: entropy minimization on samples with a high pseudo-label probability difference (PLPD)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.methods.tent import NormTuningSettings
from tta_methods.ops.augment import shuffle_patches
from tta_methods.ops.losses import entropy, masked_mean
from tta_methods.registry import register
from tta_methods.settings import AtLeastTwo, Fraction, NonNegative, setting


@dataclass(frozen=True, kw_only=True)
class DeYOSettings(NormTuningSettings):
    """Settings of `DeYO`."""

    entropy_margin: NonNegative = setting(
        0.5, "Entropy threshold E₀ for reliable samples, as a fraction of ln C."
    )
    weight_margin: NonNegative = setting(0.4, "Entropy offset in the sample weights, as a fraction of ln C.")
    drop_margin: Fraction = setting(
        0.2, "PLPD threshold: the minimum drop of the top probability under patch shuffling."
    )
    tiles: AtLeastTwo = setting(4, "Patches per side of the shuffled grid.")


@register("deyo")
class DeYO(TTAMethod):
    """Tent on the confident images whose prediction changes when their patches are shuffled."""

    citation = Citation("Lee et al.", "Entropy is not Enough for Test-Time Adaptation", "ICLR", "2024")
    settings_class = DeYOSettings
    cost = "1 F + 1 B, and 1 F more on the confident images"
    writes_only_through_ops = True
    predicts_with = "model"
    settings: DeYOSettings

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.optimize(self.model.get_lower_norm_parameters())

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits = self.model.logits(images)
        entropies = entropy(logits)
        max_entropy = math.log(logits.shape[1])
        is_confident = entropies < settings.entropy_margin * max_entropy
        plpd = self.compute_plpd(images, logits.detach().softmax(1), is_confident)
        is_selected = is_confident & (plpd > settings.drop_margin)
        weights = (settings.weight_margin * max_entropy - entropies.detach()).exp() + plpd.exp()
        self.update(masked_mean(weights * entropies, is_selected), only_if=is_selected.any())
        self.log("kept", is_selected)
        return logits

    @torch.no_grad()
    def compute_plpd(self, images: Tensor, probabilities: Tensor, sample_mask: Tensor) -> Tensor:
        """Return the drop of each image's top probability when its patches are shuffled, shape `(B,)`.

        Args:
            images: Shape `(B, C, H, W)`.
            probabilities: The predictions for `images`, shape `(B, num_classes)`.
            sample_mask: Shape `(B,)`. The result is meaningful only where it is true.
        """
        order = self.generator.uniform(len(images), self.settings.tiles**2).argsort(1)
        shuffled = torch.zeros_like(probabilities)
        with self.model.select_forward_subset(sample_mask) as rows:
            if len(order[rows]):
                shuffled[rows] = self.model.logits(shuffle_patches(images[rows], order[rows])).softmax(1)
        return (probabilities - shuffled).gather(1, probabilities.argmax(1, keepdim=True))[:, 0]
