"""The stream loop behind `run`, `speed`, `adapt` and `check`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step of a stream. Subclasses add the fields that their callbacks need.

    Attributes:
        images: Float images of shape `(N, C, H, W)`, or `None` if none was readable.
        size: Number of stream items that the batch consumes, including unreadable ones.
        reset: Whether the runners are reset before this batch.
    """

    images: Tensor | None
    size: int
    reset: bool = False


BatchT = TypeVar("BatchT", bound=Batch)


class Runner(Protocol):
    """The part of `MethodRunner` that `run_stream` calls."""

    def __call__(self, images: Tensor, /) -> Any:
        """Return the output, usually logits, for `images` of shape `(N, C, H, W)`."""

    def reset(self) -> None:
        """Restore the state before adaptation."""


class Callback(Generic[BatchT]):
    """Base class for observers of `run_stream`. Every hook does nothing by default."""

    def activate(self) -> AbstractContextManager[Any]:
        """Return a context manager that spans the loop, to acquire and release resources."""
        return nullcontext()

    def on_fetch_start(self) -> None:
        """Called before the next batch is requested from the stream."""

    def on_batch_start(self, batch: BatchT) -> None:
        """Called before any runner is reset or receives `batch`."""

    def on_batch_end(self, batch: BatchT, outputs: Sequence[Any]) -> None:
        """Called after `batch`. `outputs` has one entry per runner, or none if `batch.images` is `None`."""

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors and JSON values that are needed to resume."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore this callback's entries of `state_dict`, and ignore the others."""


def run_stream(
    batches: Iterable[BatchT], runners: Sequence[Runner], callbacks: Sequence[Callback[Any]] = ()
) -> None:
    """Pass every batch to every runner, in order.

    Args:
        batches: The stream. The caller closes it.
        runners: The methods that process each batch.
        callbacks: Observers. Each hook is called in this order, so a `CheckpointCallback` goes last.
    """
    with ExitStack() as stack:
        for callback in callbacks:
            stack.enter_context(callback.activate())
        iterator = iter(batches)
        while True:
            for callback in callbacks:
                callback.on_fetch_start()
            batch = next(iterator, None)
            if batch is None:
                return
            for callback in callbacks:
                callback.on_batch_start(batch)
            if batch.reset:
                for runner in runners:
                    runner.reset()
            outputs = [] if batch.images is None else [runner(batch.images) for runner in runners]
            for callback in callbacks:
                callback.on_batch_end(batch, outputs)
