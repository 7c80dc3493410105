"""Callbacks for `run_stream` that score, log and time a labeled stream."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tta_methods.benchmark.stream import SegmentBatch
from tta_methods.engine.loop import Callback
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.io.files import annotate_os_error, atomic_write
from tta_methods.io.results import METRICS_LOG_FILE, METRICS_LOG_VERSION, read_metrics_log
from tta_methods.tasks.scores import Scores

POSITION_KEY = "done"  # the stream position in a run's state file
MAX_METRICS_LOG_LINES = 500
MIN_IMAGES_PER_LOG_LINE = 64


class ScoresCallback(Callback[SegmentBatch]):
    """Update `scores` with the logits of a single runner. `num_workers` processes prefetch the labels.

    Attributes:
        position: The number of images scored, over all segments.
    """

    def __init__(self, scores: Scores, num_workers: int) -> None:
        self.scores = scores
        self.num_workers = num_workers
        self.position = 0

    def activate(self) -> AbstractContextManager[Any]:
        return self.scores.prefetch_labels(self.position, self.num_workers)

    def on_batch_start(self, batch: SegmentBatch) -> None:
        self.scores.load_labels(batch.size)

    def on_batch_end(self, batch: SegmentBatch, outputs: Sequence[Tensor]) -> None:
        (logits,) = outputs
        self.scores.update(batch.segment_index, batch.start, logits)
        self.position = batch.stream_position

    def state_dict(self) -> dict[str, Any]:
        return {POSITION_KEY: self.position, **self.scores.tensors}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.position = state_dict[POSITION_KEY]
        for name, tensor in self.scores.tensors.items():
            tensor.copy_(state_dict[name].view_as(tensor))


class SegmentLogCallback(Callback[SegmentBatch]):
    """Log to `logger` each completed segment's entry of `scores`, prefixed with `method_name`."""

    def __init__(self, method_name: str, scores: Scores, logger: logging.Logger) -> None:
        self.method_name = method_name
        self.scores = scores
        self.logger = logger

    def format_status(self, batch: SegmentBatch) -> tuple[str, str]:
        """Return the label of the segment of `batch` and its running score. Synchronizes with the device."""
        label = f"{self.method_name}: {batch.segment.name}"
        return label, self.scores.format_score(batch.segment_index, batch.stop)

    def on_batch_end(self, batch: SegmentBatch, outputs: Sequence[Tensor]) -> None:
        if not batch.is_segment_end:
            return
        label, score = self.format_status(batch)
        self.logger.info(f"{label}: {score}")
        if self.scores.compute_segment_scores(batch.segment_index)["collapsed"]:
            self.logger.warning(f"{label}: the predictions have collapsed to a few classes.")


class TimerCallback(Callback[SegmentBatch]):
    """Accumulate in `seconds` the time for loading, the runners and the callbacks that precede this one."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._start_time = 0.0

    def on_fetch_start(self) -> None:
        self._start_time = time.perf_counter()

    def on_batch_end(self, batch: SegmentBatch, outputs: Sequence[Tensor]) -> None:
        self.seconds += time.perf_counter() - self._start_time

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.seconds = state_dict["seconds"]


class MetricsLogger(Callback[SegmentBatch]):
    """Append the running error and the method's logged scalars to values.jsonl.

    Each line has the means since the previous line. Only writing a line synchronizes with the device.

    Args:
        directory: The run directory.
        runner: Supplies the logged scalars.
        scores: Supplies the running error.
        stream_length: The number of images, which determines the interval between lines.
        use_tensorboard: Whether to also write TensorBoard events.
    """

    def __init__(
        self, directory: Path, runner: MethodRunner, scores: Scores, stream_length: int, use_tensorboard: bool
    ) -> None:
        self.path = directory / METRICS_LOG_FILE
        self.runner = runner
        self.scores = scores
        self.use_tensorboard = use_tensorboard
        self.interval = max(MIN_IMAGES_PER_LOG_LINE, stream_length // MAX_METRICS_LOG_LINES)
        self._pending: dict[str, list[Tensor]] = defaultdict(list)
        self._logged_position = 0
        self._summary_writer: Any = None

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Truncate the log to the resumed position: a killed run may have logged past its checkpoint."""
        position = self._logged_position
        lines = (
            [line for line in read_metrics_log(self.path) if line["image"] <= position] if position else []
        )
        with atomic_write(self.path, durable=False) as temporary:
            temporary.write_text(
                "".join(map(_format_line, [{"format_version": METRICS_LOG_VERSION}, *lines]))
            )
        if self.use_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            log_directory = self.path.with_name("tensorboard")
            self._summary_writer = SummaryWriter(str(log_directory), purge_step=position + 1)
        with self._summary_writer or nullcontext():
            yield

    def on_batch_end(self, batch: SegmentBatch, outputs: Sequence[Tensor]) -> None:
        for name, value in self.runner.logged_metrics.items():
            self._pending[name].append(value.reshape(()))
        if batch.is_segment_end or batch.stream_position >= self._logged_position + self.interval:
            self._log_metrics(
                batch.stream_position, self.scores.compute_error(batch.segment_index, batch.stop)
            )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._logged_position = state_dict[POSITION_KEY]

    def _log_metrics(self, position: int, error: float) -> None:
        means = {name: float(torch.stack(values).nanmean()) for name, values in self._pending.items()}
        finite_means = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        with annotate_os_error(self.path), self.path.open("a") as file:
            file.write(_format_line({"image": position, "error": error, "values": finite_means}))
        if self._summary_writer:
            for name, value in (finite_means | {"error": error}).items():
                self._summary_writer.add_scalar(name, value, position)
        self._pending.clear()
        self._logged_position = position


def _format_line(line: Mapping[str, Any]) -> str:
    return json.dumps(line) + "\n"
