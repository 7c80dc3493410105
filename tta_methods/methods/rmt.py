"""RMT: robust mean teacher."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.augment import cotta_augment
from tta_methods.ops.losses import symmetric_cross_entropy
from tta_methods.ops.prototypes import (
    build_projector,
    compute_class_means,
    contrastive_loss,
    find_nearest_prototypes,
)
from tta_methods.ops.source_replay import SourceReplayBuffer
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    OptimSettings,
    Positive,
    SourceUse,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class RMTSettings(OptimSettings):
    """Settings of `RMT`."""

    lr: NonNegative = setting(1e-4, "Learning rate. The published 1e-2 is for CNNs, and diverges on a ViT.")
    self_training_weight: NonNegative = setting(1.0, "Weight of the self-training loss.")
    contrastive_weight: NonNegative = setting(1.0, "Weight of the contrastive loss.")
    replay_weight: NonNegative = setting(
        1.0, "Weight of the source replay loss; 0 is the source-free variant, with prototypes."
    )
    temperature: Positive = setting(0.1, "Temperature of the contrastive loss.")
    projection_width: Count = setting(128, "Width of the contrastive projection head.")
    ema: Fraction = setting(0.999, "EMA decay of the teacher.")
    prototype_images: Count = setting(100_000, "Maximum number of source images for the class prototypes.")
    warm_up_images: Natural = setting(50_000, "Source images for the warm-up, at most one epoch.")
    replay_images: Count = setting(
        2_000, "Source images in the replay buffer, stored on the device as uint8."
    )

    def source_use(self) -> SourceUse:
        return "required"


@register("rmt")
class RMT(TTAMethod):
    """A symmetric mean teacher, with a contrastive loss on source prototypes and source replay."""

    citation = Citation(
        "Döbler et al.", "Robust Mean Teacher for Continual and Gradual Test-Time Adaptation", "CVPR", "2023"
    )
    settings_class = RMTSettings
    cost = "4 F + 3 B"
    writes_only_through_ops = True
    needs_head = True
    settings: RMTSettings
    prototypes: Tensor

    def setup(self) -> None:
        settings = self.settings
        feature_width = self.model.head.in_features
        self.model.use_batch_statistics()
        self.teacher = self.model.frozen_copy()
        self.projector = build_projector(feature_width, settings.projection_width)
        weights = self.model.weights_and_biases()
        self.optimize([*weights, *self.projector.parameters()])
        self.ema = self.moving_average(self.teacher.weights_and_biases(), weights, settings.ema)
        self.register_buffer("prototypes", torch.zeros(self.model.num_classes, feature_width))

    def learn_from_source(self, source: SourceData) -> None:
        settings = self.settings
        self.prototypes.copy_(compute_class_means(self.teacher, source.batches(settings.prototype_images)))

        if settings.replay_weight:
            self.replay_buffer = SourceReplayBuffer(source, settings.replay_images)

        step_count = min(settings.warm_up_images, len(source)) // source.batch_size
        for step, (images, _) in enumerate(source.batches(step_count * source.batch_size), 1):
            loss = symmetric_cross_entropy(self.teacher.logits(images), self.model.logits(images))
            self.update(loss.mean(), lr_scale=step / step_count, then=self.ema)

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        clean = self.model(images, tokens=False)
        augmented = self.model(cotta_augment(images, self.generator), tokens=False)
        target = self.teacher.logits(images)
        self_training = symmetric_cross_entropy(target, clean.logits) + symmetric_cross_entropy(
            target, augmented.logits
        )

        nearest = find_nearest_prototypes(self.prototypes, clean.feature)
        contrastive = contrastive_loss(
            self.projector, settings.temperature, nearest, clean.feature, augmented.feature
        )

        loss = (
            settings.self_training_weight * self_training.mean() / 2
            + settings.contrastive_weight * contrastive
        )
        if settings.replay_weight:
            source_images, source_labels = self.replay_buffer.sample_batch(len(images), self.generator)
            loss = loss + settings.replay_weight * F.cross_entropy(
                self.model.logits(source_images), source_labels
            )
        self.update(loss, then=self.ema)
        return clean.logits + target
