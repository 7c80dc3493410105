"""Thumbnails of a stream's images, stored with the source model's result for reports."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tta_methods.benchmark.stream import Stream
from tta_methods.data.classes import get_display_names
from tta_methods.io.files import atomic_write
from tta_methods.io.results import SAMPLES_FILE, select_evenly_spaced
from tta_methods.label_space import LabelSpace
from tta_methods.models.transforms import quantize_pixels

FORMAT_VERSION = 1
MAX_INCORRECT_SAMPLES = 64
MAX_CORRECT_SAMPLES = 32
THUMBNAIL_SIZE = (128, 128)
THUMBNAIL_QUALITY = 85


def write_samples(directory: Path, stream: Stream, predictions: np.ndarray, label_space: LabelSpace) -> None:
    """Write JPEG thumbnails of misclassified and correctly classified images, evenly spaced in the stream.

    Args:
        directory: The run directory.
        stream: The images.
        predictions: The source model's output index for each image of `stream`.
        label_space: The model's classes.
    """
    targets = np.concatenate([samples.get_targets() for samples in stream.segment_samples])
    is_correct = predictions.ravel() == targets
    positions = np.r_[
        select_evenly_spaced(np.flatnonzero(~is_correct), MAX_INCORRECT_SAMPLES),
        select_evenly_spaced(np.flatnonzero(is_correct), MAX_CORRECT_SAMPLES),
    ]
    thumbnails = []
    domains = []
    for segment_index, index in map(stream.locate_position, positions):
        image = Image.fromarray(quantize_pixels(stream.read_pixels(segment_index, index, 1)[0].numpy()))
        buffer = io.BytesIO()
        ImageOps.pad(image, THUMBNAIL_SIZE).save(buffer, "JPEG", quality=THUMBNAIL_QUALITY)
        thumbnails.append(buffer.getvalue())
        samples = stream.segment_samples[segment_index]
        domains.append(samples.domains[samples.sample_indices.domains[index]].corruption)
    with atomic_write(directory / SAMPLES_FILE, durable=False) as path:
        np.savez_compressed(
            path,
            format_version=FORMAT_VERSION,
            places=positions,
            domains=np.array(domains, str),
            classes=np.array(get_display_names(label_space)),
            jpegs=np.frombuffer(b"".join(thumbnails), np.uint8),
            ends=np.cumsum(list(map(len, thumbnails))),
        )
