"""Label-free detection of collapse, by comparing a method's predictions with the source model's."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tta_methods.settings import Count, Fraction, Settings, setting

MIN_WINDOW_SIZE = 32  # images required for an alarm
PIXEL_GRID_SIZE = 8  # a segmentation map is sampled on a square grid with this side
LOW_CONFIDENCE_DISAGREEMENT_FACTOR = 2  # times `disagreement`, required for an alarm on low confidence
# The fractions of predictions, and the source's mean confidence, that define a majority class.
MIN_SOURCE_MAJORITY_FRACTION = 1 / 2
MIN_METHOD_MAJORITY_FRACTION = 3 / 8
MIN_MAJORITY_CONFIDENCE = 0.8
MIN_LOGIT_STD = 1e-30

# The columns of a tensor of audit records, which has one row per image or sampled pixel.
RECORD_WIDTH = 4
METHOD_CLASS, METHOD_CONFIDENCE, SOURCE_CLASS, SOURCE_CONFIDENCE = range(RECORD_WIDTH)


@dataclass(frozen=True, kw_only=True)
class GuardSettings(Settings):
    """Settings of the source fallback. In a config, these fields form the group GUARD."""

    share: Annotated[float, Field(gt=0, le=1)] = setting(
        1 / 8, "Fraction of the images that are audited while there is no anomaly."
    )
    window: Annotated[int, Field(ge=MIN_WINDOW_SIZE, le=100_000)] = setting(
        64, "Number of recently audited images that are compared."
    )
    disagreement: Fraction = setting(
        0.3, "Threshold on the disagreement with the source, weighted by its squared confidence."
    )
    min_diversity_ratio: Fraction = setting(
        0.6, "Minimum effective number of predicted classes, relative to the source's."
    )
    confidence: Fraction = setting(0.5, "Minimum mean confidence, relative to the source's.")
    max_majority_class_drop: Fraction = setting(
        0.09, "Maximum fraction of the latest images that the method reassigns from the majority class."
    )
    cooldown_images: Count = setting(
        256, "Number of images that the source predicts after an alarm. It doubles while alarms recur."
    )


class CollapseMetrics(NamedTuple):
    """Statistics of recent predictions. `GuardSettings` describes the threshold on each."""

    disagreement: float
    diversity_ratio: float
    confidence_ratio: float
    majority_class_drop: float


def build_audit_records(method_logits: Tensor, source_logits: Tensor) -> Tensor:
    """Reduce two models' logits for the same images to their top classes and confidences.

    Args:
        method_logits: Shape `(B, num_classes)` or `(B, num_classes, H, W)`.
        source_logits: The source model's logits, with the same shape.

    Returns:
        CPU records of shape `(N, RECORD_WIDTH)`, without the images whose source logits are not finite.
    """
    method_logits, source_logits = _sample_pixels(method_logits), _sample_pixels(source_logits)
    # A method may return logits at any scale, so they are rescaled to the source's standard deviation.
    scale = source_logits.std(1, keepdim=True) / method_logits.std(1, keepdim=True).clamp(min=MIN_LOGIT_STD)
    columns = [*_compute_top_class(method_logits * scale), *_compute_top_class(source_logits)]
    records = torch.stack(columns, dim=1).cpu()
    return records[records[:, SOURCE_CONFIDENCE].isfinite()].nan_to_num()


def compute_collapse_metrics(records: Tensor, is_segmentation: bool = False) -> CollapseMetrics:
    """Return the metrics of audit `records`. With `is_segmentation`, the majority class drop is 0."""
    classes, confidences, source_classes, source_confidences = records.T
    weights = source_confidences**2
    # In segmentation one class, such as road, may cover half of every image.
    drop = 0.0 if is_segmentation else _compute_majority_class_drop(records[-MIN_WINDOW_SIZE:])
    return CollapseMetrics(
        disagreement=float(weights[classes != source_classes].sum() / weights.sum()),
        diversity_ratio=_count_effective_classes(classes) / _count_effective_classes(source_classes),
        confidence_ratio=float(confidences.mean() / source_confidences.mean()),
        majority_class_drop=drop,
    )


def detect_collapse(
    records: Tensor, settings: GuardSettings, class_prior: Tensor | None = None, is_segmentation: bool = False
) -> str | None:
    """Decide whether a method's predictions are degraded relative to the source model's.

    Disagreement alone is no alarm, because correcting the source is the purpose of adaptation. Neither is
    low diversity alone, because a stream may contain a single class.

    Args:
        records: Results of `build_audit_records`, oldest first; at least one row.
        settings: The thresholds.
        class_prior: The stream's class frequencies, shape `(num_classes,)`, if known. Predictions at least
            as close to it as the source's raise no alarm on diversity or on the majority class.
        is_segmentation: Whether the records are pixels.

    Returns:
        The cause of the alarm, as a clause for a log message, or None.
    """
    metrics = compute_collapse_metrics(records, is_segmentation)
    unit = "pixels" if is_segmentation else "images"
    disagreement = f"it disagrees with the source on {metrics.disagreement:.0%} of recent {unit}"
    if (
        metrics.disagreement > LOW_CONFIDENCE_DISAGREEMENT_FACTOR * settings.disagreement
        and metrics.confidence_ratio < settings.confidence
    ):
        return f"{disagreement}, with {metrics.confidence_ratio:.0%} of its confidence"
    if (
        metrics.disagreement > settings.disagreement
        and metrics.diversity_ratio < settings.min_diversity_ratio
        and not _is_closer_to_prior(records, class_prior)
    ):
        return f"{disagreement}, and predicts {metrics.diversity_ratio:.0%} as many classes"
    if metrics.majority_class_drop > settings.max_majority_class_drop and not _is_closer_to_prior(
        records[-MIN_WINDOW_SIZE:], class_prior
    ):
        return f"it reassigns {metrics.majority_class_drop:.0%} of recent images from the majority class"
    return None


def _sample_pixels(logits: Tensor) -> Tensor:
    return F.interpolate(logits, PIXEL_GRID_SIZE, mode="nearest-exact") if logits.ndim == 4 else logits


def _compute_top_class(logits: Tensor) -> tuple[Tensor, Tensor]:
    confidences, classes = logits.softmax(1).max(1)
    return classes.float().flatten(), confidences.flatten()


def _compute_majority_class_drop(records: Tensor) -> float:
    """On a stream sorted by class, a method lags: it is biased toward the previous classes."""
    majority_class = records[:, SOURCE_CLASS].mode().values
    method_matches = records[:, METHOD_CLASS] == majority_class
    source_matches = records[:, SOURCE_CLASS] == majority_class
    has_majority = (
        source_matches.float().mean() >= MIN_SOURCE_MAJORITY_FRACTION
        and method_matches.float().mean() >= MIN_METHOD_MAJORITY_FRACTION
        and records[source_matches, SOURCE_CONFIDENCE].mean() >= MIN_MAJORITY_CONFIDENCE
    )
    return float(source_matches.sum() - method_matches.sum()) / len(records) if has_majority else 0.0


def _count_effective_classes(classes: Tensor) -> float:
    """The perplexity of the class histogram."""
    frequencies = classes.unique(return_counts=True)[1] / len(classes)
    return float(torch.special.entr(frequencies).sum().exp())


def _is_closer_to_prior(records: Tensor, class_prior: Tensor | None) -> bool:
    if class_prior is None:
        return False
    method_histogram, source_histogram = (
        records[:, column].long().bincount(minlength=len(class_prior)) / len(records)
        for column in (METHOD_CLASS, SOURCE_CLASS)
    )
    return bool(method_histogram.dist(class_prior) <= source_histogram.dist(class_prior))
