"""A paired 95 % confidence interval for one method's gain over another, from their stored predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from tta_methods.io.results import PREDICTIONS_FILE, RunResult, flatten_predictions, read_arrays

CRITICAL_VALUE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class RunPredictions:
    """The predictions of a classification run. Each array has one element per image of the stream.

    Attributes:
        predictions: The predicted classes.
        labels: The true classes.
        image_ids: Equal for all occurrences of an image, under any corruption and in any round.
        rows: The index into the result's `segments`.
        weights: The weight in the mean error.
    """

    predictions: np.ndarray
    labels: np.ndarray
    image_ids: np.ndarray
    rows: np.ndarray
    weights: np.ndarray

    @property
    def is_correct(self) -> np.ndarray:
        """1 for a correct prediction and otherwise 0, as signed integers."""
        return (self.predictions == self.labels).astype(np.int8)

    def is_paired_with(self, other: "RunPredictions") -> bool:
        """Return whether `other` is for the same images in the same order."""
        return np.array_equal(self.image_ids, other.image_ids) and np.array_equal(self.rows, other.rows)


def load_run_predictions(run: RunResult) -> RunPredictions | None:
    """Return the predictions of `run`, or None for segmentation or if predictions.npz is missing."""
    path = run.directory / PREDICTIONS_FILE
    if run.task != "classification" or not path.exists():
        return None
    arrays = flatten_predictions(read_arrays(path))
    image_ids, rows = arrays["images"], arrays["rows"]
    weights = np.full(len(rows), 1 / len(rows))
    if "natural" in run.protocol:
        natural_domains = [segment.corruption.partition("/")[0] for segment in run.segments]
        _, natural_domain_ids = np.unique(natural_domains, return_inverse=True)
        image_ids = image_ids * len(natural_domains) + natural_domain_ids[rows]
        row_sizes = np.bincount(rows)
        weights = 1 / (len(row_sizes) * row_sizes[rows])
    return RunPredictions(arrays["predictions"], arrays["labels"], image_ids, rows, weights)


def compute_paired_margin(pairs: Sequence[tuple[RunPredictions, RunPredictions]]) -> float | None:
    """Return half the width of the gain's 95 % interval, in points, or None for fewer than two images.

    The sampling unit is an image with all its occurrences. The variance between seeds is added where it
    exceeds what the images explain, as in the two-way clustering of Cameron, Gelbach and Miller (2011).

    Args:
        pairs: For each seed, the method's predictions and the baseline's.
    """
    image_ids = np.unique(np.concatenate([method.image_ids for method, _ in pairs]))
    image_count = len(image_ids)
    if image_count < 2:
        return None
    gains, image_residuals = [], []
    for method, baseline in pairs:
        differences = 100.0 * (method.is_correct - baseline.is_correct)
        row_means = np.bincount(method.rows, differences) / np.bincount(method.rows)
        residuals = differences - row_means[method.rows]
        gains.append(method.weights @ differences)
        image_residuals.append(np.bincount(method.image_ids, method.weights * residuals, image_ids[-1] + 1))
    variance = np.square(np.mean(image_residuals, 0)).sum() * image_count / (image_count - 1)
    if len(pairs) > 1:
        seed_variance = np.var(gains, ddof=1) - np.var(image_residuals, 0, ddof=1).sum()
        variance += max(0, seed_variance) / len(pairs)
    return CRITICAL_VALUE * float(np.sqrt(variance))
