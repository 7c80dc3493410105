"""M2A: consistency under random spatial masking."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.augment import mask_random_square
from tta_methods.ops.losses import cross_entropy, entropy
from tta_methods.registry import register
from tta_methods.settings import BelowOne, NonNegative, OptimizerName, OptimSettings, setting


@dataclass(frozen=True, kw_only=True)
class M2ASettings(OptimSettings):
    """Settings of `M2A`."""

    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative = setting(1e-3, "Learning rate.")
    mask_ratios: tuple[BelowOne, ...] = setting((0.1, 0.2), "Fraction of the image that each view masks.")
    entropy_weight: NonNegative = setting(1.0, "Weight of the entropy loss.")


@register("m2a")
class M2A(TTAMethod):
    """Masks squares of increasing size, and trains for consistent, low-entropy predictions."""

    version = 2  # version 1 kept the source statistics in batch norms
    citation = Citation("Doloriel", "Mask to Adapt", "arXiv 2512.08048", "2025")
    settings_class = M2ASettings
    cost = "3 F + 3 B"
    writes_only_through_ops = True
    predicts_with = "model"
    settings: M2ASettings

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.optimize(self.model.get_lower_norm_parameters())

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        masked = [mask_random_square(images, ratio, self.generator) for ratio in sorted(settings.mask_ratios)]
        views = [images, *masked]
        # Each view has its own batch-norm statistics. Without batch norms, one pass gives the same logits.
        batches = views if self.model.has_batch_dependence else [torch.cat(views)]
        logits = torch.cat([self.model.logits(batch) for batch in batches])
        loss = settings.entropy_weight * entropy(logits).mean()
        for less_masked, more_masked in combinations(logits.split(len(images)), 2):
            loss = loss + cross_entropy(less_masked.detach(), more_masked).mean()
        self.update(loss)
        return logits[: len(images)]
