"""The variant of ActMAD for ViTs, from SPA's code: FOA's discrepancy, minimized by gradient descent."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.methods.spa import SPA
from tta_methods.models.backbones.vit import ViT
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.ops.moments import compute_moments
from tta_methods.ops.statistics_collectors import CLASS_TOKEN_MOMENTS, ClassTokenCollector
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import AtLeastTwo, NonNegative, OptimSettings, SourceUse, setting

LOSS_WEIGHT = 30


@dataclass(frozen=True, kw_only=True)
class ActMADViTSettings(OptimSettings):
    """Settings of `ActMADViT`. The defaults are the published ones for ViT-B, at a batch of 64."""

    lr: NonNegative = setting(5e-3, "Learning rate.")
    nesterov: bool = setting(False, "Whether SGD uses Nesterov momentum.")
    source_images: AtLeastTwo = setting(768, "Maximum number of source images for the class token moments.")

    def source_use(self) -> SourceUse:
        return "required"


@register("actmad_vit")
class ActMADViT(TTAMethod):
    """Trains the norm layers to give each block's class token the source's mean and standard deviation."""

    citation = SPA.citation
    settings_class = ActMADViTSettings
    cost = "1 F + 1 B"
    writes_only_through_ops = True
    needs_patches = True
    needs_class_token = True
    accepts_source_statistics = True
    predicts_with = "model"
    settings: ActMADViTSettings
    model: ViT
    source_moments: Tensor  # means and standard deviations of all blocks' class tokens

    def setup(self) -> None:
        model = self.model
        self.register_buffer("source_moments", torch.zeros(2, len(model.encoder.blocks) * model.width))
        self.optimize(model.norm_parameters())

    def learn_from_source(self, source: SourceData) -> None:
        tensors = ClassTokenCollector(self.model).collect_from(
            self.model, source, self.settings.source_images
        )
        self.source_moments.copy_(tensors[CLASS_TOKEN_MOMENTS])

    def learn_from_statistics(self, statistics: SourceStatistics) -> bool:
        if CLASS_TOKEN_MOMENTS not in statistics.extras:
            return False
        self.source_moments.copy_(statistics.extras[CLASS_TOKEN_MOMENTS])
        return True

    def step(self, images: Tensor) -> Tensor:
        output, class_tokens = self.model.forward_with_prompts(images, images.new_zeros(0, self.model.width))
        errors = (compute_moments(torch.cat(class_tokens, 1)) - self.source_moments).square().mean(1)
        self.update(LOSS_WEIGHT * (errors.sum() if len(images) > 1 else errors[0]))
        return output.logits
