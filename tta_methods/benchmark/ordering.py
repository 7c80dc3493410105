"""The order of the images within a segment. It is equal for all segments with the same labels."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tta_methods.config.schema import Config
from tta_methods.data.dataset import Domain
from tta_methods.data.label_shift import LabelShift, apply_label_shift
from tta_methods.data.segment_samples import SampleIndices, SegmentSamples
from tta_methods.errors import InputError
from tta_methods.protocols.base import Segment

ALL_SAMPLES = -1
NO_LABEL_SHIFT: LabelShift = "as_given"
MIN_DIRICHLET_CHUNK_SIZE = 10
MAX_DIRICHLET_ATTEMPTS = 200


@dataclass(frozen=True)
class Ordering:
    """Selects and orders the images of a segment.

    Attributes:
        shuffle: Whether to shuffle them.
        max_samples: How many to draw at most, or `ALL_SAMPLES`.
        by_label: Whether the order depends on the labels.
        concentration: The Dirichlet concentration of the order by label; 0 sorts by label.
        label_shift: The class distribution and order to simulate.
    """

    shuffle: bool
    max_samples: int
    by_label: bool
    concentration: float
    label_shift: LabelShift = NO_LABEL_SHIFT

    @classmethod
    def from_config(cls, cfg: Config) -> Self:
        """Return the ordering of `cfg`. Raise `InputError` if its keys conflict."""
        by_label = cfg.protocol.orders_by_label
        max_samples = cfg.corruption.sample
        label_shift = cfg.corruption.situation
        if label_shift == NO_LABEL_SHIFT:
            shuffle = cfg.corruption.shuffle or cfg.protocol.shuffles or max_samples != ALL_SAMPLES
            return cls(shuffle, max_samples, by_label, cfg.test.delta_dirichlet if by_label else 0.0)
        if by_label or cfg.task.is_dense:
            conflict = (
                f"SETTING {cfg.setting} does that too" if by_label else "a segmenter's images have none"
            )
            raise InputError(f"CORRUPTION.SITUATION arranges the images by their class, but {conflict}.")
        return cls(True, max_samples, by_label=True, concentration=0.0, label_shift=label_shift)

    @property
    def uses_seed(self) -> bool:
        """Whether the order depends on `RNG_SEED`."""
        return self.shuffle or bool(self.concentration)

    def to_dict(self) -> dict[str, Any]:
        """Return the `ordering` entry of a result's protocol. It is hashed into the protocol's name."""
        fields: dict[str, Any] = {
            "shuffle": self.shuffle,
            "sample": self.max_samples,
            "by_label": self.by_label,
            "concentration": self.concentration,
        }
        if self.label_shift != NO_LABEL_SHIFT:
            fields["situation"] = self.label_shift
        return fields

    def order_segments(
        self, segments: Sequence[Segment], data_by_domain: Mapping[Domain, Any], seed: int
    ) -> list[SegmentSamples]:
        """Return the images of each of `segments`, taken from `data_by_domain` and ordered with `seed`.

        Segments with the same labels share their index arrays, so memory does not grow with the rounds.
        """
        indices_by_key: dict[tuple[int, ...], SampleIndices] = {}
        segment_samples = []
        for segment in segments:
            datasets = [data_by_domain[domain] for domain in segment.domains]
            key = tuple(id(data.labels) if self.by_label else len(data) for data in datasets)
            if key not in indices_by_key:
                indices_by_key[key] = self._compute_sample_indices(datasets, seed)
            segment_samples.append(SegmentSamples(segment.domains, datasets, indices_by_key[key]))
        return segment_samples

    def compute_order(self, labels: np.ndarray, seed: int) -> np.ndarray:
        """Return indices into `labels`. The generators are Döbler et al.'s, so a `seed` gives their order."""
        if self.label_shift != NO_LABEL_SHIFT:
            count = len(labels) if self.max_samples == ALL_SAMPLES else self.max_samples
            return apply_label_shift(self.label_shift, labels, count, seed)
        indices = list(range(len(labels)))
        generator = random.Random(seed)
        if self.shuffle:
            generator.shuffle(indices)
        if self.max_samples != ALL_SAMPLES:
            indices = generator.sample(indices, min(self.max_samples, len(indices)))
        order = np.array(indices)
        if self.concentration:
            return order[
                _sample_dirichlet_order(labels[order], self.concentration, np.random.RandomState(seed))
            ]
        return order[labels[order].argsort(kind="stable")] if self.by_label else order

    def _compute_sample_indices(self, datasets: Sequence[Any], seed: int) -> SampleIndices:
        sizes = [len(data) for data in datasets]
        labels = (
            np.concatenate([data.targets for data in datasets]) if self.by_label else np.zeros(sum(sizes))
        )
        order = self.compute_order(labels, seed)
        domain_indices = np.repeat(np.arange(len(datasets)), sizes)
        image_indices = np.concatenate([np.arange(size) for size in sizes])
        return SampleIndices(domain_indices[order], image_indices[order])


def _sample_dirichlet_order(
    labels: np.ndarray, concentration: float, generator: np.random.RandomState
) -> np.ndarray:
    """Distribute each class over as many chunks as there are classes (Gong et al., 2022)."""
    classes = np.unique(labels, return_inverse=True)[1]
    num_classes = classes.max() + 1
    is_feasible = len(labels) >= MIN_DIRICHLET_CHUNK_SIZE * num_classes
    for _ in range(MAX_DIRICHLET_ATTEMPTS if is_feasible else 0):
        chunk_indices = np.empty_like(classes)
        ranks_in_class = np.empty_like(classes)
        chunk_sizes = np.zeros(num_classes, int)
        for label in range(num_classes):
            members = generator.permutation(np.flatnonzero(classes == label))
            proportions = np.nan_to_num(generator.dirichlet(np.full(num_classes, concentration)))
            proportions *= chunk_sizes < len(labels) / num_classes
            if not proportions.any():  # a tiny concentration underflows, or puts all mass on full chunks
                proportions[chunk_sizes.argmin()] = 1
            boundaries = (np.cumsum(proportions / proportions.sum()) * len(members)).astype(int)[:-1]
            ranks_in_class[members] = np.arange(len(members))
            chunk_indices[members] = boundaries.searchsorted(ranks_in_class[members], side="right")
            chunk_sizes += np.bincount(chunk_indices[members], minlength=num_classes)
        if chunk_sizes.min() >= MIN_DIRICHLET_CHUNK_SIZE:
            class_ranks = np.array([generator.permutation(num_classes).argsort() for _ in range(num_classes)])
            return np.lexsort((ranks_in_class, class_ranks[chunk_indices, classes], chunk_indices))
    raise InputError(
        f"TEST.DELTA_DIRICHLET {concentration} cannot spread {len(labels)} images of {num_classes} classes "
        f"over {num_classes} chunks of at least {MIN_DIRICHLET_CHUNK_SIZE}. "
        "Use more images, a larger value, or 0 to sort."
    )
