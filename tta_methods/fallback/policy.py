"""The fallback's state machine: which images to audit, and when the source model predicts."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from tta_methods.fallback.collapse import (
    MIN_WINDOW_SIZE,
    PIXEL_GRID_SIZE,
    RECORD_WIDTH,
    SOURCE_CLASS,
    GuardSettings,
    detect_collapse,
)

AUDIT_BATCH_SIZE = 8  # images audited together, because a smaller forward pass is inefficient
SUSPECT_MAJORITY_FRACTION = 3 / 4  # of one audit batch; from this on, every image is audited
COOLDOWN_BACKOFF_FACTOR = 2
MAX_COOLDOWN_FACTOR = 16  # times `cooldown_images`
STATE_FIELDS = ("fallbacks", "images_seen", "cooldown_end_index", "cooldown_images", "pending_audit_count")


class FallbackState(Enum):
    """Which model predicts. The method adapts in both states."""

    MONITORING = auto()  # the method predicts, and a sample of the images is audited
    COOLDOWN = auto()  # the source predicts, and every image is audited


class FallbackPolicy:
    """Schedules audits, evaluates their records, and times the cooldown after an alarm.

    Args:
        settings: The audit rate, thresholds and cooldown.
        is_segmentation: Whether the model predicts a class per pixel.
    """

    def __init__(self, settings: GuardSettings, is_segmentation: bool) -> None:
        self.settings = settings
        self.is_segmentation = is_segmentation
        self.fallbacks = 0
        self.images_seen = 0
        self.cooldown_end_index = 0
        self.cooldown_images = settings.cooldown_images
        self.pending_audit_count = float(settings.window)
        self.records = torch.zeros(0, RECORD_WIDTH)
        self._records_per_image = PIXEL_GRID_SIZE**2 if is_segmentation else 1
        self._is_sampled_audit = False

    @property
    def state(self) -> FallbackState:
        """The state for the next batch."""
        is_cooling_down = self.images_seen < self.cooldown_end_index
        return FallbackState.COOLDOWN if is_cooling_down else FallbackState.MONITORING

    def schedule_audit(self, batch_size: int, audit_all: bool) -> int:
        """Return how many leading images of a batch of `batch_size` to audit; all of them if `audit_all`."""
        is_monitoring = self.state is FallbackState.MONITORING
        pending = self.pending_audit_count + self.settings.share * batch_size
        if audit_all or pending >= batch_size or not is_monitoring:
            count = batch_size
        else:
            count = AUDIT_BATCH_SIZE * int(pending / AUDIT_BATCH_SIZE)
        self._is_sampled_audit = is_monitoring and pending < count + AUDIT_BATCH_SIZE
        self.pending_audit_count = max(0.0, pending - count)
        return count

    def evaluate_audit(self, records: Tensor, class_prior: Tensor | None) -> str | None:
        """Add `records` to the window, and return the result of `detect_collapse` with `class_prior`.

        If only the latest records are anomalous, a full window of audits is scheduled instead.
        """
        capacity = max(self.settings.window * self._records_per_image, len(records))
        self.records = torch.cat([self.records, records])[-capacity:]
        if len(self.records) >= MIN_WINDOW_SIZE * self._records_per_image and (
            cause := detect_collapse(self.records, self.settings, class_prior, self.is_segmentation)
        ):
            return cause
        sample_size = AUDIT_BATCH_SIZE * self._records_per_image
        latest = self.records[-sample_size:]
        if len(latest) == sample_size and self._is_anomalous(latest, class_prior):
            self.pending_audit_count = float(self.settings.window)
            if self._is_sampled_audit and self.settings.share < 1:
                self.records = latest  # earlier samples predate the anomaly and would delay detection
        return None

    def start_cooldown(self, batch_size: int) -> None:
        """Handle an alarm in the current batch of `batch_size` images, with exponential backoff."""
        shortest = self.settings.cooldown_images
        if self.fallbacks and self.images_seen < self.cooldown_end_index + self.cooldown_images:
            longest = MAX_COOLDOWN_FACTOR * shortest
            self.cooldown_images = min(COOLDOWN_BACKOFF_FACTOR * self.cooldown_images, longest)
        else:
            self.cooldown_images = shortest
        if self.state is FallbackState.MONITORING:
            self.fallbacks += 1
        self.cooldown_end_index = self.images_seen + batch_size + self.cooldown_images
        self.records = self.records[:0]

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and the window as JSON-serializable values."""
        return {name: getattr(self, name) for name in STATE_FIELDS} | {"records": self.records.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, a result of `state_dict`."""
        self.records = torch.tensor(state["records"]).view(-1, RECORD_WIDTH)
        for name in STATE_FIELDS:
            setattr(self, name, state[name])

    def _is_anomalous(self, records: Tensor, class_prior: Tensor | None) -> bool:
        if detect_collapse(records, self.settings, class_prior, self.is_segmentation):
            return True
        if class_prior is not None or self.is_segmentation:
            return False
        # A majority class drop is brief, so a majority class alone justifies auditing every image.
        class_counts = records[:, SOURCE_CLASS].unique(return_counts=True)[1]
        return bool(class_counts.max() >= SUSPECT_MAJORITY_FRACTION * len(records))
