"""Dynamic batching of concurrent calls, without a scheduler thread.

The caller at the head of the queue is the leader: it processes its own request with the compatible ones
behind it. Every request stays in the queue until its caller returns, so the next one takes over from a leader
that is interrupted.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tta_methods.runtime.threads import SerialExecutor

Payload = TypeVar("Payload")
Result = TypeVar("Result")

# The callers of a batch submit their next requests within a short time of each other. Without a timeout to
# collect them, they split into two groups that alternate, and no batch is ever full.
FILL_TIMEOUT_FRACTION = 1 / 8  # of the previous batch's duration, counted from its end


@dataclass(eq=False)
class _Request:
    payload: Any
    size: int
    key: Hashable | None
    condition: threading.Condition
    is_done: bool = False
    result: Any = None
    error: Exception | None = None


class RequestBatcher:
    """Merges the requests of concurrent callers into batches, and gives each caller its own outcome.

    Args:
        executor: Runs the batches.
        max_batch_size: The maximum total size of merged requests. A request is never split.
    """

    def __init__(self, executor: SerialExecutor, max_batch_size: int) -> None:
        self._executor = executor
        self._max_batch_size = max_batch_size
        self._lock = threading.Lock()
        self._queue: list[_Request] = []
        self._active_calls: set[object] = set()
        self._expected_size = 0  # of the requests that were queued at the end of the previous batch
        self._fill_deadline = 0.0

    @contextmanager
    def track_call(self) -> Iterator[bool]:
        """Enclose a call, with its preprocessing. Yield whether another call is in progress."""
        token = object()
        try:
            self._active_calls.add(token)
            yield len(self._active_calls) > 1
        finally:
            self._active_calls.discard(token)

    def submit_request(
        self,
        process_batch: Callable[[Sequence[Payload]], Sequence[Result]],
        payload: Payload,
        size: int,
        key: Hashable | None,
        is_concurrent: bool,
    ) -> Result:
        """Return the result for `payload`, or raise the exception that it causes when processed alone.

        Args:
            process_batch: Returns one result per payload. The leader's function processes the whole batch.
            payload: The request's data.
            size: The request's contribution to the batch size.
            key: Only requests with equal keys are merged. A request with `None` is processed alone.
            is_concurrent: The value from `track_call`. If false, this request never waits for others.
        """
        request = _Request(payload, size, key, threading.Condition(self._lock))
        try:
            with self._lock:
                self._queue.append(request)
                self._queue[0].condition.notify()
                request.condition.wait_for(lambda: request.is_done or self._queue[0] is request)
                if is_concurrent and key is not None and not request.is_done:
                    request.condition.wait_for(self._is_batch_filled, self._fill_deadline - time.monotonic())
            if not request.is_done:
                self._executor.run_job(partial(self._run_batch, process_batch, request))
        finally:
            with self._lock:
                self._queue = [other for other in self._queue if other is not request]
                if self._queue:
                    self._queue[0].condition.notify()
        if request.error is not None:
            raise request.error
        return request.result

    def _is_batch_filled(self) -> bool:
        return sum(request.size for request in self._queue if not request.is_done) >= self._expected_size

    def _select_batch(self, leader: _Request) -> list[_Request]:
        batch, batch_size = [leader], leader.size
        if leader.key is not None:
            for request in self._queue[1:]:
                is_compatible = request.key == leader.key and not request.is_done
                if is_compatible and batch_size + request.size <= self._max_batch_size:
                    batch.append(request)
                    batch_size += request.size
        return batch

    def _run_batch(self, process_batch: Callable[[Sequence[Any]], Sequence[Any]], leader: _Request) -> None:
        with self._lock:
            batch = self._select_batch(leader)
        start_time = time.monotonic()
        _process_requests(process_batch, batch)
        end_time = time.monotonic()
        with self._lock:
            self._expected_size = min(self._max_batch_size, sum(request.size for request in self._queue))
            self._fill_deadline = end_time + FILL_TIMEOUT_FRACTION * (end_time - start_time)
            for request in batch[1:]:
                request.condition.notify()


def _process_requests(process_batch: Callable[[Sequence[Any]], Sequence[Any]], batch: list[_Request]) -> None:
    """Store the outcome of each request in `batch`. If a merged batch fails, retry each request alone."""
    try:
        results = process_batch([request.payload for request in batch])
    except Exception as error:
        if len(batch) == 1:
            batch[0].error, batch[0].is_done = error, True
    else:
        for request, result in zip(batch, results, strict=True):
            request.result, request.is_done = result, True
    for request in batch:  # outside the handler, whose traceback retains the failed batch's tensors
        if not request.is_done:
            _process_requests(process_batch, [request])
