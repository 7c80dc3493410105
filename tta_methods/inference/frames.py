"""Frame sources for `adapt` and `check`, the directory source, and batching."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tta_methods.console import logger
from tta_methods.data.class_directories import DirectoryListing, get_natural_sort_key, log_skipped_files
from tta_methods.data.classes import match_classes
from tta_methods.data.decoding import UnreadableImageError, read_image
from tta_methods.engine.loop import Batch
from tta_methods.errors import InputError
from tta_methods.io.files import hash_file, hash_to_int64
from tta_methods.label_space import LabelSpace
from tta_methods.models.metadata import ModelMetadata
from tta_methods.runtime.prefetch import convert_to_float_images, read_ahead
from tta_methods.tasks.task import Task

IMAGES_PER_READ = 8
MIN_RESIZE_FACTOR = 2  # Fast decoding leaves at least this downscaling to the model's preprocessing.


class FrameVersion(NamedTuple):
    """Identifies a frame's content. While `file_signature` is unchanged, the file is not hashed again."""

    content_hash: int = 0
    file_signature: int = 0


UNKNOWN_VERSION = FrameVersion()


class Frame(NamedTuple):
    """One image of a stream.

    Attributes:
        name: The path relative to the input directory, or the frame's index in a video.
        version: The version that was read.
        pixels: A uint8 array of shape `(H, W, 3)` at the model's input size, or `None` if unreadable.
            An `ImageTransform` may give float32 on the same scale.
        original: For segmentation, the image before preprocessing.
        error: The reason why the image is unreadable, or an empty string.
    """

    name: str
    version: FrameVersion
    pixels: np.ndarray | None
    original: Image.Image | None = None
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class FrameBatch(Batch):
    """A batch with its `frames` in stream order. `images` holds only the readable ones."""

    frames: Sequence[Frame]

    @property
    def readable_frames(self) -> list[Frame]:
        """The frames that correspond to `images`."""
        return [frame for frame in self.frames if not frame.error]

    @property
    def unreadable_frames(self) -> list[Frame]:
        """The frames that have an error."""
        return [frame for frame in self.frames if frame.error]


@dataclass(frozen=True)
class FrameReader:
    """Decodes and preprocesses images for a model.

    Attributes:
        task: The model's task.
        metadata: The model's preprocessing metadata.
        num_workers: Processes that decode a directory's images.
        white_level: The pixel value that maps to white in images with more than 8 bits.
        fast_decode: Whether a large image is reduced by an integer factor before preprocessing.
    """

    task: type[Task]
    metadata: ModelMetadata
    num_workers: int
    white_level: float | None
    fast_decode: bool = False

    @property
    def min_decode_side(self) -> int:
        """The shortest side that fast decoding may produce, or 0 if a label map or a transform forbids it."""
        if not self.fast_decode or self.task.is_dense or self.metadata.transform:
            return 0
        return math.ceil(MIN_RESIZE_FACTOR * max(self.metadata.image_size) / self.metadata.crop_pct)

    @property
    def images_per_read(self) -> int:
        """Images per worker job: 1 for segmentation, whose frames retain the possibly large original."""
        return 1 if self.task.is_dense else IMAGES_PER_READ

    def read_image(self, file: Path | bytes) -> Image.Image:
        """Decode `file`, a path or a file's bytes, to an RGB image."""
        return read_image(file, self.white_level, self.min_decode_side)

    def get_reduction_factor(self, width: int, height: int) -> int:
        """Return the integer factor by which an image of `width` and `height` may be reduced."""
        return max(1, min(width, height) // self.min_decode_side) if self.min_decode_side else 1

    def create_frame(
        self, image: Image.Image, name: str = "", version: FrameVersion = UNKNOWN_VERSION
    ) -> Frame:
        """Preprocess the RGB `image`, and return it as a frame with `name` and `version`."""
        if (factor := self.get_reduction_factor(*image.size)) > 1:
            image = image.reduce(factor)
        pixels = np.asarray(self.task.preprocess_image(image, self.metadata))
        return Frame(name, version, pixels, image if self.task.is_dense else None)


class FrameSource(ABC):
    """An ordered stream of `frame_count` named frames, read from `path`."""

    path: Path
    frame_count: int

    @abstractmethod
    def __contains__(self, name: object) -> bool: ...

    def has_name_prefix(self, prefix: str) -> bool:
        """Return whether a frame's name starts with `prefix`."""
        return prefix in self

    def shuffle_class_directories(self, label_space: LabelSpace) -> bool:
        """Interleave directories named after classes of `label_space`, and return whether there were any."""
        return False

    @abstractmethod
    def get_version(self, name: str, previous: FrameVersion = UNKNOWN_VERSION) -> FrameVersion:
        """Return the version of the frame `name`. If unchanged, it has the content hash of `previous`."""

    @abstractmethod
    def get_modification_time(self, name: str) -> int:
        """Return the modification time of the frame `name`, in nanoseconds."""

    @abstractmethod
    def read_frames(self, skipped_names: Container[str], reader: FrameReader) -> Generator[Frame, None, None]:
        """Yield, in order, the frames whose names are not in `skipped_names`, as `reader` prepares them."""


class DirectoryFrames(FrameSource):
    """Every image below the directory `path`, in natural order of the relative paths."""

    def __init__(self, path: Path) -> None:
        listing = DirectoryListing.from_directory(path)
        log_skipped_files(path, listing.other_files)
        self.path = path
        self.set_names(sorted(listing.images + listing.unsupported_images, key=get_natural_sort_key))
        if not self.names:
            raise InputError(f"No images in {path}.")

    def set_names(self, names: Iterable[str]) -> None:
        """Restrict the stream to `names`, in that order."""
        self.names = dict.fromkeys(names)  # an ordered set
        self.frame_count = len(self.names)

    def shuffle_class_directories(self, label_space: LabelSpace) -> bool:
        # Sorted by name, the stream has one class at a time, so no window has the overall class prior.
        directories = {name: PurePosixPath(name).parent for name in self.names}
        directory_names = sorted({directory.name for directory in directories.values()})
        if len(directory_names) < 2:
            return False
        try:
            match_classes(directory_names, label_space)
        except InputError:
            return False
        logger.info("The directories are named after classes, so their images are read in a shuffled order.")

        def get_sort_key(name: str) -> tuple:
            return get_natural_sort_key(str(directories[name].parent)), hash_to_int64(name)

        self.set_names(sorted(directories, key=get_sort_key))
        return True

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def has_name_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.names)

    def get_version(self, name: str, previous: FrameVersion = UNKNOWN_VERSION) -> FrameVersion:
        return _get_file_version(self.path / name, previous)

    def get_modification_time(self, name: str) -> int:
        return (self.path / name).lstat().st_mtime_ns

    def read_frames(self, skipped_names: Container[str], reader: FrameReader) -> Generator[Frame, None, None]:
        names = [name for name in self.names if name not in skipped_names]
        chunk_size = reader.images_per_read
        chunks = [names[start : start + chunk_size] for start in range(0, len(names), chunk_size)]
        num_workers = min(reader.num_workers, len(chunks))
        with closing(read_ahead(partial(_read_files, self.path, reader), chunks, num_workers)) as results:
            for frames in results:
                yield from frames


def collate_frames(frames: Sequence[Any], device: torch.device) -> Tensor:
    """Return the readable `frames` as float images of shape `(N, 3, H, W)` in [0, 1], on `device`."""
    pixels = torch.from_numpy(np.stack([frame.pixels for frame in frames]))
    return convert_to_float_images(pixels.to(device))


def batch_frames(frames: Iterable[Frame], batch_size: int, device: torch.device) -> Iterator[FrameBatch]:
    """Group `frames` into batches on `device`.

    Only readable frames count toward `batch_size`, so a corrupt file changes no other prediction.
    """
    pending: list[Frame] = []
    readable_count = 0
    for frame in frames:
        pending.append(frame)
        if not frame.error:
            readable_count += 1
        if readable_count in (0, batch_size):
            yield _create_batch(pending, device)
            pending = []
            readable_count = 0
    if pending:
        yield _create_batch(pending, device)


def _create_batch(frames: list[Frame], device: torch.device) -> FrameBatch:
    readable = [frame for frame in frames if not frame.error]
    return FrameBatch(
        images=collate_frames(readable, device) if readable else None, size=len(frames), frames=frames
    )


def _get_file_version(path: Path, previous: FrameVersion = UNKNOWN_VERSION) -> FrameVersion:
    with suppress(OSError):
        status = path.stat()
        signature = hash_to_int64(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        if path.is_file():
            if signature == previous.file_signature:
                return previous
            return FrameVersion(hash_to_int64(hash_file(path)), signature)
    return UNKNOWN_VERSION


def _read_files(directory: Path, reader: FrameReader, names: list[str]) -> list[Frame]:
    frames = []
    for name in names:
        version = _get_file_version(directory / name)  # before decoding, so that a later edit is detected
        try:
            frames.append(reader.create_frame(reader.read_image(directory / name), name, version))
        except UnreadableImageError as error:
            frames.append(Frame(name, version, None, error=error.reason))
    return frames
