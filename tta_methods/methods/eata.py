"""EATA: sample-efficient entropy minimization with a Fisher regularizer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.methods.tent import NormTuningSettings
from tta_methods.ops.class_count import interpolate_by_class_count
from tta_methods.ops.losses import entropy, masked_mean
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import Count, NonNegative, SourceUse, setting

MARGINAL_MOMENTUM = 0.1
PUBLISHED_FISHER_WEIGHT = 2000.0
PUBLISHED_MARGINS = {10: 0.4, 100: 0.1, 1000: 0.05}  # ε, by the number of classes


@dataclass(frozen=True, kw_only=True)
class EATASettings(NormTuningSettings):
    """The defaults are those published for ImageNet-C."""

    entropy_margin: NonNegative = setting(
        0.4, "Entropy threshold E₀ for reliable samples, as a fraction of ln C."
    )
    diversity_margin: NonNegative | None = setting(
        None, "Cosine similarity threshold ε; None selects it by the number of classes."
    )
    fisher_weight: NonNegative | None = setting(
        None, "Weight β of the Fisher penalty; 0 gives ETA, as does None without source data."
    )
    fisher_images: Count = setting(2_000, "Number of source images for the Fisher information.")

    def source_use(self) -> SourceUse:
        if self.fisher_weight is None:
            return "optional"
        return "required" if self.fisher_weight else "none"


@register("eata")
class EATA(TTAMethod):
    """Tent on reliable and non-redundant samples, with a Fisher penalty if given source data."""

    citation = Citation(
        "Niu et al.", "Efficient Test-Time Model Adaptation without Forgetting", "ICML", "2022"
    )
    settings_class = EATASettings
    cost = "1 F + 1 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_with = "model"
    settings: EATASettings
    prediction_marginal_ema: Tensor  # m; zero until a sample is selected
    fisher: Tensor
    source_weights: Tensor

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.trained_parameters = self.model.norm_parameters()
        self.optimize(self.trained_parameters)
        margin = self.settings.diversity_margin
        self.diversity_margin = (
            interpolate_by_class_count(PUBLISHED_MARGINS, self.model.num_classes)
            if margin is None
            else margin
        )
        self.register_buffer("prediction_marginal_ema", torch.zeros(self.model.num_classes))
        self.register_buffer("source_weights", _flatten_tensors(self.trained_parameters).detach())
        self.register_buffer("fisher", torch.zeros_like(self.source_weights))

    def learn_from_source(self, source: SourceData) -> None:
        square_sum = torch.zeros_like(self.fisher)
        batch_count = 0
        for images, _ in source.batches(self.settings.fisher_images):
            logits = self.model.logits(images)
            loss = F.cross_entropy(logits, logits.argmax(1))
            square_sum += _flatten_tensors(
                torch.autograd.grad(loss, self.trained_parameters, materialize_grads=True)
            ).square()
            batch_count += 1
        self.fisher.copy_(square_sum / batch_count)

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits = self.model.logits(images)
        entropies = entropy(logits)
        probabilities = logits.detach().softmax(1)
        margin = settings.entropy_margin * math.log(logits.shape[1])
        is_first_batch = ~self.prediction_marginal_ema.any()
        is_diverse = (
            F.cosine_similarity(probabilities, self.prediction_marginal_ema[None]).abs()
            < self.diversity_margin
        )
        is_selected = (entropies < margin) & (is_diverse | is_first_batch)

        fisher_weight = PUBLISHED_FISHER_WEIGHT if settings.fisher_weight is None else settings.fisher_weight
        penalty = (
            self.fisher * (_flatten_tensors(self.trained_parameters) - self.source_weights).square()
        ).sum()
        weighted_entropies = (margin - entropies.detach()).exp() * entropies
        self.update(
            masked_mean(weighted_entropies, is_selected) + fisher_weight * penalty, only_if=is_selected.any()
        )

        self.log("kept", is_selected)
        mean = is_selected.float() @ probabilities / is_selected.sum().clamp(min=1)
        self.prediction_marginal_ema.lerp_(
            mean, is_selected.any() * torch.where(is_first_batch, 1.0, MARGINAL_MOMENTUM)
        )
        return logits


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
