"""The resumable evaluation of one method on a stream."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tta_methods.benchmark.callbacks import (
    POSITION_KEY,
    MetricsLogger,
    ScoresCallback,
    SegmentLogCallback,
    TimerCallback,
)
from tta_methods.benchmark.stream import SegmentBatch, Stream
from tta_methods.config.schema import Config
from tta_methods.console import logger
from tta_methods.engine.callbacks import CheckpointCallback, ProgressCallback
from tta_methods.engine.loop import Callback, run_stream
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.errors import Stopped
from tta_methods.io.files import hash_file, hash_values
from tta_methods.io.run_directory import STATE_FILE
from tta_methods.io.states import read_state, read_state_metadata, write_state
from tta_methods.runtime.memory import get_peak_memory
from tta_methods.tasks.scores import Scores

# The keys of a run's state file that identify the images before its position.
FINGERPRINT_KEY = "images_so_far"
CONTENT_HASH_KEY = "contents_so_far"


class Evaluation:
    """Runs a method on a stream, and checkpoints it in a run directory.

    Args:
        cfg: Supplies the worker count, the checkpoint interval and the TensorBoard switch.
        runner: The method.
        stream: The images.
        scores: Accumulates the predictions.
        directory: The run directory.
    """

    def __init__(
        self, cfg: Config, runner: MethodRunner, stream: Stream, scores: Scores, directory: Path
    ) -> None:
        self.cfg = cfg
        self.runner = runner
        self.stream = stream
        self.scores = scores
        self.state_path = directory / STATE_FILE
        self._scores_callback = ScoresCallback(scores, cfg.test.num_workers)
        self._metrics_logger = MetricsLogger(directory, runner, scores, len(stream), cfg.test.tensorboard)
        self._timer = TimerCallback()
        self._stateful = (runner, self._scores_callback, self._metrics_logger, self._timer)
        self._hash_file = cache(hash_file)  # every checkpoint hashes all earlier images

    def run(
        self, untimed_callbacks: Sequence[Callback[SegmentBatch]] = (), stop_position: int | None = None
    ) -> None:
        """Run to the end of the stream, from the checkpoint if one exists.

        Args:
            untimed_callbacks: Further callbacks, which do not count towards the throughput.
            stop_position: The end of the batch after which to return, if not the last one.
        """
        if self.state_path.exists():
            self.load_checkpoint()
        position = self._scores_callback.position
        segment_log = SegmentLogCallback(self.runner.method.name, self.scores, logger)
        callbacks: list[Callback[Any]] = [
            self._scores_callback,
            self._metrics_logger,
            segment_log,
            ProgressCallback("", len(self.stream), position, segment_log.format_status),
            self._timer,
            *untimed_callbacks,
            CheckpointCallback(self.save_checkpoint, self.cfg.test.save_every),
        ]
        try:
            with closing(
                self.stream.load_images(self.scores.device, self.cfg.test.num_workers, position)
            ) as images:
                run_stream(
                    self.stream.annotate_batches(images, position, stop_position), [self.runner], callbacks
                )
        except (Exception, Stopped):
            if self.state_path.exists():
                logger.info(f"The run is saved in {self.state_path.parent}. The same command resumes it.")
            raise

    def save_checkpoint(self) -> None:
        """Write the state of the method, the runner and the callbacks."""
        position = self._scores_callback.position
        state: dict[str, Any] = {
            FINGERPRINT_KEY: self.stream.compute_fingerprint(position),
            CONTENT_HASH_KEY: _hash_image_contents(self.stream, position, self._hash_file),
        }
        for component in self._stateful:
            state |= component.state_dict()
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        metadata = {name: value for name, value in state.items() if name not in tensors}
        write_state(self.state_path, self.runner.method.copy_state(), metadata, None, **tensors)

    def load_checkpoint(self) -> None:
        """Restore the state that `save_checkpoint` wrote."""
        method_state, metadata, tensors = read_state(self.state_path)
        self.runner.method.load_state(method_state)
        for component in self._stateful:
            component.load_state_dict(metadata | tensors)
        logger.info(
            f"Resuming {self.state_path.parent} from image {metadata[POSITION_KEY]} of {len(self.stream)}."
        )

    def compute_metrics(self, weight_by_size: bool) -> dict[str, Any]:
        """Return the measured fields of a `RunResult`. `weight_by_size` weights the means by image count."""
        rows = []
        for index, segment in enumerate(self.stream.segments):
            image_counts = np.bincount(self.stream.segment_samples[index].sample_indices.domains)
            for domain_index, image_count in enumerate(image_counts):  # a mixed segment has several domains
                if image_count:
                    rows.append(
                        segment.domains[domain_index]._asdict()
                        | {"round": segment.round, "samples": int(image_count)}
                        | self.scores.compute_segment_scores(index, domain_index)
                    )
        return {
            **self.scores.compute_run_scores(rows, weight_by_size),
            "images_per_second": len(self.stream) / self._timer.seconds,
            "skipped_batches": self.runner.skipped_batches,
            **self.runner.counts,
            "share_from_source": self.runner.counts["images_from_source"] / len(self.stream),
            "peak_bytes": get_peak_memory(self.scores.device),
            "segments": rows,
        }


def is_resumable(directory: Path, stream: Stream) -> bool:
    """Return whether the images that the run in `directory` has processed are unchanged in `stream`.

    Later images may differ, so that a corrupt file can be replaced.
    """
    if not (directory / STATE_FILE).exists():
        return True
    metadata = read_state_metadata(directory / STATE_FILE)
    position = metadata[POSITION_KEY]
    is_unchanged = metadata[FINGERPRINT_KEY] == stream.compute_fingerprint(position)
    if is_unchanged and metadata[CONTENT_HASH_KEY]:
        is_unchanged = metadata[CONTENT_HASH_KEY] == _hash_image_contents(stream, position, hash_file)
    if not is_unchanged:
        logger.warning(f"Not resuming {directory}: its first {position} images have changed.")
    return is_unchanged


def _hash_image_contents(stream: Stream, position: int, hash_function: Callable[[Path], str]) -> str:
    """Metadata is not enough: an edit preserves an uncompressed image's size, and a copy changes mtime."""
    return hash_values(sorted((path.name, hash_function(path)) for path in stream.list_image_files(position)))
