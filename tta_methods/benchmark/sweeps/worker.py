"""A process that runs configs in sequence, so that torch and the model are loaded once."""

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from tta_methods.console import logger
from tta_methods.engine.builders import enable_model_cache
from tta_methods.io.path_names import abbreviate_home

EntryPoint = Callable[[list[str]], int]  # from command-line arguments to an exit status
STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2


class Worker:
    """A worker process. It exits after a failed run, so that the failure cannot affect the next one.

    Args:
        entry_point: The command line's `main`.
        environment: Environment variables to set in the process.
    """

    def __init__(self, entry_point: EntryPoint, environment: Mapping[str, str]) -> None:
        context: Any = multiprocessing.get_context(None if _can_fork() else "spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=_serve_jobs, args=(entry_point, dict(environment), child_connection)
        )
        self.process.start()
        child_connection.close()

    def submit_job(self, arguments: list[str], log_path: Path) -> None:
        """Start `tta-bench run` with `arguments`, and its output redirected to `log_path`."""
        self.connection.send((arguments, log_path))

    def is_done(self) -> bool:
        """Return whether the submitted job has ended."""
        return not self.process.is_alive() or self.connection.poll()

    def has_succeeded(self) -> bool:
        """Consume the exit status of the ended job, and return whether it is 0."""
        with suppress(EOFError, OSError):
            return self.connection.poll() and self.connection.recv() == 0
        return False


class _JobLog(io.TextIOWrapper):
    """A job's standard output. It is stored with the results, so the home directory is written as `~`."""

    def write(self, text: str) -> int:
        super().write(abbreviate_home(text))
        return len(text)


def _can_fork() -> bool:
    """A fork avoids the imports, but is safe only on Linux, and before CUDA or other threads have started."""
    return sys.platform == "linux" and not torch.cuda.is_initialized() and threading.active_count() == 1


def _serve_jobs(entry_point: EntryPoint, environment: dict[str, str], connection: Connection) -> None:
    gc.freeze()  # finalizing the parent's unreachable objects can deadlock, as an ONNX Runtime session does
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"].partition(",")[0]))
    multiprocessing.set_start_method(None, force=True)  # the data loader uses the platform's default
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    logger.handlers.clear()  # handlers inherited from a fork would duplicate each line
    enable_model_cache()
    parent: Any = multiprocessing.parent_process()
    exit_status = 0
    is_first_job = True
    with suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        while exit_status == 0 and connection in wait([connection, parent.sentinel]):
            arguments, log_path = connection.recv()
            _redirect_output(log_path)
            exit_status = entry_point(["run", "--in-sweep", *arguments])
            connection.send(exit_status)
            gc.collect()  # frees the method's memory
            if is_first_job:  # later collections need not traverse the libraries that it imported
                gc.freeze()
            is_first_job = False


def _redirect_output(path: Path) -> None:
    with path.open("wb") as file:
        os.dup2(file.fileno(), STDOUT_DESCRIPTOR)
        os.dup2(file.fileno(), STDERR_DESCRIPTOR)
    raw_output = io.FileIO(STDOUT_DESCRIPTOR, "w", closefd=False)
    sys.stdout = sys.stderr = _JobLog(raw_output, "utf-8", "backslashreplace", line_buffering=True)
