"""Accumulators that score a run's predictions. They hold the labels, which a method never receives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.io.results import ARRAYS_VERSION
from tta_methods.metrics import (
    WeightedSamples,
    compute_class_errors,
    compute_error_rate,
    compute_metrics,
    compute_pooled_class_scores,
    compute_weighted_mean,
    has_collapsed,
)


class Scores(ABC):
    """Base class for accumulating the predictions along a stream.

    Args:
        segment_samples: The samples of each segment, in stream order.
        device: The device of the logits.
        num_classes: The number of classes.

    Attributes:
        tensors: All state that changes along the stream, for saving and resuming a run.
    """

    tensors: dict[str, Tensor]

    def __init__(
        self, segment_samples: Sequence[SegmentSamples], device: torch.device, num_classes: int
    ) -> None:
        self.segment_samples = segment_samples
        self.device = device
        self.num_classes = num_classes

    def prefetch_labels(self, start: int, workers: int) -> AbstractContextManager:
        """Return a context in which `workers` threads read the labels from the stream index `start` on."""
        return nullcontext()

    def load_labels(self, count: int) -> None:  # noqa: B027
        """Load the labels of the next `count` images, so that a damaged file stops a run between steps."""

    @abstractmethod
    def update(self, segment: int, start: int, logits: Tensor) -> None:
        """Add `logits`, shape (B, C) or (B, C, H, W), for the images of `segment` from index `start` on."""

    @abstractmethod
    def compute_error(self, segment: int, count: int) -> float:
        """Return the error on the `count` images of `segment` that have been predicted so far."""

    @abstractmethod
    def format_score(self, segment: int, count: int) -> str:
        """Return the task's metric on the first `count` images of `segment`, as text for the log."""

    @abstractmethod
    def compute_segment_scores(self, segment: int, domain: int | None = None) -> dict[str, Any]:
        """Return the score fields of `SegmentResult` for a finished `segment`, or for one `domain` in it."""

    @abstractmethod
    def compute_run_scores(self, rows: Sequence[Mapping[str, Any]], by_size: bool) -> dict[str, Any]:
        """Return the score fields of `RunResult`.

        Args:
            rows: The fields of each `SegmentResult`.
            by_size: Whether to weight the rows by their sample counts, as for the corruptions of a sampled
                mix. Natural domains have equal weights.
        """

    @abstractmethod
    def get_arrays(self) -> dict[str, Any]:
        """Return the content of predictions.npz."""

    def get_image_arrays(self) -> dict[str, Any]:
        """Return the input images that predictions.npz also holds if a report was requested."""
        return {}

    @staticmethod
    def _average_rows(rows: Sequence[Mapping[str, Any]], weights: Sequence[float]) -> dict[str, Any]:
        means: dict[str, Any] = {
            f"mean_{name}": compute_weighted_mean([row[name] for row in rows], weights)
            for name in ("error", "calibration_error", "balanced_error")
        }
        means["metrics"] = {
            name: compute_weighted_mean([row["metrics"][name] for row in rows], weights)
            for name in rows[0]["metrics"]
        }
        return means


class ClassificationScores(Scores):
    """Stores the predicted class and its probability for every image of the stream."""

    def __init__(
        self, segment_samples: Sequence[SegmentSamples], device: torch.device, num_classes: int
    ) -> None:
        super().__init__(segment_samples, device, num_classes)
        self.offsets = [0, *accumulate(map(len, segment_samples))]
        # A prediction is −1 where the logits are not finite.
        self.predictions = torch.zeros(self.offsets[-1], dtype=torch.int32, device=device)
        self.confidences = torch.zeros(self.offsets[-1], device=device)
        self.tensors = {"predictions": self.predictions, "confidences": self.confidences}
        self._get_labels = lru_cache(1)(lambda segment: segment_samples[segment].get_targets())
        aliases = segment_samples[0].images[0].get_output_aliases()
        self._scored_outputs = torch.tensor(
            [aliases.get(index, index) for index in range(num_classes)], device=device
        )

    def update(self, segment: int, start: int, logits: Tensor) -> None:
        offset = self.offsets[segment] + start
        batch = slice(offset, offset + len(logits))
        self.predictions[batch] = self._scored_outputs[logits.argmax(1)].where(logits.isfinite().all(1), -1)
        self.confidences[batch] = logits.softmax(1).amax(1).nan_to_num()

    def compute_error(self, segment: int, count: int) -> float:
        predictions = self.predictions[self.offsets[segment] :][:count].cpu().numpy()
        return compute_error_rate(predictions, self._get_labels(segment)[:count])

    def format_score(self, segment: int, count: int) -> str:
        return f"error {self.compute_error(segment, count):.2f} %"

    def compute_segment_scores(self, segment: int, domain: int | None = None) -> dict[str, Any]:
        domains = self.segment_samples[segment].sample_indices.domains
        selected = slice(None) if domain is None else domains == domain
        span = slice(self.offsets[segment], self.offsets[segment + 1])
        predictions = self.predictions[span].cpu().numpy()[selected]
        confidences = self.confidences[span].cpu().numpy()[selected]
        labels = self._get_labels(segment)[selected]
        samples = WeightedSamples(predictions, labels, np.ones(len(labels), int))
        return {
            **compute_metrics(samples, confidences),
            "class_errors": compute_class_errors(*samples, self.num_classes),
            "collapsed": has_collapsed(predictions, labels),
        }

    def compute_run_scores(self, rows: Sequence[Mapping[str, Any]], by_size: bool) -> dict[str, Any]:
        weights = [row["samples"] if by_size else 1 for row in rows]
        labels = np.concatenate([samples.get_targets() for samples in self.segment_samples])
        samples = WeightedSamples(self.predictions.cpu().numpy(), labels, np.ones(len(labels), int))
        return self._average_rows(rows, weights) | compute_pooled_class_scores([samples], self.num_classes)

    def get_arrays(self) -> dict[str, Any]:
        """Return format 1 if all segments hold the same images, and otherwise format 2."""
        outputs = {name: tensor.cpu().numpy() for name, tensor in self.tensors.items()}
        segments = [
            {"labels": samples.get_targets(), **samples.sample_indices._asdict()}
            for samples in self.segment_samples
        ]
        first = segments[0]
        if all(np.array_equal(segment[name], first[name]) for segment in segments for name in first):
            return {name: array.reshape(len(segments), -1) for name, array in outputs.items()} | first
        inputs = {name: np.concatenate([segment[name] for segment in segments]) for name in first}
        return outputs | inputs | {"lengths": np.diff(self.offsets), "format_version": ARRAYS_VERSION}
