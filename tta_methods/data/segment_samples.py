"""The samples of one segment of a stream, in the order in which a method receives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tta_methods.data.dataset import Domain


class SampleIndices(NamedTuple):
    """Two integer arrays of shape `(num_samples,)`.

    Attributes:
        domains: For each sample, the index of its domain within the segment.
        images: For each sample, the index of its image within that domain.
    """

    domains: np.ndarray
    images: np.ndarray


@dataclass(frozen=True)
class SegmentSamples:
    """One pass over the images of one or more domains.

    Attributes:
        domains: The domains of the segment.
        images: The `LabelledData` of each domain.
        sample_indices: The order of the samples.
    """

    domains: Sequence[Domain]
    images: Sequence[Any]
    sample_indices: SampleIndices

    @classmethod
    def from_all_images(cls, images: Any, domain: Domain) -> "SegmentSamples":
        """Return a segment with all `images` of one `domain`, in their order."""
        return cls([domain], [images], SampleIndices(np.zeros(len(images), int), np.arange(len(images))))

    def __len__(self) -> int:
        return len(self.sample_indices.images)

    def get_sample_source(self, index: int) -> tuple[Any, int]:
        """Return the `LabelledData` that contains the sample at `index`, and the image's index in it."""
        return self.images[self.sample_indices.domains[index]], self.sample_indices.images[index]

    def get_targets(self) -> np.ndarray:
        """Return each sample's label as an output index of the model, shape `(num_samples,)`."""
        offsets = np.cumsum([0, *map(len, self.images)])
        targets = np.concatenate([images.targets for images in self.images])
        return targets[offsets[self.sample_indices.domains] + self.sample_indices.images]
