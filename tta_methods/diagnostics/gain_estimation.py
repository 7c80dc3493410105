"""Estimate each candidate's gain over Source from a few labels, and derive the verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from tta_methods.diagnostics.metric_estimation import SIGNIFICANCE_LEVEL, WeightedLabels

MIN_RELEVANT_GAIN = 1.0  # in points
MAX_TOLERATED_LOSS = 2.0  # in points
# Agresti and Min's (2005) pseudo-observations, which give an interval from few labels its nominal coverage.
PSEUDO_OUTCOMES = np.array([1, -1, 0])
PSEUDO_WEIGHTS = np.array([0.5, 0.5, 1])

Verdict = Literal["helps", "no_gain", "unclear"]


@dataclass(frozen=True)
class Gain:
    """A candidate's gain over Source, in points. The fields are those of check.json.

    Attributes:
        changed: Percentage of Source's predictions that the candidate changes. It bounds a gain in
            accuracy.
        labels: Number of labeled images whose prediction it changes.
        estimate: The estimated gain, or `None` without such labels.
        low: Lower bound of the confidence interval.
        high: Upper bound of the confidence interval.
        is_exact: Whether every changed image is labeled. The interval then applies only to new images.
        unrecognized: Estimated percentage of the images that it changes and whose class the user cannot tell.
            The estimate and the interval leave them out.
    """

    changed: float
    labels: int
    estimate: float | None
    low: float
    high: float
    is_exact: bool = False
    unrecognized: float = 0.0

    def get_stream_bounds(self) -> tuple[float, float]:
        """Return the bounds of the gain on the checked images, whatever class the unrecognized ones have."""
        low, high = (self.estimate or 0.0,) * 2 if self.is_exact else (self.low, self.high)
        if not self.unrecognized:
            return low, high
        recognized_fraction = 1 - self.unrecognized / (
            100 if self.is_exact else max(self.changed, self.unrecognized)
        )
        return recognized_fraction * low - self.unrecognized, recognized_fraction * high + self.unrecognized


def compute_z_score(candidate_count: int, round_count: int) -> float:
    """Return the normal quantile for simultaneous intervals of `candidate_count` gains.

    Each of `round_count` rounds of labels is another test: round r > 1 uses the level α / (r (r - 1)), and
    those sum to α. Half of each level lies in the lower tail, so all rounds together give a false `helps`
    with a probability of at most α = `SIGNIFICANCE_LEVEL`.
    """
    level = SIGNIFICANCE_LEVEL / max(1, round_count * (round_count - 1))
    return NormalDist().inv_cdf(1 - level / 2 / candidate_count)


def estimate_weighted_gain(
    predictions: np.ndarray,
    source_predictions: np.ndarray,
    labels: WeightedLabels | None,
    z_score: float,
    is_balanced: bool,
) -> Gain:
    """Return the gain from a weighted sample of the whole stream.

    Args:
        predictions: The candidate's, shape `(images, points)`.
        source_predictions: Source's, of the same shape.
        labels: The sample, or `None` if there is none.
        z_score: From `compute_z_score`.
        is_balanced: Whether the gain is in balanced accuracy, and not in accuracy.
    """
    is_changed = predictions != source_predictions
    changed = 100 * float(is_changed.mean())
    if not changed:
        return estimate_gain(predictions, source_predictions, {}, z_score)
    label_count = int(is_changed[labels.indices].any(1).sum()) if labels else 0
    if not (labels and label_count):
        limit = 100.0 if is_balanced else changed
        return Gain(changed, 0, None, -limit, limit)
    differences = labels.is_correct(predictions) - labels.is_correct(source_predictions)
    if is_balanced:
        values = labels.estimate_class_average(differences, z_score, minimum=-1)
        return Gain(changed, label_count, *values, is_exact=labels.is_census)
    estimate, low, high = labels.estimate_difference(differences, is_changed[labels.indices], z_score)
    return Gain(changed, label_count, estimate * changed / 100, low * changed / 100, high * changed / 100)


def estimate_gain(
    predictions: np.ndarray,
    source_predictions: np.ndarray,
    labels: Mapping[int, np.ndarray | int],
    z_score: float,
) -> Gain:
    """Return the gain in accuracy, by a ratio estimator: only the gain per changed prediction is unknown.

    Args:
        predictions: The candidate's, shape `(images, points)`.
        source_predictions: Source's, of the same shape.
        labels: The class, or one class per point, by image index. They include a simple random sample of the
            images whose prediction changed.
        z_score: From `compute_z_score`.
    """
    changes = (predictions != source_predictions).mean(1)
    changed = 100 * float(changes.mean())
    indices = [index for index in labels if changes[index]]
    is_exact = len(indices) == np.count_nonzero(changes)
    if not indices and not is_exact:
        return Gain(changed, 0, None, -changed, changed)
    targets = np.array([labels[index] for index in indices]).reshape(len(indices), -1 if indices else 1)
    outcomes = (predictions[indices] == targets).mean(1) - (source_predictions[indices] == targets).mean(1)
    mean_change = changes[changes > 0].mean() if changed else 1.0
    if is_exact:
        low, high = _compute_paired_interval(outcomes, len(changes), mean_change, z_score)
        return Gain(changed, len(indices), float(100 * outcomes.sum() / len(changes)), low, high, True)

    estimate = changed * outcomes.sum() / changes[indices].sum()
    outcomes = np.r_[outcomes, mean_change * PSEUDO_OUTCOMES]
    sample_changes = np.r_[changes[indices], np.full(len(PSEUDO_OUTCOMES), mean_change)]
    weights = np.r_[np.ones(len(indices)), PSEUDO_WEIGHTS]
    ratio = weights @ outcomes / (weights @ sample_changes)
    ratio_variance = weights @ (outcomes - ratio * sample_changes) ** 2 / (weights @ sample_changes) ** 2
    margin = z_score * math.sqrt(
        changed**2 * ratio_variance + (100 * ratio) ** 2 * changes.var() / len(changes)
    )
    low, high = np.clip([changed * ratio - margin, changed * ratio + margin], -changed, changed).tolist()
    return Gain(changed, len(indices), float(estimate), low, high)


def _compute_paired_interval(
    outcomes: np.ndarray, image_count: int, pseudo_outcome_scale: float, z_score: float
) -> tuple[float, float]:
    """Return Agresti and Min's interval in points. Images without an entry in `outcomes` count as 0."""
    values = 100 * np.r_[outcomes, 0, pseudo_outcome_scale * PSEUDO_OUTCOMES]
    weights = np.r_[np.ones(len(outcomes)), image_count - len(outcomes), PSEUDO_WEIGHTS]
    mean = np.average(values, weights=weights)
    margin = z_score * math.sqrt(weights @ (values - mean) ** 2) / weights.sum()
    return max(-100.0, float(mean - margin)), min(100.0, float(mean + margin))


def select_candidate(gains: Sequence[Gain]) -> tuple[Verdict, int]:
    """Return the verdict that `gains` support, and the index of the candidate to use, where 0 is Source.

    An `unclear` verdict selects the first candidate if its loss is bounded by `MAX_TOLERATED_LOSS`.
    """
    lows, highs = zip(*(gain.get_stream_bounds() for gain in gains), strict=True)
    significant = [
        index
        for index, gain in enumerate(gains)
        if min(gain.low, lows[index]) > 0 or lows[index] >= MIN_RELEVANT_GAIN
    ]
    if significant:
        return "helps", 1 + max(significant, key=lambda index: gains[index].estimate or 0)
    if max(highs) < MIN_RELEVANT_GAIN:
        return "no_gain", 0
    return "unclear", int(lows[0] > -MAX_TOLERATED_LOSS and highs[0] > 0)
