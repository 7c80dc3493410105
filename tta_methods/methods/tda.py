"""TDA: a positive and a negative cache of features, without training."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.losses import entropy
from tta_methods.registry import register
from tta_methods.settings import Count, NonNegative, Settings, setting

NEGATIVE_ENTROPY_RANGE = (0.2, 0.5)  # of the entropy in nats over log2(num_classes), as in the authors' code
MIN_NEGATIVE_PROBABILITY = 0.03
EMPTY_SLOT_ENTROPY = 1e9


@dataclass(frozen=True, kw_only=True)
class TDASettings(Settings):
    """Settings of `TDA`, as published for ImageNet."""

    positive_weight: NonNegative = setting(2.0, "Weight α of the positive cache.")
    positive_sharpness: NonNegative = setting(5.0, "Sharpness β of the positive cache's affinity.")
    positive_capacity: Count = setting(3, "Features per class in the positive cache.")
    negative_weight: NonNegative = setting(0.117, "Weight α of the negative cache.")
    negative_sharpness: NonNegative = setting(1.0, "Sharpness β of the negative cache's affinity.")
    negative_capacity: Count = setting(2, "Features per class in the negative cache.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {
            "positive_weight": self.positive_weight * factor,
            "negative_weight": self.negative_weight * factor,
        }


class FeatureCache(nn.Module):
    """Keeps the `capacity` entries of lowest entropy for each of `num_classes`. Keys have `width` values."""

    entropies: Tensor
    keys: Tensor
    values: Tensor

    def __init__(self, num_classes: int, capacity: int, width: int) -> None:
        super().__init__()
        self.register_buffer("entropies", torch.full((num_classes, capacity), EMPTY_SLOT_ENTROPY))
        self.register_buffer("keys", torch.zeros(num_classes, capacity, width))
        self.register_buffer("values", torch.zeros(num_classes, capacity, num_classes))

    def insert_entry(self, label: Tensor, key: Tensor, value: Tensor, score: Tensor) -> None:
        """Store `key` and `value` in class `label`, if the entropy `score` is below its worst entry's."""
        worst_entropy, slot = self.entropies[label].max(1)
        for buffer, entry in ((self.entropies, score), (self.keys, key), (self.values, value)):
            buffer[label, slot] = torch.where(score < worst_entropy, entry, buffer[label, slot])

    def compute_logits(self, feature: Tensor, sharpness: float) -> Tensor:
        """Return Σ exp(−`sharpness` · (1 − `feature` · key)) · value, shape `(num_classes,)`."""
        return (sharpness * (self.keys @ feature - 1)).exp().flatten() @ self.values.flatten(0, 1)


@register("tda")
class TDA(TTAMethod):
    """Adds the votes of similar confident images to the logits, and subtracts those of uncertain ones."""

    citation = Citation(
        "Karmanov et al.", "Efficient Test-Time Adaptation of Vision-Language Models", "CVPR", "2024"
    )
    settings_class = TDASettings
    cost = "1 F"
    writes_only_through_ops = True
    needs_head = True
    takes_single_images = True
    settings: TDASettings

    def setup(self) -> None:
        num_classes, width = self.model.num_classes, self.model.head.weight.shape[1]
        self.positive = FeatureCache(num_classes, self.settings.positive_capacity, width)
        self.negative = FeatureCache(num_classes, self.settings.negative_capacity, width)
        self.with_buffers = [self.positive, self.negative]

    def step(self, images: Tensor) -> Tensor:
        output = self.model(images, tokens=False)
        return torch.stack(list(map(self.insert_and_predict, F.normalize(output.feature), output.logits)))

    def insert_and_predict(self, feature: Tensor, logits: Tensor) -> Tensor:
        """Offer one image's unit `feature` to both caches, then return its corrected `logits`."""
        settings, num_classes = self.settings, len(logits)
        label, score, probabilities = logits.argmax(0, keepdim=True), entropy(logits[None]), logits.softmax(0)
        self.positive.insert_entry(label, feature, torch.zeros_like(logits).scatter(0, label, 1), score)
        low, high = (bound * math.log2(num_classes) for bound in NEGATIVE_ENTROPY_RANGE)
        negative_score = score.where((low < score) & (score < high), EMPTY_SLOT_ENTROPY)
        self.negative.insert_entry(
            label, feature, (probabilities > MIN_NEGATIVE_PROBABILITY).float(), negative_score
        )
        return (
            logits
            + settings.positive_weight * self.positive.compute_logits(feature, settings.positive_sharpness)
            - settings.negative_weight * self.negative.compute_logits(feature, settings.negative_sharpness)
        )
