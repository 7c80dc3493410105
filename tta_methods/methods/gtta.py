"""GTTA: gradual test-time adaptation, in its mixup variant."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.source_replay import SourceReplayBuffer
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import (
    Count,
    Fraction,
    NonNegative,
    OptimizerName,
    OptimSettings,
    SourceUse,
    setting,
)

INITIAL_CONFIDENCE = 0.9
CONFIDENCE_EMA_DECAY = 0.9


@dataclass(frozen=True, kw_only=True)
class GTTASettings(OptimSettings):
    """Settings of `GTTA`."""

    optimizer: OptimizerName = "Adam"
    lr: NonNegative = 1e-5
    mixup_weight: Fraction = setting(1 / 3, "Weight of the test image in each mixed source image.")
    replay_images: Count = setting(2_000, "Size of the source replay buffer, stored on the device as uint8.")

    def source_use(self) -> SourceUse:
        return "required"


@register("gtta")
class GTTA(TTAMethod):
    """Trains on source images mixed with similar test images, then on confident pseudo-labels."""

    citation = Citation(
        "Marsden et al.",
        "Introducing Intermediate Domains for Effective Self-Training during Test-Time",
        "IJCNN",
        "2024",
    )
    settings_class = GTTASettings
    cost = "4 F + 2 B"
    writes_only_through_ops = True
    predicts_with = "model"
    predicts_after_adapting = True
    settings: GTTASettings
    confidence_ema: Tensor

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.model.use_channels_last_weights()
        self.optimize(self.model.weights_and_biases())
        self.register_buffer("confidence_ema", torch.tensor(INITIAL_CONFIDENCE))

    def learn_from_source(self, source: SourceData) -> None:
        self.replay_buffer = SourceReplayBuffer(source, self.settings.replay_images)

    def step(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            probabilities = self.model.logits(images).softmax(1)
            confidences, pseudo_labels = probabilities.max(1)
            self.confidence_ema.lerp_(confidences.mean(), 1 - CONFIDENCE_EMA_DECAY)
            is_confident = confidences >= self.confidence_ema.sqrt()

            source_images, source_labels = self.replay_buffer.sample_batch(len(images), self.generator)
            if source_images.shape != images.shape:
                source_images = F.interpolate(source_images, images.shape[2:], mode="bilinear")
            similarities = self.model.logits(source_images).softmax(1) @ probabilities.T
            mixed_images = source_images.lerp(images[similarities.argmax(1)], self.settings.mixup_weight)
        self.update(F.cross_entropy(self.model.logits(mixed_images), source_labels))

        logits = self.model.logits(images)
        losses = F.cross_entropy(logits, pseudo_labels, reduction="none")
        # Without a confident sample the gradient is zero, and the optimizer still applies its momentum.
        self.update((losses * is_confident).sum() / is_confident.sum().clamp(min=1))
        return logits
