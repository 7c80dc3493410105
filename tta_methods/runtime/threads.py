"""Thread safety for CUDA work.

cuBLAS handles are per thread and cannot be created during graph capture. Capture, the synchronization debug
mode and cuDNN's TF32 flag are per process.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# Held during every step on a GPU, so that no step overlaps another thread's graph capture.
DEVICE_LOCK = threading.RLock()


class DeviceThread:
    """The one thread of a process that runs the jobs of every CUDA `SerialExecutor`.

    It is a daemon thread, because a `ThreadPoolExecutor` rejects jobs once the main thread has returned,
    which would break `atexit` handlers and server threads.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future, Callable[[], Any]]] = SimpleQueue()
        self._start_lock = threading.Lock()
        self._process_id = 0

    def ensure_started(self) -> None:
        """Start the thread unless it runs in this process."""
        with self._start_lock:
            if self._process_id != os.getpid():  # a forked process inherits no threads
                threading.Thread(target=self._serve_jobs, name="tta-device", daemon=True).start()
                self._process_id = os.getpid()

    def run_job(self, job: Callable[[], Result]) -> Result:
        """Run `job` on this thread with the caller's context variables, and wait for its result."""
        self.ensure_started()
        future: Future[Result] = Future()
        self._jobs.put((future, partial(copy_context().run, job)))
        try:
            return future.result()
        finally:
            if not future.cancel():  # after a KeyboardInterrupt, a running job finishes its update
                wait([future])

    def _serve_jobs(self) -> None:
        while True:
            self._complete_future(*self._jobs.get())  # no local variable keeps a finished job's model alive

    @staticmethod
    def _complete_future(future: Future, job: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


_device_thread = DeviceThread()


class SerialExecutor:
    """Runs one object's jobs one at a time: on the device thread if `is_cuda`, otherwise on the caller's."""

    def __init__(self, is_cuda: bool) -> None:
        self._lock = DEVICE_LOCK if is_cuda else threading.RLock()
        # The device "cuda" has no index, and each thread has its own current GPU.
        self._gpu_index = torch.cuda.current_device() if is_cuda else None
        if is_cuda:
            _device_thread.ensure_started()

    def run_job(self, job: Callable[[], Result]) -> Result:
        """Return the result of `job`, which must not call `run_job` itself."""
        if self._gpu_index is None:
            with self._lock:
                return job()
        return _device_thread.run_job(partial(self._run_on_gpu, job))

    def _run_on_gpu(self, job: Callable[[], Result]) -> Result:
        with self._lock, torch.cuda.device(self._gpu_index):
            return job()


class Tf32Override:
    """A reference-counted override of cuDNN's TF32 flags. The last thread to exit restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._disable_count = 0
        self._saved_flags = ("tf32", "tf32")

    @contextmanager
    def apply_override(self, disable_tf32: bool) -> Iterator[None]:
        """Enter the override. TF32 is off while any thread is inside with `disable_tf32`."""
        self._update_flags(1, disable_tf32)
        try:
            yield
        finally:
            self._update_flags(-1, disable_tf32)

    def _update_flags(self, increment: int, disable_tf32: bool) -> None:
        cudnn: Any = torch.backends.cudnn
        with self._lock:
            if not self._entry_count:
                self._saved_flags = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
            self._entry_count += increment
            if disable_tf32:
                self._disable_count += increment
            cudnn.allow_tf32 = self._saved_flags[0] == "tf32" and not self._disable_count
            if not self._entry_count:
                cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = self._saved_flags


TF32_OVERRIDE = Tf32Override()
