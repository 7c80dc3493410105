"""SCALAR: MiDEA's two views and dual-rate teacher, with class-balanced targets and no masked loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.methods.midea import DualRateSettings
from tta_methods.ops.augment import strong_augment
from tta_methods.ops.losses import cross_entropy, symmetric_cross_entropy
from tta_methods.registry import register
from tta_methods.runtime.cuda_graphs import run_on_parallel_streams
from tta_methods.settings import Count, Positive, setting


@dataclass(frozen=True, kw_only=True)
class SCALARSettings(DualRateSettings):
    """Settings of `SCALAR`."""

    queue_length: Count = setting(1024, "Number of recent teacher predictions to balance over.")
    temperature: Positive = setting(0.1, "Temperature of the Sinkhorn targets.")
    iterations: Count = setting(5, "Sinkhorn iterations.")


@register("scalar")
class SCALAR(TTAMethod):
    """Two-view consistency under a dual-rate teacher, with targets balanced over recent predictions."""

    settings_class = SCALARSettings
    cost = "2 F + 1 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_with = "teacher"
    settings: SCALARSettings
    queue: Tensor
    image_count: Tensor

    def setup(self) -> None:
        settings = self.settings
        student = self.model
        student.use_batch_statistics()
        self.teacher = student.frozen_copy()
        self.optimize(student.parameters())
        self.ema = self.moving_average(
            self.teacher.parameters(), student.parameters(), settings.get_ema_decay_function(student)
        )
        self.register_buffer("queue", torch.zeros(settings.queue_length, student.num_classes))
        self.register_buffer("image_count", torch.zeros((), dtype=torch.long))

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        target, logits = run_on_parallel_streams(
            lambda: self.teacher.logits(images),
            lambda: self.model.logits(
                strong_augment(images, self.generator, settings.shift, settings.grey_probability)
            ),
        )

        recent = torch.cat([self.queue, target])
        balanced = (recent / settings.temperature).log_softmax(1)
        # Sinkhorn, in log space because whole columns underflow. Their common factor cancels in the rows.
        for _ in range(settings.iterations):
            balanced = balanced.log_softmax(0).log_softmax(1)
        balance_loss = (self.image_count >= settings.queue_length) * cross_entropy(
            balanced[-len(images) :], logits
        )

        self.update((symmetric_cross_entropy(target, logits) + balance_loss).mean() / 2, then=self.ema)
        self.queue.copy_(recent[-settings.queue_length :])
        self.image_count += len(images)
        return target
