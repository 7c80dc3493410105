"""RoTTA: robust test-time adaptation with a class-balanced memory bank."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.console import logger
from tta_methods.errors import InputError
from tta_methods.models.batch_norm import RobustBatchNorm, convert_batch_norms, update_running_statistics
from tta_methods.ops.augment import cotta_augment
from tta_methods.ops.losses import cross_entropy
from tta_methods.registry import register
from tta_methods.settings import Count, Fraction, NonNegative, OptimizerName, OptimSettings, setting

EMPTY_SLOT = -1


@dataclass(frozen=True, kw_only=True)
class RoTTASettings(OptimSettings):
    """Settings of `RoTTA`."""

    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative = setting(1e-3, "Learning rate.")
    memory_size: Count = setting(64, "Capacity of the memory bank, in images.")
    update_every: Count = setting(64, "Images between updates.")
    age_weight: NonNegative = setting(1.0, "Weight of an image's age in its eviction score.")
    entropy_weight: NonNegative = setting(1.0, "Weight of an image's entropy in its eviction score.")
    ema: Fraction = setting(0.999, "EMA decay of the teacher.")
    share: Fraction = setting(0.05, "Momentum of the robust batch norm statistics.")


@register("rotta")
class RoTTA(TTAMethod):
    """A mean teacher that trains on a class-balanced memory bank of recent, confident images."""

    citation = Citation("Yuan et al.", "Robust Test-Time Adaptation in Dynamic Scenarios", "CVPR", "2023")
    settings_class = RoTTASettings
    cost = "3 F + 1 B"
    writes_only_through_ops = True
    needs_head = True
    branches_on_host = True
    takes_single_images = True
    predicts_with = "teacher"
    growing_buffers = ("memory_images",)
    settings: RoTTASettings
    memory_images: Tensor
    memory_metadata: Tensor  # shape (3, memory_size): pseudo-label, entropy and arrival time
    image_count: Tensor

    def setup(self) -> None:
        self.teacher = self.model.frozen_copy()
        parameters = self.model.norm_parameters()
        self.optimize(parameters)
        self.ema = self.moving_average(self.teacher.norm_parameters(), parameters, self.settings.ema)
        self.with_buffers = [*self.model.get_batch_norms(), *self.teacher.get_batch_norms()]
        convert_batch_norms(self.with_buffers, RobustBatchNorm, momentum=self.settings.share)
        self.register_buffer("memory_images", torch.zeros(0))
        self.register_buffer(
            "memory_metadata", torch.full((3, self.settings.memory_size), EMPTY_SLOT, dtype=torch.float64)
        )
        self.register_buffer("image_count", torch.tensor(0))
        logger.info(
            f"rotta's memory bank holds up to {self.settings.memory_size} input images, and so does every "
            "saved state: an unfinished run's state.safetensors, and the state of `adapt` or a Predictor."
        )

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits = self.teacher.logits(images)
        if not len(self.memory_images):
            self.memory_images = images.new_zeros(settings.memory_size, *images.shape[1:])
        if self.memory_images.shape[1:] != images.shape[1:]:
            raise InputError(
                "rotta's memory bank requires a fixed image size: "
                f"expected {tuple(self.memory_images.shape[1:])}, got {tuple(images.shape[1:])}."
            )
        self.finite.require(logits.isfinite())
        probabilities = logits.nan_to_num().softmax(1)
        entropies = -(probabilities * (probabilities + 1e-6).log()).sum(1)
        metadata = self.memory_metadata.cpu().numpy().copy()
        predictions = zip(logits.argmax(1).tolist(), entropies.tolist(), strict=True)
        for time, (image, (label, entropy)) in enumerate(
            zip(images, predictions, strict=True), int(self.image_count)
        ):
            if (slot := self.select_memory_slot(label, entropy, metadata, time)) is not None:
                self.memory_images[slot] = image
                metadata[:, slot] = (label, entropy, time)
            if (time + 1) % settings.update_every == 0:
                self.train_on_memory(time + 1 - metadata[2, metadata[0] != EMPTY_SLOT])
        self.memory_metadata.copy_(torch.from_numpy(metadata))
        self.image_count += len(images)
        return logits

    def select_memory_slot(self, label: int, entropy: float, metadata: np.ndarray, time: int) -> int | None:
        """Return the slot for a new image, or None to discard the image.

        That is a free slot, or else the slot with the highest eviction score in an over-represented class, if
        the new image scores lower.

        Args:
            label: The image's pseudo-label.
            entropy: The entropy of its prediction.
            metadata: The current `memory_metadata`.
            time: Its index in the stream.
        """
        settings = self.settings
        num_classes = self.model.num_classes
        (labels, entropies, arrival_times) = metadata
        is_candidate = labels == label
        if is_candidate.sum() < settings.memory_size / num_classes:
            if EMPTY_SLOT in labels:
                return int(np.argmax(labels == EMPTY_SLOT))
            class_sizes = (labels[:, None] == labels).sum(1)
            is_candidate = class_sizes == class_sizes.max()
        ages = np.append(time - arrival_times, 0) / settings.memory_size
        entropies = np.append(entropies, entropy)
        scores = settings.age_weight / (1 + np.exp(-ages)) + settings.entropy_weight * entropies / math.log(
            num_classes
        )
        evicted = int(np.where(is_candidate, scores[:-1], -np.inf).argmax())
        return evicted if scores[evicted] > scores[-1] else None

    def train_on_memory(self, ages: np.ndarray) -> None:
        """Take one step on the memory bank, weighting each image by its entry in `ages`."""
        images = self.memory_images[: len(ages)]
        with update_running_statistics(self.with_buffers):
            target = self.teacher.logits(images)
            logits = self.model.logits(cotta_augment(images, self.generator))
        weights = torch.from_numpy(-ages / self.settings.memory_size).to(logits).sigmoid()
        self.update((weights * cross_entropy(target, logits)).mean(), then=self.ema)
