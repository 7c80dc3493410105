"""Estimate accuracy, recall and class frequencies from a weighted random sample of labels.

Each figure is a ratio of weighted sums (Hájek's estimator) with a linearized variance. As in Fay and Feuer's
interval, each bound is computed after adding adverse pseudo-observations of the largest sampling weight,
which stand for the errors that a small sample has missed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
Z_SCORE = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
# Pseudo-observations per squared z-score. At 95 %, a proportion's bounds are then near Clopper and Pearson's.
PSEUDO_COUNT_SCALE = 1 / 3


class Estimate(NamedTuple):
    """A point `estimate` and the bounds `low` and `high` of its confidence interval, in percent."""

    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class Scores:
    """A candidate's `accuracy` and `balanced_accuracy`, and its `recall` by class index."""

    accuracy: Estimate
    balanced_accuracy: Estimate
    recall: dict[int, Estimate]


class WeightedLabels:
    """The labels of a random sample of images, at least one of which has a class.

    Args:
        labels: By image index, a class for each of its P points. A negative class is always misclassified.
        weights: By image index, the inverse of its sampling probability.
        class_count: The number of classes that the model can predict.
    """

    def __init__(
        self, labels: Mapping[int, np.ndarray], weights: Mapping[int, float], class_count: int
    ) -> None:
        self.indices = list(labels)
        self._targets = np.array(list(labels.values()), np.int64).reshape(len(labels), -1)
        self._weights = np.array([weights[index] for index in labels], float)
        self._class_count = class_count
        self._classes = np.where(self._targets >= 0, self._targets, -1)

    def is_correct(self, predictions: np.ndarray) -> np.ndarray:
        """Return 1 or 0 for each labeled point, `(n, P)`, given the stream's `predictions`, `(N, P)`."""
        return ((predictions[self.indices] == self._targets) & (self._targets >= 0)).astype(float)

    def estimate_scores(self, predictions: np.ndarray, is_counted: np.ndarray | None = None) -> Scores:
        """Score the stream's `predictions`, `(N, P)`. Accuracy covers the points `is_counted`, or all."""
        outcomes = self.is_correct(predictions)
        groups = np.zeros_like(self._classes) if is_counted is None else np.where(is_counted, 0, -1)
        return Scores(
            self._estimate_group_means(outcomes, groups)[0],
            self.estimate_class_average(outcomes),
            self._estimate_group_means(outcomes, self._classes),
        )

    @property
    def is_census(self) -> bool:
        """Whether the sample is the whole stream, so that the point estimates are exact."""
        return bool(self._weights.max() == 1)

    @property
    def has_class(self) -> np.ndarray:
        """Whether each labeled point, `(n, P)`, has one of the model's classes."""
        return self._classes >= 0

    def estimate_class_frequencies(self, z_score: float = Z_SCORE) -> dict[int, Estimate]:
        """Return each labeled class's share of the points that have a class, with intervals of `z_score`."""
        groups = np.where(self.has_class, 0, -1)
        return {
            int(index): self._estimate_group_means(1.0 * (self._classes == index), groups, z_score)[0]
            for index in np.unique(self._classes[self.has_class])
        }

    def estimate_difference(
        self, differences: np.ndarray, is_changed: np.ndarray, z_score: float
    ) -> Estimate:
        """Return the mean of `differences`, `(n, P)` in [-1, 1], over the points where `is_changed` holds."""
        return self._estimate_group_means(differences, np.where(is_changed, 0, -1), z_score, -1)[0]

    def estimate_class_average(
        self, values: np.ndarray, z_score: float = Z_SCORE, minimum: float = 0
    ) -> Estimate:
        """Return the mean over the stream's classes of the mean of `values` within each class.

        Args:
            values: Shape `(n, P)`, between `minimum` and 1.
            z_score: The standard normal quantile of the interval.
            minimum: The lowest possible value.
        """
        sums = self._sum_by_group(values, self._classes)
        class_count = len(sums.groups)
        estimate = float(np.mean(sums.totals / sums.sizes))
        # Pseudo-observations bias every class alike, so they are scaled as the mean's standard error is.
        pseudo_count = PSEUDO_COUNT_SCALE * z_score**2 / math.sqrt(class_count)
        # A class without a label may be absent, or have any value.
        unseen_count = 0 if self.is_census else self._class_count - class_count
        bounds = []
        for extreme, sign in ((minimum, -1), (1, 1)):
            means, variances = sums.add_pseudo_observations(extreme, pseudo_count, self._weights.max())
            unseen_margin = (extreme - means.mean()) * unseen_count / (class_count + unseen_count)
            margin = math.hypot(z_score * math.sqrt(variances.sum()) / class_count, unseen_margin)
            bounds.append(means.mean() + sign * margin)
        return _build_estimate(estimate, bounds[0], bounds[1], minimum)

    def _estimate_group_means(
        self, values: np.ndarray, groups: np.ndarray, z_score: float = Z_SCORE, minimum: float = 0
    ) -> dict[int, Estimate]:
        sums = self._sum_by_group(values, groups)
        pseudo_count = PSEUDO_COUNT_SCALE * z_score**2
        bounds = []
        for extreme, sign in ((minimum, -1), (1, 1)):
            means, variances = sums.add_pseudo_observations(extreme, pseudo_count, self._weights.max())
            bounds.append(means + sign * z_score * np.sqrt(variances))
        rows = zip(sums.groups.tolist(), sums.totals / sums.sizes, *bounds, strict=True)
        return {group: _build_estimate(mean, low, high, minimum) for group, mean, low, high in rows}

    def _sum_by_group(self, values: np.ndarray, groups: np.ndarray) -> "_GroupSums":
        """Sum within each pair of an image and a group first: an image's points are not independent."""
        rows, columns = np.nonzero(groups >= 0)
        group_ids, group_indices = np.unique(groups[rows, columns], return_inverse=True)
        cells, cell_indices = np.unique(rows * len(group_ids) + group_indices, return_inverse=True)
        cell_rows, cell_groups = np.divmod(cells, len(group_ids))
        point_counts = np.bincount(cell_indices)
        sizes = self._weights[cell_rows] * point_counts
        totals = self._weights[cell_rows] * np.bincount(cell_indices, values[rows, columns])
        terms = (point_counts, sizes, totals, sizes**2, sizes * totals, totals**2)
        return _GroupSums(group_ids, np.bincount(cell_groups), *(np.bincount(cell_groups, x) for x in terms))


class _GroupSums(NamedTuple):
    """Per group, sums over its images. An image's size is its weighted point count; its total, of values."""

    groups: np.ndarray
    image_counts: np.ndarray
    point_counts: np.ndarray
    sizes: np.ndarray
    totals: np.ndarray
    squared_sizes: np.ndarray
    products: np.ndarray
    squared_totals: np.ndarray

    def add_pseudo_observations(self, value: float, count: float, weight: float) -> tuple[np.ndarray, ...]:
        """Return each group's mean and its variance, with `count` more images of `value` and `weight`."""
        size = weight * self.point_counts / self.image_counts
        sizes = self.sizes + count * size
        means = (self.totals + count * size * value) / sizes
        squared_residuals = self.squared_totals - 2 * means * self.products + means**2 * self.squared_sizes
        return means, (squared_residuals.clip(0) + count * (size * (value - means)) ** 2) / sizes**2


def _build_estimate(mean: float, low: float, high: float, minimum: float) -> Estimate:
    return Estimate(*(100 * float(value) for value in (mean, max(minimum, low), min(1, high))))
