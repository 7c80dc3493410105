"""SANTA: source anchoring and target alignment."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.augment import cotta_augment
from tta_methods.ops.losses import cross_entropy
from tta_methods.ops.prototypes import (
    build_projector,
    compute_class_means,
    contrastive_loss,
    find_nearest_prototypes,
)
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import Count, NonNegative, OptimSettings, Positive, SourceUse, setting


@dataclass(frozen=True, kw_only=True)
class SANTASettings(OptimSettings):
    """Settings of `SANTA`."""

    lr: NonNegative = setting(1e-2, "Learning rate.")
    anchoring_weight: NonNegative = setting(1.0, "Weight of the source anchoring loss.")
    contrastive_weight: NonNegative = setting(1.0, "Weight of the contrastive loss.")
    temperature: Positive = setting(0.1, "Temperature of the contrastive loss.")
    projection_width: Count = setting(128, "Width of the contrastive projection head.")
    prototype_images: Count = setting(100_000, "Maximum number of source images for the class prototypes.")

    def source_use(self) -> SourceUse:
        return "required"


@register("santa")
class SANTA(TTAMethod):
    """Anchors two views to the source model's predictions, and aligns features with source prototypes."""

    citation = Citation(
        "Chakrabarty et al.",
        "SANTA: Source Anchoring Network and Target Alignment for Continual Test Time Adaptation",
        "TMLR",
        "2023",
    )
    settings_class = SANTASettings
    cost = "3 F + 2 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_with = "model"
    settings: SANTASettings
    prototypes: Tensor

    def setup(self) -> None:
        feature_width = self.model.head.in_features
        self.model.use_batch_statistics()
        self.anchor = self.model.frozen_copy()
        self.projector = build_projector(feature_width, self.settings.projection_width)
        self.optimize([*self.model.norm_parameters(), *self.projector.parameters()])
        self.register_buffer("prototypes", torch.zeros(self.model.num_classes, feature_width))

    def learn_from_source(self, source: SourceData) -> None:
        self.prototypes.copy_(
            compute_class_means(self.anchor, source.batches(self.settings.prototype_images))
        )

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        anchor = self.anchor.logits(images)
        clean = self.model(images, tokens=False)
        augmented = self.model(cotta_augment(images, self.generator), tokens=False)
        # The anchor is inside the logarithm, which is the reverse of distillation.
        anchoring = (cross_entropy(clean.logits, anchor) + cross_entropy(augmented.logits, anchor)).mean() / 2
        nearest = find_nearest_prototypes(self.prototypes, clean.feature)
        contrastive = contrastive_loss(
            self.projector, settings.temperature, nearest, clean.feature, augmented.feature
        )
        self.update(settings.anchoring_weight * anchoring + settings.contrastive_weight * contrastive)
        return clean.logits
