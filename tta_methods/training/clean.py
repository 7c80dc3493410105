"""Preprocessed clean labeled images: for training, as source data, and to measure forgetting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tta_methods.data.corruptions.imagenet_c import CLEAN
from tta_methods.data.dataset import Domain
from tta_methods.data.labelled import LabelledData
from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.errors import InputError
from tta_methods.models.metadata import ModelMetadata
from tta_methods.runtime.prefetch import convert_to_float_images, prefetch
from tta_methods.tasks.task import TASKS, Task

MAX_PIXEL_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class CleanImages:
    """A sequence of `(image, label)` pairs at the model's input size, with labels in its label space.

    Attributes:
        task: The task, which defines the preprocessing and the labels.
        data: The labeled data, matched to the model's label space.
        metadata: The metadata of the model.
        pixel_cache: The decoded uint8 images by index, or None if caching is disabled.
    """

    task: type[Task]
    data: Any
    metadata: ModelMetadata
    pixel_cache: dict[int, Tensor] | None = field(default=None, repr=False)

    @classmethod
    def from_data(cls, task: type[Task], data: LabelledData, metadata: ModelMetadata) -> "CleanImages":
        """Match `data`, whose labels are for `task`, to the model that `metadata` describes."""
        if task.name != metadata.task:
            expected_labels = TASKS[metadata.task].label_description
            raise InputError(f"The clean images for {metadata.architecture} must have {expected_labels}.")
        return cls(task, data.match_label_space(metadata.label_space), metadata)

    def with_pixel_cache(self) -> "CleanImages":
        """Return a copy that decodes each image only once, if all fit in `MAX_PIXEL_CACHE_BYTES`."""
        byte_count = len(self) * 3 * math.prod(self.metadata.image_size)
        return replace(self, pixel_cache={}) if byte_count <= MAX_PIXEL_CACHE_BYTES else self

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return convert_to_float_images(self._read_images([index]))[0], self._read_targets([index])[0]

    def compute_identity(self) -> tuple:
        """Return the fingerprint of the images and their labels, for hashing."""
        return self.data.compute_fingerprint(), self.data.targets

    def load_batches(
        self, indices: Sequence[Tensor], device: torch.device, workers: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Return `(images, labels)` on `device` for each tensor in `indices`, read by `workers` processes."""
        batches = [batch.tolist() for batch in indices]
        images = map(convert_to_float_images, self._load_pixels(batches, device, workers))
        label_workers = workers if self.task.is_dense else 0
        return zip(images, prefetch(self._read_targets, batches, device, label_workers), strict=True)

    def compute_error(
        self, predict: Callable[[Tensor], Tensor], batch_size: int, device: torch.device, workers: int
    ) -> float:
        """Return the error in percent over all images. For segmentation, it is 100 minus the mIoU.

        Args:
            predict: Maps a batch of images in [0, 1] to logits.
            batch_size: The number of images per call to `predict`.
            device: The device of the images.
            workers: The number of decoding processes.
        """
        samples = SegmentSamples.from_all_images(self.data, Domain(CLEAN, 0))
        scores = self.task.create_scores([samples], self.metadata, device)
        batches = [batch.tolist() for batch in torch.arange(len(self)).split(batch_size)]
        with scores.prefetch_labels(0, workers=0):
            for batch, pixels in zip(
                batches, prefetch(self._read_images, batches, device, workers), strict=True
            ):
                scores.load_labels(len(batch))
                scores.update(0, batch[0], predict(convert_to_float_images(pixels)))
        return scores.compute_segment_scores(0)["error"]

    def _load_pixels(self, batches: list[list[int]], device: torch.device, workers: int) -> Iterator[Tensor]:
        cache = self.pixel_cache
        if cache and len(cache) == len(self):
            yield from (torch.stack([cache[index] for index in batch]).to(device) for batch in batches)
            return
        for batch, pixels in zip(batches, prefetch(self._read_images, batches, device, workers), strict=True):
            if cache is not None:  # copied, because each batch from a worker holds a file descriptor
                cache.update(zip(batch, pixels.to("cpu", copy=True), strict=True))
            yield pixels

    def _read_images(self, indices: list[int]) -> Tensor:
        images = [self.task.preprocess_image(self.data.read(index), self.metadata) for index in indices]
        return torch.from_numpy(np.array(images))

    def _read_targets(self, indices: list[int]) -> Tensor:
        return self.task.get_targets(self.data, indices, self.metadata)
