"""The metrics of a `Predictor` over a window of recent images."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from tta_methods.base import Method, TTAMethod
from tta_methods.fallback.wrapper import get_active_method, unwrap_method
from tta_methods.inference.drift_alarm import DriftAlarm
from tta_methods.models.source_statistics import (
    STATISTICS_ATTRIBUTE,
    InputStatistics,
    SourceStatistics,
    StatisticsChoice,
    find_source_statistics,
    resolve_statistics_choice,
)

if TYPE_CHECKING:
    from tta_methods.inference.predictor import Prediction

WINDOW_SIZE = 512  # images, and calls for the latency
COMPARISON_STRIDE = 17  # a prime, so that the compared images cover every index of a batch


@dataclass(frozen=True)
class PredictorMetrics:
    """Metrics over the latest `WINDOW_SIZE` images. A value that cannot be computed is `None`.

    Attributes:
        window_image_count: The number of images in the window.
        drift_score: In [0, 1], over the latest 64 images. It requires source statistics.
        drift_alarm: Whether the images have shifted from the training images.
        mean_confidence: The mean confidence of the returned predictions.
        class_distribution: By label, the fraction of the returned predictions, in descending order.
        source_disagreement: The fraction of the compared images, or of their pixels, whose adapted and source
            classes differ. It requires the guard or shadow mode.
        active_corrections: The names of the corrections in effect.
        is_falling_back: Whether a fallback is active.
        latency_p50_seconds: The median duration of a call, including decoding and waiting for other threads.
        latency_p95_seconds: The 95th percentile of that duration.
        image_count: Images predicted since construction.
        drift_count: Shifts detected since construction.
        fallback_count: Fallbacks since construction.
        snapshot_failure_count: Timed snapshots since construction that could not be written.
    """

    window_image_count: int
    drift_score: float | None
    drift_alarm: bool | None
    mean_confidence: float | None
    class_distribution: dict[str, float]
    source_disagreement: float | None
    active_corrections: tuple[str, ...]
    is_falling_back: bool
    latency_p50_seconds: float | None
    latency_p95_seconds: float | None
    image_count: int
    drift_count: int
    fallback_count: int
    snapshot_failure_count: int


class StreamMonitor:
    """Records a predictor's recent batches, in constant memory.

    Args:
        source: The method `source` on the same model, for the disagreement.
        statistics: The training images' statistics, for the drift alarm.
    """

    def __init__(self, source: TTAMethod | None, statistics: InputStatistics | None) -> None:
        self.drift_alarm = DriftAlarm(statistics) if statistics else None
        self._source = source
        self._labels: deque[str] = deque(maxlen=WINDOW_SIZE)
        self._confidences: deque[float] = deque(maxlen=WINDOW_SIZE)
        self._disagreements: deque[float | None] = deque(maxlen=WINDOW_SIZE)  # None if not compared
        self._latencies: deque[float] = deque(maxlen=WINDOW_SIZE)
        self._image_count = 0

    @property
    def drift_count(self) -> int:
        """The number of shifts detected."""
        return self.drift_alarm.shift_count if self.drift_alarm else 0

    def record_batch(
        self,
        images: Tensor,
        predictions: Sequence["Prediction"],
        logits: Tensor,
        source_logits: Tensor | None,
    ) -> None:
        """Add a batch to the window.

        Args:
            images: The batch with the model's channels, shape `(N, C, H, W)`, in [0, 1].
            predictions: The predictions that the caller receives.
            logits: The method's logits.
            source_logits: The source model's logits, if they are known. Otherwise the source model predicts
                every `COMPARISON_STRIDE`-th image.
        """
        if self.drift_alarm:
            self.drift_alarm.update(images)
        # Known logits are sampled too, or they would outweigh the rest of the window.
        is_shadowed = predictions[0].shadow is not None
        compared = (
            slice(None)
            if is_shadowed
            else slice(-self._image_count % COMPARISON_STRIDE, None, COMPARISON_STRIDE)
        )
        disagreements: list[float | None] = [None] * len(images)
        if self._source is not None and disagreements[compared]:
            reference = self._source(images[compared]) if source_logits is None else source_logits[compared]
            differs = logits[compared].argmax(1) != reference.argmax(1)
            disagreements[compared] = differs.reshape(len(differs), -1).float().mean(1).tolist()
        self._labels.extend(prediction.label for prediction in predictions)
        self._confidences.extend(prediction.confidence for prediction in predictions)
        self._disagreements.extend(disagreements)
        self._image_count += len(images)

    def record_latency(self, seconds: float) -> None:
        """Add a call that took `seconds`."""
        self._latencies.append(seconds)

    def compute_metrics(
        self, method: Method, image_count: int, fallback_count: int, snapshot_failure_count: int
    ) -> PredictorMetrics:
        """Return the window's metrics and the corrections of `method`.

        `image_count`, `fallback_count` and `snapshot_failure_count` are copied to the result.
        """
        is_finite = list(map(math.isfinite, self._confidences))
        confidences = list(compress(self._confidences, is_finite))
        label_counts = Counter(compress(self._labels, is_finite))
        disagreements = [value for value in self._disagreements if value is not None]
        p50, p95 = np.percentile(self._latencies, [50, 95]).tolist() if self._latencies else (None, None)
        return PredictorMetrics(
            window_image_count=len(self._labels),
            drift_score=self.drift_alarm.score if self.drift_alarm else None,
            drift_alarm=self.drift_alarm.is_active if self.drift_alarm else None,
            mean_confidence=fmean(confidences) if confidences else None,
            class_distribution={
                label: count / len(confidences) for label, count in label_counts.most_common()
            },
            source_disagreement=fmean(disagreements) if disagreements else None,
            active_corrections=get_active_corrections(method),
            is_falling_back=getattr(method, "is_falling_back", False),
            latency_p50_seconds=p50,
            latency_p95_seconds=p95,
            image_count=image_count,
            drift_count=self.drift_count,
            fallback_count=fallback_count,
            snapshot_failure_count=snapshot_failure_count,
        )


def get_active_corrections(method: Method) -> tuple[str, ...]:
    """Return the `active_corrections` of `method`, by default its name. The source model has none."""
    active = get_active_method(method)
    return getattr(active, "active_corrections", () if active.name == "source" else (active.name,))


def find_input_statistics(method: Method, choice: SourceStatistics | str | None) -> InputStatistics | None:
    """Return the input statistics of `method`, or if it reads none, those that `choice` selects."""
    unwrapped = unwrap_method(method)
    statistics: StatisticsChoice | None = unwrapped.source_statistics
    if statistics is None and (statistics := resolve_statistics_choice(choice)) == "auto":
        # Input statistics do not depend on the weights, which the method may have changed.
        backbone = unwrapped.model
        statistics = getattr(backbone.network, STATISTICS_ATTRIBUTE, None) or find_source_statistics(backbone)
    return statistics.input if isinstance(statistics, SourceStatistics) else None
