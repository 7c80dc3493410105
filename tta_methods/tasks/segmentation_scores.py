"""Segmentation scores, accumulated over all labeled pixels at the resolution of the label maps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tta_methods.data.images import stretch_image
from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.data.segmentation_dataset import resize_label_map
from tta_methods.metrics import (
    CALIBRATION_BINS,
    compute_class_errors,
    compute_class_ious,
    compute_mean_iou,
    compute_metrics,
    compute_pixel_error,
    compute_pooled_class_scores,
    convert_confusion_to_samples,
    has_segmentation_collapsed,
)
from tta_methods.ops.label_maps import compute_label_map
from tta_methods.runtime.prefetch import prefetch
from tta_methods.tasks.scores import Scores

MAX_EXAMPLES = 8
MAX_EXAMPLE_SIDE = 384
# The statistics of each calibration bin.
INCORRECT_COUNT, CORRECT_COUNT, CONFIDENCE_SUM = BIN_STATISTICS = range(3)

SamplePosition = tuple[int, int]  # the index of a segment, and of an image in it


def update_confusion_matrix(confusion: Tensor, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Add the pixels of one image to `confusion`, in place.

    Args:
        confusion: Counts by label and prediction, shape (C, C + 1). The last column is for non-finite logits.
        logits: Shape (C, h, w).
        labels: Shape (H, W). Negative labels are ignored.

    Returns:
        The confidences and the predictions, both of shape (H, W).
    """
    confidences, predictions = compute_label_map(logits, labels.shape)
    predictions = predictions.masked_fill(confidences.isnan(), len(confusion))
    cells = predictions.add(labels.clamp(min=0).long(), alpha=confusion.shape[1])
    confusion.view(-1).scatter_add_(0, cells.flatten(), (labels >= 0).flatten().to(torch.long))
    return confidences, predictions


class SegmentationScores(Scores):
    """Stores a confusion matrix and calibration bins per segment and domain, and a few example predictions.

    Args:
        segment_samples: The samples of each segment, in stream order.
        device: The device of the logits.
        num_classes: The number of classes.
        image_size: The model's input height and width.
    """

    def __init__(
        self,
        segment_samples: Sequence[SegmentSamples],
        device: torch.device,
        num_classes: int,
        image_size: Sequence[int],
    ) -> None:
        super().__init__(segment_samples, device, num_classes)
        shape = (len(segment_samples), len(segment_samples[0].domains))
        self.confusion = torch.zeros(*shape, num_classes, num_classes + 1, dtype=torch.long, device=device)
        self.calibration = torch.zeros(
            *shape, CALIBRATION_BINS + 1, len(BIN_STATISTICS), dtype=torch.float64, device=device
        )
        self.examples = _select_examples(segment_samples)
        scale = min(1, MAX_EXAMPLE_SIDE / max(image_size))
        self.example_size = [max(1, round(side * scale)) for side in image_size]
        self.example_predictions = torch.zeros(
            len(self.examples), *self.example_size, dtype=torch.int16, device=device
        )
        self.tensors = {
            "confusion": self.confusion,
            "calibration": self.calibration,
            "shown": self.example_predictions,
        }

    @contextmanager
    def prefetch_labels(self, start: int, workers: int) -> Iterator[None]:
        positions = (
            (segment, index)
            for segment, samples in enumerate(self.segment_samples)
            for index in range(len(samples))
        )
        read = partial(_read_label_map, self.segment_samples)
        with closing(prefetch(read, islice(positions, start, None), self.device, workers)) as label_maps:
            self._label_maps = label_maps
            yield

    def load_labels(self, count: int) -> None:
        self._batch_labels = list(islice(self._label_maps, count))

    def update(self, segment: int, start: int, logits: Tensor) -> None:
        for index, (image_logits, labels) in enumerate(zip(logits, self._batch_labels, strict=True), start):
            domain = self.segment_samples[segment].sample_indices.domains[index]
            confusion = self.confusion[segment, domain]
            confidences, predictions = update_confusion_matrix(confusion, image_logits, labels)
            _update_calibration_bins(self.calibration[segment, domain], predictions, labels, confidences)
            if (segment, index) in self.examples:
                _, example = compute_label_map(image_logits, self.example_size)
                self.example_predictions[list(self.examples).index((segment, index))] = example

    def compute_error(self, segment: int, count: int) -> float:
        confusion = self.confusion[segment].sum(0).cpu().numpy()
        return 100 - compute_mean_iou(confusion, self._get_unscored_classes(segment))

    def format_score(self, segment: int, count: int) -> str:
        return f"mIoU {100 - self.compute_error(segment, count):.2f} %"

    def compute_segment_scores(self, segment: int, domain: int | None = None) -> dict[str, Any]:
        domains = slice(None) if domain is None else slice(domain, domain + 1)
        confusion = self.confusion[segment, domains].sum(0).cpu().numpy()
        bins = self.calibration[segment, domains].sum(0).cpu().numpy()
        unscored = self._get_unscored_classes(segment)
        miou = compute_mean_iou(confusion, unscored)
        calibration_gap = np.abs(bins[:, CONFIDENCE_SUM] - bins[:, CORRECT_COUNT]).sum()
        samples = convert_confusion_to_samples(confusion, unscored)
        return {
            **compute_metrics(samples),
            "class_errors": compute_class_errors(*samples, self.num_classes),
            "error": 100 - miou,
            "miou": miou,
            "iou": [None if np.isnan(iou) else float(iou) for iou in compute_class_ious(confusion, unscored)],
            "pixel_error": compute_pixel_error(confusion),
            "calibration_error": 100 * float(calibration_gap / max(confusion.sum(), 1)),
            "collapsed": has_segmentation_collapsed(confusion),
        }

    def compute_run_scores(self, rows: Sequence[Mapping[str, Any]], by_size: bool) -> dict[str, Any]:
        """Return unweighted means of `rows`, whatever `by_size` is."""
        samples = [
            convert_confusion_to_samples(confusion, self._get_unscored_classes(segment))
            for segment, confusion in enumerate(self.confusion.sum(1).cpu().numpy())
        ]
        return {
            **self._average_rows(rows, [1] * len(rows)),
            "mean_iou": fmean(row["miou"] for row in rows),
            **compute_pooled_class_scores(samples, self.num_classes),
        }

    def get_arrays(self) -> dict[str, Any]:
        return {"confusion": self.confusion.cpu().numpy(), "calibration": self.calibration.cpu().numpy()}

    def get_image_arrays(self) -> dict[str, Any]:
        images, labels = [], []
        for segment, sample_index in self.examples:
            dataset, index = self.segment_samples[segment].get_sample_source(sample_index)
            images.append(np.asarray(stretch_image(dataset.read(index), self.example_size)))
            labels.append(resize_label_map(dataset.read_map(index), self.example_size))
        return {
            "shown_domains": np.array(list(self.examples.values())),
            "shown_images": np.stack(images),
            "shown_labels": np.stack(labels).astype(np.int16),
            "shown_predictions": self.example_predictions.cpu().numpy(),
        }

    def _get_unscored_classes(self, segment: int) -> list[int]:
        dataset, _ = self.segment_samples[segment].get_sample_source(0)
        return dataset.unscored_outputs


def _update_calibration_bins(bins: Tensor, predictions: Tensor, labels: Tensor, confidences: Tensor) -> None:
    confidences = confidences.nan_to_num().flatten().double()
    is_labeled = (labels >= 0).flatten()
    offsets = len(BIN_STATISTICS) * (confidences * CALIBRATION_BINS).ceil().long()
    bins.view(-1).scatter_add_(0, offsets + (predictions == labels).flatten(), is_labeled.double())
    bins.view(-1).scatter_add_(0, offsets + CONFIDENCE_SUM, confidences * is_labeled)


def _read_label_map(segment_samples: Sequence[SegmentSamples], position: SamplePosition) -> Tensor:
    segment, sample_index = position
    dataset, index = segment_samples[segment].get_sample_source(sample_index)
    return torch.from_numpy(dataset.read_map(index))


def _select_examples(segment_samples: Sequence[SegmentSamples]) -> dict[SamplePosition, str]:
    """Map the middle image of each domain's last segment to the domain's name, for the first few domains."""
    last_occurrences = {
        domain.corruption: (segment, domain_index)
        for segment, samples in enumerate(segment_samples)
        for domain_index, domain in enumerate(samples.domains)
    }
    examples = {}
    for name, (segment, domain_index) in last_occurrences.items():
        indices = np.flatnonzero(segment_samples[segment].sample_indices.domains == domain_index)
        if len(indices):
            examples[segment, int(indices[len(indices) // 2])] = name
    return dict(islice(examples.items(), MAX_EXAMPLES))
