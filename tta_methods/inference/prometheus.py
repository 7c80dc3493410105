"""Prometheus export of `Predictor.get_metrics()`. It needs the extra `prometheus`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from tta_methods.errors import require_extra

if TYPE_CHECKING:
    from prometheus_client.core import Metric

    from tta_methods.inference.predictor import Predictor

PREFIX = "tta_"
# The help text of each exported field of `PredictorMetrics`.
GAUGES = {
    "window_image_count": "Images in the window.",
    "drift_score": "Shift of the recent images from the training images, from 0 to 1.",
    "drift_alarm": "1 while the drift alarm is active.",
    "mean_confidence": "Mean confidence of the recent predictions.",
    "source_disagreement": "Fraction of the recent adapted predictions that differ from the source model's.",
    "is_falling_back": "1 while the guard falls back to the source model.",
    "latency_p50_seconds": "Median duration of the recent calls.",
    "latency_p95_seconds": "95th percentile of the duration of the recent calls.",
}
COUNTERS = {
    "image_count": ("images", "Images predicted."),
    "drift_count": ("drifts", "Shifts detected."),
    "fallback_count": ("fallbacks", "Fallbacks to the source model."),
    "snapshot_failure_count": ("snapshot_failures", "Timed snapshots that could not be written."),
}


class PredictorCollector:
    """A collector for a registry of `prometheus_client`. It reads the metrics at each scrape.

    Args:
        predictors: The predictors, by the value of their `camera` label. The mapping may change later.
    """

    def __init__(self, predictors: Mapping[str, "Predictor"]) -> None:
        require_extra("prometheus_client", "prometheus", "PredictorCollector")
        self._predictors = predictors

    def collect(self) -> Iterator["Metric"]:
        """Yield the metric families. A value that is `None` has no sample."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        scalars: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            field: GaugeMetricFamily(PREFIX + field, text, labels=["camera"])
            for field, text in GAUGES.items()
        }
        for field, (name, text) in COUNTERS.items():
            scalars[field] = CounterMetricFamily(PREFIX + name, text, labels=["camera"])
        classes = GaugeMetricFamily(
            f"{PREFIX}class_fraction", "Fraction of the recent predictions.", labels=["camera", "class"]
        )
        corrections = GaugeMetricFamily(
            f"{PREFIX}active_correction", "1 for each correction in effect.", labels=["camera", "correction"]
        )
        for camera, predictor in list(self._predictors.items()):
            metrics = predictor.get_metrics()
            for field, family in scalars.items():
                if (value := getattr(metrics, field)) is not None:
                    family.add_metric([str(camera)], float(value))
            for label, fraction in metrics.class_distribution.items():
                classes.add_metric([str(camera), label], fraction)
            for correction in metrics.active_corrections:
                corrections.add_metric([str(camera), correction], 1)
        yield from (*scalars.values(), classes, corrections)
