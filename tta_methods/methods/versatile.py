"""A versatile framework for continual test-time adaptation, reconstructed from the paper."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.registry import register
from tta_methods.settings import Fraction, NonNegative, OptimSettings, Positive, setting


@dataclass(frozen=True, kw_only=True)
class VersatileSettings(OptimSettings):
    """Settings of `Versatile`."""

    lr: NonNegative = setting(1e-3, "Learning rate.")
    decay: Fraction = setting(0.9, "EMA decay of the three running means.")
    temperature: Positive = setting(0.1, "Temperature of the neighbor weights.")
    source_regularization_weight: Fraction = setting(
        0.01, "Step toward the source weights in the last layer; earlier layers move less."
    )


@register("versatile")
class Versatile(TTAMethod):
    """Pseudo-labels under adaptive thresholds, refined by source neighbors and weighted by diversity."""

    citation = Citation(
        "Yang et al.", "A Versatile Framework for Continual Test-Time Domain Adaptation", "CVPR", "2024"
    )
    settings_class = VersatileSettings
    cost = "2 F + 1 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_with = "model"
    reconstruction = True
    settings: VersatileSettings
    confidence: Tensor
    prediction_marginal_ema: Tensor
    target_marginal_ema: Tensor

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.anchor = self.model.frozen_copy()
        parameters = self.model.norm_parameters()
        source_parameters = self.anchor.norm_parameters()
        self.optimize(parameters)
        depth: dict[Tensor, float] = {
            parameter: index / len(source_parameters) for index, parameter in enumerate(source_parameters, 1)
        }
        self.source_regularizer = self.moving_average(
            parameters,
            source_parameters,
            lambda parameter: 1 - self.settings.source_regularization_weight * depth[parameter],
        )
        num_classes = self.model.num_classes
        self.register_buffer("confidence", torch.full((), 1 / num_classes))
        self.register_buffer("prediction_marginal_ema", torch.full((num_classes,), 1 / num_classes))
        self.register_buffer("target_marginal_ema", torch.full((num_classes,), 1 / num_classes))

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits = self.model.logits(images)
        probabilities = logits.detach().softmax(1)
        confidence, labels = probabilities.max(1)

        # A class that is seldom predicted gets a lower threshold.
        self.confidence.lerp_(confidence.mean(), 1 - settings.decay)
        self.prediction_marginal_ema.lerp_(probabilities.mean(0), 1 - settings.decay)
        is_reliable = (
            confidence
            >= self.confidence * self.prediction_marginal_ema[labels] / self.prediction_marginal_ema.max()
        )

        features = F.normalize(self.anchor(images, tokens=False).feature)
        refined = (features @ features.T / settings.temperature).softmax(1) @ probabilities
        one_hot = torch.zeros_like(probabilities).scatter(1, labels[:, None], 1)
        targets = torch.where(is_reliable[:, None], one_hot, refined)

        diversity = 1 - F.cosine_similarity(targets, self.target_marginal_ema[None])
        self.target_marginal_ema.lerp_(targets.mean(0), 1 - settings.decay)
        self.update((diversity * F.cross_entropy(logits, targets, reduction="none")).mean())
        self.source_regularizer.update()
        return logits
