"""Periodic checkpointing, and a final checkpoint on a signal or an error."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tta_methods.errors import Stopped

# Slurm warns of a time limit by SIGUSR2, as submitit asks it to.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def enable_autosave(
    save: Callable[[], None], position: Callable[[], int | None], seconds: float
) -> Iterator[Callable[[], None]]:
    """Save periodically, and once more if a stop signal or an exception ends the context.

    Args:
        save: Writes a checkpoint.
        position: Returns the amount of completed work, or None during a step.
        seconds: The interval between checkpoints.

    Yields:
        A function to call after each step. It saves when due, and raises `Stopped` after a signal.
    """
    saved_position = position()
    next_save_time = time.monotonic() + seconds

    def save_if_due() -> None:
        nonlocal saved_position, next_save_time
        if signals:
            raise Stopped(signals[0])
        if time.monotonic() >= next_save_time:
            saved_position = position()  # set first, so that a failed save is not retried on exit
            save()
            next_save_time = time.monotonic() + seconds

    with _defer_signals() as signals:
        try:
            yield save_if_due
        except (Exception, Stopped):
            if position() not in (None, saved_position):
                save()
            if signals:  # the workers may have been stopped first
                raise Stopped(signals[0]) from None
            raise


@contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Record stop signals so that the current step can finish. A second SIGINT interrupts at once."""
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
