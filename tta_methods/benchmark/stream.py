"""The labeled stream of a benchmark, decoded ahead of the method."""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tta_methods.benchmark.preprocessing import Preprocessing
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import LabelledData
from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.engine.loop import Batch
from tta_methods.errors import InputError
from tta_methods.io.files import hash_values
from tta_methods.protocols.base import Segment
from tta_methods.runtime.prefetch import prefetch

MIN_CHUNK_SIZE = 32
CHUNKS_PER_WORKER = 2


@dataclass(frozen=True, kw_only=True)
class SegmentBatch(Batch):
    """A batch with its position in a `Stream`.

    Attributes:
        segment: The segment that contains it.
        segment_index: The index of that segment.
        start: The index of its first image in the segment.
        stream_position: The number of images in the stream up to and including this batch.
        is_segment_end: Whether it is the last batch of the segment.
    """

    segment: Segment
    segment_index: int
    start: int
    stream_position: int
    is_segment_end: bool

    @property
    def stop(self) -> int:
        """The number of images in the segment up to and including this batch."""
        return self.start + self.size


@dataclass(frozen=True)
class Stream:
    """A sequence of segments. No batch spans two, and a partial last batch is not dropped.

    A position is a number of images from the start of the stream.

    Attributes:
        segments: The plan.
        segment_samples: The ordered images of each segment.
        batch_size: Images per batch.
        preprocessing: Converts decoded images to model inputs.
    """

    segments: Sequence[Segment]
    segment_samples: Sequence[SegmentSamples]
    batch_size: int
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return self._segment_starts[-1]

    @property
    def chunk_size(self) -> int:
        """Images per worker task, in whole batches. A task per small batch costs more than a fast step."""
        if self.preprocessing.kind == "whole":  # segmentation inputs are large
            return self.batch_size
        return self.batch_size * max(1, MIN_CHUNK_SIZE // self.batch_size)

    def get_prefetch_size(self, num_workers: int) -> int:
        """Return how many images `num_workers` may decode before the first is requested."""
        return CHUNKS_PER_WORKER * num_workers * self.chunk_size

    def locate_position(self, position: int) -> tuple[int, int]:
        """Return `(segment_index, index in the segment)` of the image at `position`."""
        segment_index = bisect_right(self._segment_starts, position) - 1
        return segment_index, position - self._segment_starts[segment_index]

    def load_images(
        self, device: torch.device, num_workers: int, position: int = 0
    ) -> Generator[Tensor, None, None]:
        """Yield float batches of shape `(N, 3, H, W)` on `device` from `position` on, using `num_workers`.

        Images are transferred as uint8, before any upsampling.
        """
        for pixels in self.load_pixels(self._iterate_chunks(position), device, num_workers):
            yield from self.preprocessing.apply_on_device(pixels).split(self.batch_size)

    def load_pixels(
        self, chunks: Iterator[tuple[int, int]], device: torch.device, num_workers: int
    ) -> Generator[Tensor, None, None]:
        """Yield uint8 images on `device` for each `(segment_index, start)` of `chunks`, by `num_workers`."""
        return prefetch(self._read_chunk, chunks, device, num_workers)

    def annotate_batches(
        self, image_batches: Iterator[Tensor], position: int = 0, stop_position: int | None = None
    ) -> Iterator[SegmentBatch]:
        """Yield `image_batches` with their segments, from `position` to `stop_position` or the end."""
        while position < (len(self) if stop_position is None else stop_position):
            segment_index, start = self.locate_position(position)
            segment = self.segments[segment_index]
            images = next(image_batches)
            position += len(images)
            yield SegmentBatch(
                images=images,
                size=len(images),
                reset=segment.reset and start == 0,
                segment=segment,
                segment_index=segment_index,
                start=start,
                stream_position=position,
                is_segment_end=position == self._segment_starts[segment_index + 1],
            )

    def read_pixels(self, segment_index: int, start: int, count: int) -> Tensor:
        """Return up to `count` images from `start` in segment `segment_index`, as uint8 `(N, H, W, 3)`."""
        samples = self.segment_samples[segment_index]
        sources = map(samples.get_sample_source, range(len(samples))[start : start + count])
        images = [np.asarray(self.preprocessing.apply_on_host(data.read(index))) for data, index in sources]
        if len(sizes := {image.shape[1::-1] for image in images}) > 1:
            raise InputError(
                f"The images of a published data set must all have one size; got {sorted(sizes)}."
            )
        return torch.from_numpy(np.stack(images))

    def compute_fingerprint(self, position: int) -> str:
        """Return a hash of the images before `position`."""
        return hash_values(
            [data.compute_fingerprint(indices) for data, indices in self._iterate_domains(position)]
        )

    def list_image_files(self, position: int) -> set[Path]:
        """Return the files of the images before `position`, except multi-image arrays and archives."""
        files: set[Path] = set()
        for data, indices in self._iterate_domains(position):
            if isinstance(data.images, ImageFiles):
                subsets = [data] if indices is None else (data.select_range(index, 1) for index in indices)
                files.update(path for subset in subsets for path in subset.list_files())
        return files

    def _iterate_chunks(self, position: int) -> Iterator[tuple[int, int]]:
        first_segment, offset = self.locate_position(position)
        for index in range(first_segment, len(self.segment_samples)):
            first_start = offset if index == first_segment else 0
            for start in range(first_start, len(self.segment_samples[index]), self.chunk_size):
                yield index, start

    def _read_chunk(self, location: tuple[int, int]) -> Tensor:
        return self.read_pixels(*location, self.chunk_size)

    def _iterate_domains(self, position: int) -> Iterator[tuple[LabelledData, np.ndarray | None]]:
        """Yield each domain before `position` with the indices of its images there, or `None` for all."""
        segment_index, offset = self.locate_position(position)
        completed = self.segment_samples[:segment_index]
        for data in {id(data): data for samples in completed for data in samples.images}.values():
            yield data, None
        if offset:
            samples = self.segment_samples[segment_index]
            domains, indices = (array[:offset] for array in samples.sample_indices)
            for domain in np.unique(domains):
                yield samples.images[domain], indices[domains == domain]

    @cached_property
    def _segment_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.segment_samples))]
