"""AdaContrast: contrastive test-time adaptation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.models.backbones.backbone import BackboneOutput
from tta_methods.models.batch_norm import TrainingBatchNorm, convert_batch_norms, update_running_statistics
from tta_methods.ops.augment import moco_augment, random_flip
from tta_methods.ops.ring_buffer import RingBuffer
from tta_methods.registry import register
from tta_methods.settings import Count, Fraction, NonNegative, OptimSettings, Positive, setting

BATCH_NORM_MOMENTUM = 0.1


@dataclass(frozen=True, kw_only=True)
class AdaContrastSettings(OptimSettings):
    """Settings of `AdaContrast`."""

    lr: NonNegative = setting(2e-4, "Learning rate.")
    weight_decay: NonNegative = setting(1e-4, "Weight decay of the optimizer.")
    self_training_weight: NonNegative = setting(1.0, "Weight of the self-training loss.")
    contrastive_weight: NonNegative = setting(1.0, "Weight of the contrastive loss.")
    diversity_weight: NonNegative = setting(1.0, "Weight of the diversity loss.")
    temperature: Positive = setting(0.07, "Temperature of the contrastive loss.")
    ema: Fraction = setting(0.999, "EMA decay of the teacher.")
    queue_length: Count = setting(16_384, "Length of the key queue and of the feature bank.")
    neighbours: Count = setting(10, "Number of nearest neighbors that vote on a pseudo-label.")
    warm_up_images: Count = setting(1_024, "Images to collect before the neighbors vote.")


@register("adacontrast")
class AdaContrast(TTAMethod):
    """Self-training on pseudo-labels refined by nearest-neighbor voting, with a contrastive loss."""

    citation = Citation("Chen et al.", "Contrastive Test-Time Adaptation", "CVPR", "2022")
    settings_class = AdaContrastSettings
    cost = "5 F + 1 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_after_adapting = True
    predicts_with = "model"
    settings: AdaContrastSettings

    def setup(self) -> None:
        settings = self.settings
        model = self.model
        self.teacher = model.frozen_copy()
        self.optimize(model.weights_and_biases())
        self.ema = self.moving_average(
            self.teacher.weights_and_biases(), model.weights_and_biases(), settings.ema
        )
        self.with_buffers = [*model.get_batch_norms(), *self.teacher.get_batch_norms()]
        convert_batch_norms(self.with_buffers, TrainingBatchNorm, momentum=BATCH_NORM_MOMENTUM)
        keys = F.normalize(torch.randn(settings.queue_length, model.head.in_features))
        self.queue = RingBuffer(
            features=keys, labels=torch.randint(model.num_classes, [settings.queue_length])
        )
        self.bank = RingBuffer(
            features=torch.zeros_like(keys), probabilities=torch.zeros(len(keys), model.num_classes)
        )

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        weak_view = random_flip(images, self.generator)
        query_view, key_view = (moco_augment(images, self.generator) for _ in range(2))
        with update_running_statistics(self.with_buffers):
            with torch.no_grad():
                labels = self.refine_pseudo_labels(self.model(weak_view, tokens=False))
            student = self.model(query_view, tokens=False)
            keys = F.normalize(self.teacher(key_view, tokens=False).feature)
            teacher_output = self.teacher(weak_view, tokens=False)

        queries = F.normalize(student.feature)
        negative_logits = (queries @ self.queue["features"].T).masked_fill(
            labels[:, None] == self.queue["labels"], -torch.inf
        )
        contrastive_logits = (
            torch.cat([(queries * keys).sum(1, keepdim=True), negative_logits], dim=1) / settings.temperature
        )
        marginal = student.logits.softmax(1).mean(0)
        self.update(
            settings.self_training_weight * F.cross_entropy(student.logits, labels)
            + settings.contrastive_weight * F.cross_entropy(contrastive_logits, torch.zeros_like(labels))
            + settings.diversity_weight * (marginal * (marginal + 1e-8).log()).sum(),
            then=self.ema,
        )
        self.queue.push(self.finite.tripped, features=keys, labels=labels)
        self.bank.push(
            self.finite.tripped,
            features=F.normalize(teacher_output.feature),
            probabilities=teacher_output.logits.softmax(1),
        )
        return self.answer(images)

    def refine_pseudo_labels(self, output: BackboneOutput) -> Tensor:
        """Return the classes that the nearest neighbors of `output.feature` vote for, shape `(B,)`."""
        settings = self.settings
        bank = self.bank
        similarities = (output.feature @ bank["features"].T).masked_fill(~bank.is_filled, -torch.inf)
        votes = bank["probabilities"][similarities.topk(min(settings.neighbours, bank.length)).indices].sum(1)
        return torch.where(bank.push_count >= settings.warm_up_images, votes, output.logits).argmax(1)
