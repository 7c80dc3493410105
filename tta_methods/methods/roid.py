"""ROID: weight ensembling, diversity weighting and prior correction."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.methods.tent import NormTuningSettings
from tta_methods.ops.augment import roid_augment
from tta_methods.ops.ema import clone_frozen_parameters
from tta_methods.ops.losses import entropy, symmetric_cross_entropy
from tta_methods.registry import register
from tta_methods.settings import Fraction, Positive, setting

MAX_PROBABILITY = 0.99  # keeps the likelihood ratio finite


@dataclass(frozen=True, kw_only=True)
class ROIDSettings(NormTuningSettings):
    """Settings of `ROID`."""

    weighting: bool = setting(True, "Weight the samples by certainty and diversity.")
    consistency: bool = setting(True, "Add the consistency loss on an augmented view.")
    prior_correction: bool = setting(True, "Rescale the logits by the batch's smoothed class prior.")
    temperature: Positive = setting(1 / 3, "Temperature of the sample weights.")
    average_decay: Fraction = setting(0.9, "EMA decay of the mean prediction.")
    source_decay: Fraction = setting(0.99, "Decay of the weights toward the source's, per step.")


@register("roid")
class ROID(TTAMethod):
    """Self-training weighted by certainty and diversity, averaged with the source, with prior correction."""

    citation = Citation(
        "Marsden et al.",
        "Universal Test-time Adaptation through Weight Ensembling, Diversity Weighting, and Prior Correction",
        "WACV",
        "2024",
    )
    settings_class = ROIDSettings
    cost = "1.5 F + 1.5 B"
    writes_only_through_ops = True
    needs_head = True
    version = 2
    settings: ROIDSettings
    prediction_marginal_ema: Tensor

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.trained_parameters = self.model.norm_parameters()
        num_classes = self.model.num_classes
        self.optimize(self.trained_parameters)
        self.source_weights = clone_frozen_parameters(self.trained_parameters)
        self.predicts_with = None if self.settings.prior_correction else "model"
        self.register_buffer("prediction_marginal_ema", torch.full((num_classes,), 1 / num_classes))

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits = self.model.logits(images)
        probabilities = logits.detach().softmax(1)
        weights = torch.ones_like(probabilities[:, 0])
        if settings.weighting:
            diversity = _normalize_min_max(
                1 - F.cosine_similarity(probabilities, self.prediction_marginal_ema[None])
            )
            certainty = _normalize_min_max(-entropy(logits.detach()))
            weights = (
                (diversity * certainty / settings.temperature)
                .exp()
                .masked_fill(diversity < diversity.mean(), 0)
            )
            self.prediction_marginal_ema.lerp_(probabilities.mean(0), 1 - settings.average_decay)

        clipped = logits.softmax(1).clamp(max=MAX_PROBABILITY)
        loss = -(
            weights * (clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)
        ).sum()  # the soft likelihood ratio
        if settings.consistency:
            with self.model.select_forward_subset(weights > 0) as rows:  # about half of them
                augmented = self.model.logits(roid_augment(images[rows], self.generator))
            loss = loss + (weights[rows] * symmetric_cross_entropy(logits[rows], augmented)).sum()
        self.update(loss / len(images))
        self.ensemble_weights()
        return self.apply_prior_correction(logits.detach())

    def ensemble_weights(self) -> None:
        """Move the trained weights toward the source's."""
        self.moving_average(self.trained_parameters, self.source_weights, self.settings.source_decay).update()

    @torch.no_grad()
    def answer(self, images: Tensor) -> Tensor:
        return self.apply_prior_correction(self.model.logits(images))

    def apply_prior_correction(self, logits: Tensor) -> Tensor:
        """Return `logits`, shape `(B, C)`, scaled by the batch's smoothed mean prediction."""
        if not self.settings.prior_correction:
            return logits
        prior = logits.softmax(1).mean(0)
        smoothing = max(1 / len(logits), 1 / len(prior)) / prior.max()
        # The released code divides by a further C, which changes no argmax but flattens the softmax.
        return logits * (prior + smoothing) / (1 / len(prior) + smoothing)


def _normalize_min_max(values: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp(min=1e-12)  # a batch of one has no range
