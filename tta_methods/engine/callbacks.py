"""Callbacks for `run_stream` that benchmarks and deployment share."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tta_methods.console import create_progress_bar
from tta_methods.engine.loop import Batch, Callback
from tta_methods.runtime.autosave import enable_autosave

PROGRESS_REFRESH_SECONDS = 0.5


class ProgressCallback(Callback[Batch]):
    """Show a progress bar on a terminal.

    Args:
        description: Text before the bar.
        total: Number of stream items, or `None` if unknown.
        completed: Number of items that were processed before this loop.
        get_status: Maps the latest batch to `(description, status_text)`. It may synchronize with the
            device, so it is called at most once per `PROGRESS_REFRESH_SECONDS`, and only for a visible bar.
    """

    def __init__(
        self,
        description: str,
        total: int | None,
        completed: int = 0,
        get_status: Callable[[Any], tuple[str, str]] | None = None,
    ) -> None:
        self._bar = create_progress_bar()
        self._task = self._bar.add_task(description, total=total, completed=completed, status_text="")
        self._get_status = get_status
        self._next_refresh_time = 0.0

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._bar:
            yield

    def on_batch_end(self, batch: Batch, outputs: Sequence[Any]) -> None:
        if self._bar.disable:
            return
        self._bar.advance(self._task, batch.size)
        if self._get_status and time.perf_counter() >= self._next_refresh_time:
            description, status_text = self._get_status(batch)
            self._bar.update(self._task, description=description, status_text=status_text)
            self._next_refresh_time = time.perf_counter() + PROGRESS_REFRESH_SECONDS


class CheckpointCallback(Callback[Batch]):
    """Save periodically, and when a signal or an exception ends the loop between two batches.

    It must be the last callback: the state is consistent only after all others have handled a batch.
    A stop signal is deferred until then, and raises `Stopped`.

    Args:
        save: Writes the checkpoint.
        interval_seconds: Minimum time between periodic saves.
    """

    def __init__(self, save: Callable[[], None], interval_seconds: float) -> None:
        self._save = save
        self._interval_seconds = interval_seconds
        self._batch_count = 0
        self._is_in_step = False

    @contextmanager
    def activate(self) -> Iterator[None]:
        with enable_autosave(self._save, self._get_position, self._interval_seconds) as self._save_if_due:
            yield

    def on_batch_start(self, batch: Batch) -> None:
        self._is_in_step = True

    def on_batch_end(self, batch: Batch, outputs: Sequence[Any]) -> None:
        self._batch_count += 1
        self._is_in_step = False
        self._save_if_due()

    def _get_position(self) -> int | None:
        """Return the batch count, or `None` while a method's state may be ahead of the callbacks'."""
        return None if self._is_in_step else self._batch_count
