"""Calls a method with the configured steps, resets and budget, and keeps its counters."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from tta_methods.base import Method
from tta_methods.config.schema import Config
from tta_methods.runtime.budget import Budget
from tta_methods.runtime.engine import use_engine
from tta_methods.runtime.flops import FlopCounter


@dataclass
class MethodRunner:
    """Runs a method on batches. Images have shape `(N, C, H, W)`, and logits `(N, K)` or `(N, K, h, w)`.

    Attributes:
        method: The method to run.
        steps: Updates per batch.
        episodic: Whether the method is reset before every batch.
        reset_after_updates: Reset period in updates; 0 disables it.
        compute_budget: Forward passes per image. The runner measures and charges the cost.
        time_budget: Seconds per image. The caller charges the cost, since it includes decoding.
        image_count: Images predicted by this runner.
        update_count: Updates attempted, including gated and skipped ones.
        counts: Event counters under their names in a result: `fallbacks`, `images_from_source`,
            `images_not_learnt` (predicted without an update to stay within a budget) and the method's.
        used_source_model: Whether the source model predicted the latest batch.
        logged_metrics: The scalars that the method logged at the latest batch.
    """

    method: Method
    steps: int = 1
    episodic: bool = False
    reset_after_updates: int = 0
    compute_budget: Budget | None = None
    time_budget: Budget | None = None
    image_count: int = 0
    update_count: int = 0
    counts: Counter[str] = field(default_factory=lambda: Counter(fallbacks=0, images_from_source=0))
    used_source_model: bool = False
    logged_metrics: dict[str, Tensor] = field(default_factory=dict)
    _skipped_batch_offset: int = 0  # skipped before the method was last reset or loaded
    _forward_flops_per_image: float = 0

    @classmethod
    def from_config(cls, method: Method, cfg: Config) -> Self:
        """Return a runner for `method` with the steps, resets and compute budget of `cfg`."""
        budget = Budget(cfg.test.budget) if cfg.test.budget else None
        return cls(method, cfg.steps, cfg.model.episodic, cfg.model.reset_after_num_updates, budget)

    @property
    def skipped_batches(self) -> int:
        """Number of updates skipped as non-finite, across resets."""
        return self._skipped_batch_offset + self.method.skipped_batches

    @property
    def is_over_budget(self) -> bool:
        """Whether the next batch must be predicted without an update."""
        return any(budget and not budget.allows_update for budget in (self.compute_budget, self.time_budget))

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, and adapt to them unless a budget is exhausted."""
        if self.compute_budget is None:
            return self._process_batch(images)
        if not self._forward_flops_per_image:
            with FlopCounter() as counter, torch.no_grad(), use_engine("plain"):
                self.method.get_inference_model().logits(images)
            self._forward_flops_per_image = counter.total / len(images)
        self.counts.setdefault("images_not_learnt", 0)  # a budgeted result reports it even if it stays 0
        with FlopCounter() as counter:
            logits = self._process_batch(images)
        self.compute_budget.spend(len(images), counter.total / self._forward_flops_per_image)
        return logits

    def predict(self, images: Tensor) -> Tensor:
        """Return the logits of `images` without adapting, and count them as predicted."""
        logits = self.method.predict(images)
        self.logged_metrics = {}
        self._count_predictions(len(images), self.method.answered_by_source)
        return logits

    def adapt(self, images: Tensor) -> tuple[Tensor, bool]:
        """Update `steps` times on `images`, without counting them as predicted.

        Returns:
            The last step's logits, and whether they came from the source model.
        """
        if self.episodic:
            self.reset()
        for _ in range(self.steps):
            logits = self.method(images)
            used_source_model = self.method.answered_by_source
            self.counts.update(self.method.counts)
            self.logged_metrics = self.method.logged
            self.update_count += 1
            if self.reset_after_updates and self.update_count % self.reset_after_updates == 0:
                self.reset()
        return logits, used_source_model

    def reset(self) -> None:
        """Restore the method's state before adaptation. The counters continue."""
        self._skipped_batch_offset = self.skipped_batches
        self.method.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return the counters as JSON values. The method's state comes from `method.copy_state()`."""
        return {
            "skipped_batches": self.skipped_batches,
            "updates": self.update_count,
            "counts": dict(self.counts),
            "credit": self.compute_budget.credit if self.compute_budget else None,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the counters from `state_dict`, after the method's state was loaded."""
        self._skipped_batch_offset = state_dict["skipped_batches"]
        self.update_count = state_dict["updates"]
        self.counts = Counter({**self.counts, **state_dict["counts"]})
        if self.compute_budget:
            self.compute_budget.credit = state_dict["credit"]

    def _process_batch(self, images: Tensor) -> Tensor:
        if self.is_over_budget:
            self.counts["images_not_learnt"] += len(images)
            return self.predict(images)
        logits, used_source_model = self.adapt(images)
        self._count_predictions(len(images), used_source_model)
        return logits

    def _count_predictions(self, image_count: int, used_source_model: bool) -> None:
        self.image_count += image_count
        self.used_source_model = used_source_model
        if used_source_model:
            self.counts["images_from_source"] += image_count
