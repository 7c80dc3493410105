"""A trial of successive halving: a run that pauses at the end of each rung, and continues from its state."""

import json
import math
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from tta_methods.benchmark.evaluation import Evaluation, is_resumable
from tta_methods.benchmark.experiment import Experiment
from tta_methods.benchmark.stream import Stream
from tta_methods.config.schema import Config
from tta_methods.data.segment_samples import SampleIndices
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.errors import validate_format_version
from tta_methods.io.files import atomic_write, hash_values
from tta_methods.io.run_directory import LOCK_FILE, STATE_FILE
from tta_methods.runtime.prefetch import read_ahead
from tta_methods.tasks.scores import Scores
from tta_methods.training.clean import MAX_PIXEL_CACHE_BYTES

RUNG_FRACTIONS = (1 / 12, 1 / 4, 1 / 2, 1.0)  # of each domain's batches, by the end of each rung
PROGRESS_FILE = "trial.json"
PROGRESS_VERSION = 1

# Decoded uint8 images by domain and index. It outlives a trial, and holds the images of one stream.
_pixel_caches: dict[str, dict[tuple, Tensor]] = {}


@dataclass(frozen=True)
class TrialProgress:
    """The completed rungs of a trial.

    Attributes:
        errors: For each completed rung, the mean over the domains of the error on that rung's images.
        protocol: The protocol of the tuning stream.
    """

    errors: list[float]
    protocol: dict[str, Any]


@dataclass(frozen=True)
class CachedStream(Stream):
    """A stream whose first `MAX_PIXEL_CACHE_BYTES` of images are decoded once per process.

    Attributes:
        cache_key: Identifies the images and their preprocessing.
    """

    cache_key: str

    def load_pixels(
        self, chunks: Iterator[tuple[int, int]], device: torch.device, num_workers: int
    ) -> Generator[Tensor, None, None]:
        if self.cache_key not in _pixel_caches:
            _pixel_caches.clear()
        cache = _pixel_caches.setdefault(self.cache_key, {})
        keys = {chunk: self._list_image_keys(*chunk) for chunk in chunks}
        missing = dict.fromkeys(chunk for chunk in keys if not all(key in cache for key in keys[chunk]))
        pin_memory = device.type == "cuda"
        with closing(read_ahead(self._read_chunk, list(missing), num_workers, pin_memory)) as decoded:
            for chunk, image_keys in keys.items():
                pixels = (
                    next(decoded) if chunk in missing else torch.stack([cache[key] for key in image_keys])
                )
                for key, image in zip(image_keys, pixels, strict=True):
                    if key not in cache and len(cache) * image.nbytes < MAX_PIXEL_CACHE_BYTES:
                        cache[key] = image.clone()  # a chunk from a worker holds a file descriptor
                yield pixels.to(device, non_blocking=True)

    def _list_image_keys(self, segment_index: int, start: int) -> list[tuple]:
        samples = self.segment_samples[segment_index]
        domains, images = (indices[start:][: self.chunk_size].tolist() for indices in samples.sample_indices)
        return [(samples.domains[domain], image) for domain, image in zip(domains, images, strict=True)]


def split_into_rungs(stream: Stream, cache_key: str) -> tuple[CachedStream, list[int]]:
    """Reorder the batches of `stream`, so that each rung has the same fraction of every domain.

    The batches of one domain keep their order and their content.

    Args:
        stream: The tuning stream, which must have no reset after its first segment.
        cache_key: Identifies its images and their preprocessing.

    Returns:
        The reordered stream, and the rung of each of its segments.
    """
    totals: Counter[object] = Counter()  # batches by domain, over all rounds
    offsets = []
    for segment, samples in zip(stream.segments, stream.segment_samples, strict=True):
        offsets.append(totals[segment.domains])
        totals[segment.domains] += math.ceil(len(samples) / stream.batch_size)
    segments, segment_samples, rungs = [], [], []
    for rung, fractions in enumerate(pairwise([0, *RUNG_FRACTIONS])):
        for segment, samples, offset in zip(stream.segments, stream.segment_samples, offsets, strict=True):
            start, stop = (
                max(0, round(fraction * totals[segment.domains]) - offset) * stream.batch_size
                for fraction in fractions
            )
            if start < min(stop, len(samples)):
                indices = SampleIndices(*(array[start:stop] for array in samples.sample_indices))
                segments.append(replace(segment, reset=False))
                segment_samples.append(replace(samples, sample_indices=indices))
                rungs.append(rung)
    return CachedStream(segments, segment_samples, stream.batch_size, stream.preprocessing, cache_key), rungs


def run_trial(cfg: Config, rung: int, directory: Path) -> None:
    """Run `cfg` to the end of `rung`, from the state in `directory` if any, and store its progress there."""
    with FileLock(directory / LOCK_FILE):
        if has_completed_rung(directory, rung):
            return
        experiment = Experiment(cfg)
        cache_key = hash_values(experiment.protocol, experiment.metadata.image_size, cfg.data_dir)
        stream, segment_rungs = split_into_rungs(experiment.stream, cache_key)
        if not is_resumable(directory, stream):
            delete_trial_state(directory)
        runner = MethodRunner.from_config(experiment.build_method(cfg), cfg)
        scores = cfg.task.create_scores(
            stream.segment_samples, experiment.metadata, experiment.runtime.device
        )
        evaluation = Evaluation(cfg, runner, stream, scores, directory)
        segment_count = sum(segment_rung <= rung for segment_rung in segment_rungs)
        evaluation.run(stop_position=sum(map(len, stream.segment_samples[:segment_count])))
        if segment_count < len(segment_rungs):
            evaluation.save_checkpoint()
        errors = [_compute_rung_error(scores, segment_rungs, completed) for completed in range(rung + 1)]
        content = {"format_version": PROGRESS_VERSION} | asdict(TrialProgress(errors, experiment.protocol))
        with atomic_write(directory / PROGRESS_FILE) as temporary:
            temporary.write_text(json.dumps(content))


def read_trial_progress(directory: Path) -> TrialProgress:
    """Return the progress of the trial in `directory`, which has no errors if no rung is complete."""
    path = directory / PROGRESS_FILE
    if not path.exists():
        return TrialProgress([], {})
    content = json.loads(path.read_bytes())
    validate_format_version(content.pop("format_version"), PROGRESS_VERSION, path)
    return TrialProgress(**content)


def has_completed_rung(directory: Path, rung: int) -> bool:
    """Return whether the trial in `directory` has reached the end of `rung`."""
    return len(read_trial_progress(directory).errors) > rung


def delete_trial_state(directory: Path) -> None:
    """Delete the state of the trial in `directory`. A later rung would start from the stream's beginning."""
    (directory / STATE_FILE).unlink(missing_ok=True)


def _compute_rung_error(scores: Scores, segment_rungs: Sequence[int], rung: int) -> float:
    """Each domain has the same weight, as in a run's mean error."""
    segments_by_domain: dict[object, list[tuple[float, int]]] = {}
    for index, samples in enumerate(scores.segment_samples):
        if segment_rungs[index] == rung:
            error = scores.compute_error(index, len(samples))
            segments_by_domain.setdefault(tuple(samples.domains), []).append((error, len(samples)))
    columns = (zip(*segments, strict=True) for segments in segments_by_domain.values())
    return float(np.mean([np.average(errors, weights=sizes) for errors, sizes in columns]))
