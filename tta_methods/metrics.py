"""The registry of metrics, and the built-in ones. All built-in metrics are in percent."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tta_methods.errors import InputError

CALIBRATION_BINS = 15
COLLAPSE_WINDOW_SIZE = 200  # images
MIN_COLLAPSE_WINDOW_SIZE = 50
MIN_COLLAPSE_ERROR = 40
# Of the predictions' entropy to the labels'. It corresponds to about 2 classes left of 10, or 6 of 200.
MAX_COLLAPSE_ENTROPY_RATIO = 0.35
OPTIONAL_INPUTS = ("confidences", "weights")
# The other columns of `RunResult.to_records`, and the fields that it omits.
RESERVED_NAMES = frozenset({
    "run", "protocol", "dataset", "model", "method", "preset", "description", "seed", "batch_size", "segment",
    "corruption", "severity", "round", "samples", "collapsed", "class_errors", "miou", "iou", "pixel_error",
    "metrics",
})  # fmt: skip

MetricFunction = TypeVar("MetricFunction", bound=Callable[..., float])
METRICS: dict[str, Callable[..., float]] = {}


class WeightedSamples(NamedTuple):
    """Predicted and true classes, and how many images or pixels each pair stands for. All have shape (N,)."""

    predictions: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def register_metric(name: str) -> Callable[[MetricFunction], MetricFunction]:
    """Return a decorator that registers a function as a metric of every later run.

    The function is called for each segment as `function(predictions, labels)`, with NumPy arrays of class
    indices of shape (N,), and returns a number. A prediction is −1 where the logits were not finite. The
    function may declare two more parameters, which also have shape (N,):

    - `confidences`: The probability of each predicted class. Only classification provides it.
    - `weights`: The number of samples that each element stands for. It is 1 for an image. Segmentation
      passes the cells of its confusion matrix with their pixel counts, and skips a metric without `weights`.

    Args:
        name: The key in `RunResult.metrics` and the column in `RunResult.to_records`, in lower case.

    Raises:
        InputError: If `name` is invalid or taken, or if the function requires other parameters.
    """
    if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name)):
        raise InputError(
            f"A metric's name must be a lower-case letter followed by lower-case letters, digits or "
            f"underscores, got {name!r}."
        )
    if name in RESERVED_NAMES:
        raise InputError(f"The metric name {name!r} is reserved for a field of results.")

    def register(function: MetricFunction) -> MetricFunction:
        # Defining the same function again, as a notebook does, replaces it.
        registered_name = _get_qualified_name(METRICS.get(name, function))
        if registered_name != _get_qualified_name(function):
            raise InputError(f"The metric name {name!r} already belongs to {registered_name}.")
        try:
            inspect.signature(function).bind(None, None, **dict.fromkeys(_list_optional_inputs(function)))
        except TypeError as error:
            raise InputError(
                f"The metric {name!r} must take (predictions, labels), and may take confidences and weights: "
                f"{error}."
            ) from error
        METRICS[name] = function
        return function

    return register


def compute_metrics(samples: WeightedSamples, confidences: np.ndarray | None = None) -> dict[str, Any]:
    """Evaluate the registered metrics that apply to one segment.

    Args:
        samples: The segment's predictions and labels.
        confidences: Shape (N,) if `samples` are images. None if they are the cells of a confusion matrix.

    Returns:
        Fields of `SegmentResult`: each built-in metric, and `metrics` with the others. A value that is not
        finite becomes None.

    Raises:
        InputError: If a metric raises an exception or returns something other than a number.
    """
    inputs: dict[str, Any] = {"weights": samples.weights, "confidences": confidences}
    fields: dict[str, Any] = {"metrics": {}}
    for name, function in METRICS.items():
        input_names = _list_optional_inputs(function)
        if confidences is None and input_names != ["weights"]:
            continue
        # Copies, so that a metric cannot change the stored predictions or the labels.
        keywords = {input_name: inputs[input_name].copy() for input_name in input_names}
        try:
            value = float(function(samples.predictions.copy(), samples.labels.copy(), **keywords))
        except Exception as error:
            raise InputError(f"The metric {name!r} failed: {type(error).__name__}: {error}") from error
        is_builtin = getattr(function, "__module__", None) == __name__
        (fields if is_builtin else fields["metrics"])[name] = value if math.isfinite(value) else None
    return fields


def _list_optional_inputs(function: Callable[..., float]) -> list[str]:
    parameters = inspect.signature(function).parameters
    return [name for name in OPTIONAL_INPUTS if name in parameters]


def _get_qualified_name(function: Callable[..., float]) -> str:
    definition = function if hasattr(function, "__qualname__") else type(function)
    return f"{definition.__module__}.{definition.__qualname__}"


@register_metric("error")
def compute_error_rate(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the top-1 error of `predictions` against `labels`, both of shape (N,)."""
    return 100 * float(np.mean(predictions != labels))


@register_metric("calibration_error")
def compute_calibration_error(predictions: np.ndarray, labels: np.ndarray, confidences: np.ndarray) -> float:
    """Return the expected calibration error of the top class, over bins of equal width (Guo et al., 2017).

    Args:
        predictions: The predicted classes, shape (N,).
        labels: The true classes, shape (N,).
        confidences: The probability of each predicted class, shape (N,).
    """
    bins = np.ceil(confidences * CALIBRATION_BINS).astype(int)
    gaps = np.bincount(bins, weights=confidences.astype(float) - (predictions == labels))
    return 100 * float(np.abs(gaps).sum()) / len(labels)


@register_metric("balanced_error")
def compute_balanced_error(predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the mean error of the classes that occur in `labels`, which is 100 − the balanced accuracy.

    Args:
        predictions: The predicted classes, shape (N,).
        labels: The true classes, shape (N,).
        weights: The number of samples that each element stands for, shape (N,).
    """
    errors = [error for error in compute_class_errors(predictions, labels, weights) if error is not None]
    return fmean(errors) if errors else math.nan


def compute_class_errors(
    predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, num_classes: int = 0
) -> list[float | None]:
    """Return the error on the samples of each class, with None for a class that has none.

    `predictions`, `labels` and `weights` are as for `compute_balanced_error`. The list has at least
    `num_classes` elements.
    """
    counts = np.bincount(labels, weights, num_classes).tolist()
    error_counts = np.bincount(labels, weights * (predictions != labels), num_classes).tolist()
    return [
        100 * errors / count if count else None for errors, count in zip(error_counts, counts, strict=True)
    ]


def compute_pooled_class_scores(samples: Sequence[WeightedSamples], num_classes: int) -> dict[str, Any]:
    """Return `class_errors` and `class_counts` over all `samples`, as lists of length `num_classes`."""
    predictions, labels, weights = map(np.concatenate, zip(*samples, strict=True))
    return {
        "class_errors": compute_class_errors(predictions, labels, weights, num_classes),
        "class_counts": np.bincount(labels, weights, num_classes).astype(np.int64).tolist(),
    }


def convert_confusion_to_samples(confusion: np.ndarray, unscored: Sequence[int] = ()) -> WeightedSamples:
    """Return one sample per nonzero cell of `confusion`, shape (C, C + 1), weighted by its pixel count.

    Pixels whose label is in `unscored` are omitted. The last column becomes the prediction −1.
    """
    is_scored = ~np.isin(np.arange(len(confusion)), unscored)
    labels, columns = np.nonzero(confusion * is_scored[:, None])
    return WeightedSamples(
        np.where(columns < len(confusion), columns, -1), labels, confusion[labels, columns]
    )


def compute_weighted_mean(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """Return the mean of the `values` that are not None under their `weights`, or None if all are."""
    pairs = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None]
    return fmean([value for value, _ in pairs], [weight for _, weight in pairs]) if pairs else None


def has_collapsed(predictions: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether some window of `predictions` has a high error and far less entropy than `labels`."""
    if len(labels) < MIN_COLLAPSE_WINDOW_SIZE:
        return False
    for window in np.array_split(np.arange(len(labels)), max(1, len(labels) // COLLAPSE_WINDOW_SIZE)):
        _, prediction_counts = np.unique(predictions[window], return_counts=True)
        _, label_counts = np.unique(labels[window], return_counts=True)
        if _is_collapse(
            compute_error_rate(predictions[window], labels[window]), prediction_counts, label_counts
        ):
            return True
    return False


def compute_class_ious(confusion: np.ndarray, unscored: Sequence[int] = ()) -> np.ndarray:
    """Return the intersection over union of each class.

    Args:
        confusion: Pixel counts by label and prediction, shape (C, C + 1). The last column counts the pixels
            whose logits are not finite.
        unscored: The indices of the classes that the data set does not score.

    Returns:
        An array of shape (C,), with NaN for an unscored class and for one neither labeled nor predicted.
    """
    intersection = confusion.diagonal()
    union = confusion.sum(1) + confusion.sum(0)[:-1] - intersection
    union[list(unscored)] = 0
    return 100 * intersection / np.where(union, union, np.nan)


def compute_mean_iou(confusion: np.ndarray, unscored: Sequence[int] = ()) -> float:
    """Return the mean of `compute_class_ious(confusion, unscored)`, ignoring NaN."""
    ious = compute_class_ious(confusion, unscored)
    return float(np.nansum(ious) / max(np.isfinite(ious).sum(), 1))


def compute_pixel_error(confusion: np.ndarray) -> float:
    """Return the percentage of misclassified pixels in `confusion`, shape (C, C + 1)."""
    return 100 * float(1 - confusion.trace() / max(confusion.sum(), 1))


def has_segmentation_collapsed(confusion: np.ndarray) -> bool:
    """Apply the criterion of `has_collapsed` to all pixels in `confusion`, shape (C, C + 1)."""
    return _is_collapse(compute_pixel_error(confusion), confusion.sum(0), confusion.sum(1))


def _is_collapse(error: float, prediction_counts: np.ndarray, label_counts: np.ndarray) -> bool:
    max_entropy = MAX_COLLAPSE_ENTROPY_RATIO * _compute_entropy(label_counts)
    return error >= MIN_COLLAPSE_ERROR and _compute_entropy(prediction_counts) < max_entropy


def _compute_entropy(counts: np.ndarray) -> float:
    frequencies = counts[counts > 0] / max(counts.sum(), 1)
    return float(-(frequencies * np.log(frequencies)).sum())
