"""A video as a frame source. Each frame is named by its zero-based index."""

import hashlib
import statistics
from bisect import bisect_left
from collections.abc import Container, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tta_methods.console import logger
from tta_methods.data.decoding import convert_to_8bit, convert_to_rgb
from tta_methods.data.hdr import HDR_TRANSFERS, convert_hdr_to_srgb
from tta_methods.errors import InputError, format_truncated_list, require_extra
from tta_methods.inference.frames import (
    UNKNOWN_VERSION,
    DirectoryFrames,
    Frame,
    FrameReader,
    FrameSource,
    FrameVersion,
)
from tta_methods.io.files import hash_to_int64
from tta_methods.runtime.prefetch import prefetch_in_thread

# By the signs of the elements a, b, c and d of a display matrix.
DISPLAY_TRANSPOSITIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
MAX_SAMPLE_ASPECT_RATIO = 4
MAX_REGULAR_GAP_RATIO = 1.5  # A longer timestamp gap, relative to the median, contains a lost frame.
HASH_CHUNK_BYTES = 2**20
MICROSECONDS_PER_SECOND = 1e6


class VideoFrames(FrameSource):
    """The frames of the video file `path`.

    A frame's version is the file's size and the hash of that many bytes, so it stays valid when a recording
    is appended to.
    """

    def __init__(self, path: Path) -> None:
        require_extra("av", "video", "Reading a video")
        import av

        self.path = path
        self._file_size = path.stat().st_size
        self._get_prefix_hash = cache(self._hash_prefix)
        try:
            self._index_packets()
        except (av.FFmpegError, IndexError) as error:
            raise InputError(f"{path} is not a video that can be read: {error}") from error

    def __contains__(self, name: object) -> bool:
        return str(name).isdecimal()

    def get_version(self, name: str, previous: FrameVersion = UNKNOWN_VERSION) -> FrameVersion:
        previous_size = previous.file_signature
        if previous_size and self._get_prefix_hash(previous_size) == previous.content_hash:
            return previous
        return FrameVersion(self._get_prefix_hash(self._file_size), self._file_size)

    def get_modification_time(self, name: str) -> int:
        return self.path.stat().st_mtime_ns

    def read_frames(self, skipped_names: Container[str], reader: FrameReader) -> Generator[Frame, None, None]:
        decoded = self._decode_frames(skipped_names, reader)
        with closing(prefetch_in_thread(decoded, 2 * reader.images_per_read)) as results:
            for frames in results:
                yield from frames

    def _decode_frames(
        self, skipped_names: Container[str], reader: FrameReader
    ) -> Generator[list[Frame], None, None]:
        """A skipped frame yields an empty list, so that a long run of them can be interrupted."""
        version = self.get_version("")
        index = -1
        decoded_indices = set()
        with self._open_container() as (container, stream):
            # Frame threading drops intact frames next to a corrupt one.
            stream.codec_context.thread_type = "SLICE" if self._is_damaged else "AUTO"
            for frame in _decode_stream(container, stream):
                index = self._get_frame_index(frame.pts, index)
                if index not in decoded_indices and str(index) not in skipped_names:
                    try:
                        image = _convert_to_display_image(frame, stream, reader)
                    except ValueError as error:
                        raise InputError(f"Cannot read frame {index} of {self.path}: {error}") from error
                    yield [reader.create_frame(image, str(index), version)]
                else:
                    yield []
                decoded_indices.add(index)
        self._report_lost_frames(decoded_indices)

    def _index_packets(self) -> None:
        """Derive each frame's index from the packets' timestamps, without decoding."""
        with _capture_ffmpeg_errors() as errors, self._open_container() as (container, stream):
            packets = [
                (packet.pts, packet.is_corrupt, packet.is_discard)
                for packet in _demux_packets(container, stream)
                if packet.size
            ]
            declared_count = stream.frames - sum(is_discarded for *_, is_discarded in packets)
            duration = _get_declared_duration(container, stream)
        timestamps = [timestamp for timestamp, _, is_discarded in packets if not is_discarded]
        has_corrupt_packet = any(is_corrupt for _, is_corrupt, _ in packets)
        self._is_damaged = bool(errors) or len(timestamps) < declared_count or has_corrupt_packet
        has_unique_timestamps = None not in timestamps and len(set(timestamps)) == len(timestamps)
        self._timestamps = sorted(timestamps) if has_unique_timestamps else []
        self._frame_indices = list(range(len(timestamps)))
        self.frame_count = max(len(timestamps), declared_count)
        # A gap is a change of frame rate in an intact file, and lost frames in a damaged one.
        if self._is_damaged and len(self._timestamps) > 1 and len(timestamps) != declared_count:
            gaps = [later - earlier for earlier, later in pairwise(self._timestamps)]
            max_regular_gap = MAX_REGULAR_GAP_RATIO * statistics.median(gaps)
            period = statistics.fmean(gap for gap in gaps if gap < max_regular_gap)
            self._frame_indices = [0, *np.cumsum([max(1, round(gap / period)) for gap in gaps]).tolist()]
            expected_count = declared_count if declared_count > 0 else round(duration / period)
            self.frame_count = max(self._frame_indices[-1] + 1, expected_count)

    def _get_frame_index(self, timestamp: int | None, previous_index: int) -> int:
        if timestamp is not None:
            position = bisect_left(self._timestamps, timestamp)
            if self._timestamps[position : position + 1] == [timestamp]:
                return self._frame_indices[position]
        return previous_index + 1

    def _report_lost_frames(self, decoded_indices: set[int]) -> None:
        if not decoded_indices:
            raise InputError(f"No frame of {self.path} can be decoded.")
        lost_indices = [index for index in range(self.frame_count) if index not in decoded_indices]
        if lost_indices:
            logger.warning(
                f"{len(lost_indices)} of the {self.frame_count} frames of {self.path} are lost to damage: "
                f"{format_truncated_list(_format_ranges(lost_indices))}."
            )
        elif self._is_damaged:
            logger.warning(f"{self.path} is damaged. Frames may be lost, but it declares no frame count.")

    @contextmanager
    def _open_container(self) -> Iterator[tuple[Any, Any]]:
        import av

        # A file object keeps FFmpeg from parsing the name as a URL or a pattern.
        with (
            self.path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}) as container,
        ):
            yield container, container.streams.best("video") or container.streams.video[0]

    def _hash_prefix(self, byte_count: int) -> int:
        hasher = hashlib.sha256()
        with self.path.open("rb") as file:
            while chunk := file.read(min(HASH_CHUNK_BYTES, byte_count - file.tell())):
                hasher.update(chunk)
        return hash_to_int64(hasher.hexdigest())


def open_frames(path: Path) -> FrameSource:
    """Return the frame source for `path`, a directory of images or a video file."""
    if not path.exists():
        raise InputError(f"There is no directory or video at {path}.")
    return DirectoryFrames(path) if path.is_dir() else VideoFrames(path)


def _format_ranges(indices: list[int]) -> Iterator[str]:
    for _, group in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        first, *rest = (index for _, index in group)
        yield f"{first} to {rest[-1]}" if rest else str(first)


@contextmanager
def _capture_ffmpeg_errors() -> Iterator[list]:
    """A demuxer that skips corrupt data reports it only in FFmpeg's log."""
    import av.logging

    level = av.logging.get_level()
    skip_repeated = av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skip_repeated)


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Return the duration in units of the stream's time base."""
    seconds = (container.duration or 0) / MICROSECONDS_PER_SECOND
    return stream.duration or float(seconds / (stream.time_base or 1))


def _demux_packets(container: Any, stream: Any) -> Iterator[Any]:
    import av

    with suppress(av.FFmpegError):
        yield from container.demux(stream)


def _decode_stream(container: Any, stream: Any) -> Iterator[Any]:
    import av

    for packet in _demux_packets(container, stream):
        with suppress(av.FFmpegError):
            yield from packet.decode()
    with suppress(av.FFmpegError):  # flushes the decoder, in case the file is truncated
        yield from stream.decode(None)


def _convert_to_display_image(frame: Any, stream: Any, reader: FrameReader) -> Image.Image:
    """Apply the transfer function, sample aspect ratio and display matrix, as a video player does."""
    resize = {}
    if (factor := reader.get_reduction_factor(frame.width, frame.height)) > 1:
        resize = {"width": frame.width // factor, "height": frame.height // factor, "interpolation": "AREA"}
    if frame.color_trc in HDR_TRANSFERS:
        signal = frame.to_ndarray(format="rgb48le", **resize)
        image = convert_hdr_to_srgb(signal, frame.color_primaries, frame.color_trc)
    elif frame.format.name.startswith("gray16"):
        image = convert_to_rgb(convert_to_8bit(frame.to_ndarray(), reader.white_level))
    elif any(component.is_alpha for component in frame.format.components):
        image = convert_to_rgb(Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = Image.fromarray(frame.to_ndarray(format="rgb24", **resize))
    ratio = stream.sample_aspect_ratio
    if ratio and ratio != 1 and 1 / MAX_SAMPLE_ASPECT_RATIO <= ratio <= MAX_SAMPLE_ASPECT_RATIO:
        image = image.resize((round(image.width * ratio), image.height), Image.Resampling.BICUBIC)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    transposition = DISPLAY_TRANSPOSITIONS.get(tuple(np.sign(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]])))
    return (
        image.rotate(frame.rotation, expand=True) if transposition is None else image.transpose(transposition)
    )
