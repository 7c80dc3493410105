"""MEMO: marginal entropy minimization on a single image."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.methods.tent import NormTuningSettings
from tta_methods.models.batch_norm import AlphaBatchNorm, convert_batch_norms
from tta_methods.ops.augmix import augmix
from tta_methods.ops.ema import clone_frozen_parameters
from tta_methods.ops.losses import marginal_entropy
from tta_methods.registry import register
from tta_methods.settings import Count, Fraction, setting


@dataclass(frozen=True, kw_only=True)
class MEMOSettings(NormTuningSettings):
    """Settings of `MEMO`."""

    views: Count = setting(64, "Number of augmented views per image.")
    updates: Count = setting(1, "Gradient steps per image.")
    crop: Literal["resized", "shifted"] = setting("resized", "Random crop: resized, or shifted for CIFAR.")
    share: Fraction = setting(0.1, "Weight of the batch in the batch norm statistics.")


@register("memo")
class MEMO(TTAMethod):
    """Minimizes the entropy of each image's mean prediction over augmented views, then resets."""

    citation = Citation(
        "Zhang et al.", "MEMO: Test Time Robustness via Adaptation and Augmentation", "NeurIPS", "2022"
    )
    settings_class = MEMOSettings
    cost = "65 F + 64 B"
    writes_only_through_ops = True
    branches_on_host = True
    takes_single_images = True
    predicts_after_adapting = True
    settings: MEMOSettings

    def setup(self) -> None:
        convert_batch_norms(self.model.get_batch_norms(), AlphaBatchNorm, alpha=self.settings.share)
        self.trained_parameters = self.model.weights_and_biases()
        self.optimize(self.trained_parameters)
        self.source_weights = clone_frozen_parameters(self.trained_parameters)

    def step(self, images: Tensor) -> Tensor:
        return torch.cat([self.run_episode(image) for image in images])

    def answer(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self.model.logits(image[None]) for image in images])

    def run_episode(self, image: Tensor) -> Tensor:
        """Adapt to `image`, shape `(C, H, W)`, return its logits, and reset the weights and optimizer."""
        settings = self.settings
        views = augmix(image, self.generator, settings.views, settings.crop)
        try:
            for _ in range(settings.updates):
                self.update(marginal_entropy(self.model.logits(views)))
            return self.answer(image[None])
        finally:
            with torch.no_grad():
                torch._foreach_copy_(list(self.trained_parameters), list(self.source_weights))
                torch._foreach_zero_(list(self.optimizers.buffers()))
