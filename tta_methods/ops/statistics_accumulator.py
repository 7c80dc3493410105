"""One-pass computation of `SourceStatistics`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone, BackboneOutput
from tta_methods.models.input_correction import QUANTILE_LEVELS, compute_intensity_quantiles
from tta_methods.models.source_statistics import InputStatistics, SourceStatistics, compute_model_fingerprint
from tta_methods.ops.feature_alignment import compute_channel_moments, find_alignment_layers
from tta_methods.ops.input_alignment import (
    DESCRIPTOR_ROWS,
    MAX_BAND_COUNT,
    compute_image_descriptors,
    count_bands,
)
from tta_methods.ops.moments import RunningMoments
from tta_methods.ops.statistics_collectors import create_collectors

MIN_IMAGE_COUNT = 16
MIN_GROUP_SIZE = 4  # Every stored class mean and centroid averages at least this many images.
RESERVOIR_SIZE = 4096  # Feature vectors that are held in memory for clustering.
MAX_CENTROID_COUNT = 256
KMEANS_ITERATIONS = 10
QUANTILE_RANGE_LEVELS = (0.16, 0.84)  # Over the images; one standard deviation of a normal distribution.
INTENSITY_LEVEL_COUNT = 256
MAX_CLASS_MEAN_COUNT = 2048  # The class means grow with the square of the number of classes.


def get_min_image_count(model: Backbone) -> int:
    """Return the fewest images for the statistics of `model`. A segmenter's quantiles need no covariance."""
    return 1 if model.segments else MIN_IMAGE_COUNT


class InputStatisticsAccumulator:
    """Computes `InputStatistics` from batches of images. It needs no model."""

    def __init__(self) -> None:
        self.image_count = 0
        self._band_count = MAX_BAND_COUNT
        self._sum = self._outer_product_sum = torch.zeros((), dtype=torch.float64)
        self._quantile_histograms = torch.zeros(
            len(QUANTILE_LEVELS), INTENSITY_LEVEL_COUNT, dtype=torch.int64
        )

    def update(self, images: Tensor) -> None:
        """Add `images`, shape `(batch, channels, height, width)`, in [0, 1]."""
        descriptors = compute_image_descriptors(images).flatten(1).cpu().double()
        self._sum = self._sum + descriptors.sum(0)
        self._outer_product_sum = self._outer_product_sum + descriptors.T @ descriptors
        self._band_count = min(self._band_count, count_bands(*images.shape[2:]))
        quantiles = compute_intensity_quantiles(images, is_traceable=False)
        levels = (quantiles.cpu().clamp(0, 1) * (INTENSITY_LEVEL_COUNT - 1)).round().long()
        self._quantile_histograms += F.one_hot(levels, INTENSITY_LEVEL_COUNT).sum(0)
        self.image_count += len(images)

    def compute(self, min_image_count: int = MIN_IMAGE_COUNT) -> InputStatistics:
        """Return the statistics of all images so far, which must be at least `min_image_count`."""
        if self.image_count < min_image_count:
            raise InputError(
                f"Source statistics need at least {min_image_count} images, got {self.image_count}."
            )
        mean = self._sum / self.image_count
        covariance = self._outer_product_sum / self.image_count - mean.outer(mean)
        cumulative = self._quantile_histograms.cumsum(1) / self.image_count
        levels = torch.stack([(cumulative < level).sum(1) for level in QUANTILE_RANGE_LEVELS])
        return InputStatistics(
            mean.float().view(DESCRIPTOR_ROWS, -1),
            covariance.float(),
            self._band_count,
            levels / (INTENSITY_LEVEL_COUNT - 1),
        )


class StatisticsCollector(Protocol):
    """Gathers a method's own statistics during the accumulator's forward passes."""

    def attach(self, model: Backbone) -> AbstractContextManager[Any]:
        """Return a context that hooks `model` for one forward pass."""

    def compute(self) -> dict[str, Tensor]:
        """Return the tensors for `SourceStatistics.extras`."""


class SourceStatisticsAccumulator:
    """Computes `SourceStatistics` in one pass, in memory that does not grow with the number of images.

    Args:
        model: The unadapted model, in evaluation mode.
        collectors: Sources of `SourceStatistics.extras`. By default, those that the baselines need.
    """

    def __init__(self, model: Backbone, collectors: Sequence[StatisticsCollector] | None = None) -> None:
        self.model = model
        self.collectors = create_collectors(model) if collectors is None else collectors
        self._input, self._features = InputStatisticsAccumulator(), RunningMoments()
        self._layers = {} if model.segments else find_alignment_layers(model.network)
        self._layer_sums: dict[str, Tensor] = {}  # Of the first and second moments, weighted by image.
        self._reservoir, self._reservoir_keys = torch.zeros(0), torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)
        self._logit_sums, self._class_counts, self._label_counts = (
            torch.zeros(0),
            torch.zeros(0),
            torch.zeros(0),
        )

    @torch.no_grad()
    def update(self, images: Tensor, labels: Tensor | None = None) -> BackboneOutput | None:
        """Add a batch, and return the model's output for it, or `None` for a segmenter, which is not run.

        Args:
            images: Shape `(batch, channels, height, width)`, in [0, 1], preprocessed as for evaluation.
            labels: Output indices, shape `(batch,)`; negative for no label. A segmenter ignores them.
        """
        images = self.model.convert_channels(images.to(self.model.runtime.device, torch.float32))
        with self.model.runtime.use_full_precision():
            self._input.update(images)
            if self.model.segments:
                return None
            with ExitStack() as hooks:
                for name, layer in self._layers.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(self._add_layer_input, name)))
                for collector in self.collectors:
                    hooks.enter_context(collector.attach(self.model))
                output = self.model(images, tokens=False)
        self._add_features(output.feature.cpu())
        self._add_logits(
            output.logits.cpu(), torch.full((len(images),), -1) if labels is None else labels.cpu()
        )
        return output

    def _add_layer_input(self, name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        mean, variance = compute_channel_moments(inputs[0]).cpu().double()
        sums = len(inputs[0]) * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        self._layer_sums[name] = self._layer_sums.get(name, 0) + sums

    def _add_features(self, features: Tensor) -> None:
        """Keep a uniform sample: the `RESERVOIR_SIZE` features with the largest random keys."""
        self._features.add_rows(features)
        keys = torch.cat([self._reservoir_keys, torch.rand(len(features), generator=self._generator)])
        self._reservoir_keys, indices = keys.topk(min(RESERVOIR_SIZE, len(keys)))
        self._reservoir = torch.cat([self._reservoir, features])[indices]

    def _add_logits(self, logits: Tensor, labels: Tensor) -> None:
        num_classes = logits.shape[1]
        if labels.max() >= num_classes:
            raise InputError(
                f"Source labels must be below num_classes={num_classes}, got {int(labels.max())}."
            )
        if not len(self._class_counts):
            self._class_counts, self._label_counts = torch.zeros(2, num_classes).double()
            self._logit_sums = torch.zeros(
                num_classes * (num_classes <= MAX_CLASS_MEAN_COUNT), num_classes
            ).double()
        classes = torch.where(labels >= 0, labels, logits.argmax(1))
        self._label_counts += labels[labels >= 0].bincount(minlength=num_classes)
        self._class_counts += classes.bincount(minlength=num_classes)
        if len(self._logit_sums):
            self._logit_sums.index_add_(0, classes, logits.double())

    def compute(self) -> SourceStatistics:
        """Return the statistics of all images so far."""
        statistics = SourceStatistics(
            input=self._input.compute(get_min_image_count(self.model)),
            image_count=self._input.image_count,
            model_fingerprint=compute_model_fingerprint(self.model),
        )
        if self.model.segments:
            return statistics
        label_count, (feature_mean, feature_std) = self._label_counts.sum(), self._features.compute_moments()
        class_indices = self.model.class_indices
        return replace(
            statistics,
            class_indices=None if class_indices is None else class_indices.cpu(),
            layer_moments={name: _compute_layer_moments(*sums) for name, sums in self._layer_sums.items()},
            feature_mean=feature_mean,
            feature_std=feature_std,
            centroids=_compute_centroids(F.normalize(self._reservoir, dim=1)),
            class_logit_means=self._compute_class_logit_means() if len(self._logit_sums) else None,
            class_prior=(self._label_counts / label_count).float() if label_count else None,
            extras={
                name: value for collector in self.collectors for name, value in collector.compute().items()
            },
        )

    def _compute_class_logit_means(self) -> Tensor:
        """A class with under `MIN_GROUP_SIZE` images gets the overall mean, plus the mean margin."""
        sums, counts = self._logit_sums, self._class_counts
        margin = (sums.trace() - sums.mean(1).sum()) / counts.sum() / (1 - 1 / len(sums))
        default = sums.sum(0) / counts.sum() + margin * (torch.eye(len(sums)) - counts / counts.sum())
        return torch.where(counts[:, None] >= MIN_GROUP_SIZE, sums / counts[:, None], default).float()


def _compute_layer_moments(weight: Tensor, mean_sum: Tensor, square_sum: Tensor) -> Tensor:
    mean = mean_sum / weight
    return torch.stack([mean, (square_sum / weight - mean.square()).clamp(min=0)]).float()


def _compute_centroids(features: Tensor) -> Tensor:
    """Run spherical k-means on shuffled unit `features`, and drop clusters below `MIN_GROUP_SIZE`."""
    centroids = features[: min(MAX_CENTROID_COUNT, len(features) // (2 * MIN_GROUP_SIZE))]
    for _ in range(KMEANS_ITERATIONS):
        assignments = (features @ centroids.T).argmax(1)
        centroids = F.normalize(torch.zeros_like(centroids).index_add(0, assignments, features), dim=1)
    return centroids[assignments.bincount(minlength=len(centroids)) >= MIN_GROUP_SIZE]
