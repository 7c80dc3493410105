"""Prefetching in worker processes or in a thread, overlapped with work on the device."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tta_methods.errors import InputError
from tta_methods.runtime.autosave import STOP_SIGNALS

Item = TypeVar("Item")

WORKER_EXIT_DELAY_SECONDS = 10


def prefetch(
    read: Callable[[Any], Tensor], keys: Iterable[Any], device: torch.device, workers: int
) -> Generator[Tensor, None, None]:
    """Yield `read(key)` on `device` for each of `keys` in order, using `workers` processes."""
    with closing(read_ahead(read, keys, workers, pin_memory=device.type == "cuda")) as results:
        for pixels in results:
            yield pixels.to(device, non_blocking=True)


def read_ahead(
    read: Callable[[Any], Any], keys: Iterable[Any], workers: int, pin_memory: bool = False
) -> Generator[Any, None, None]:
    """Yield `read(key)` for each of `keys` in order.

    Args:
        read: The function to call. It is pickled on platforms that do not fork workers.
        keys: Its arguments.
        workers: The number of worker processes; 0 reads in the calling process.
        pin_memory: Whether to return tensors in pinned memory.
    """
    for result in DataLoader(
        _FunctionDataset(read),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_return_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_delay_worker_exit,
    ):
        if isinstance(result, InputError):
            raise result
        yield result


def prefetch_in_thread(items: Generator[Item, None, None], buffer_size: int) -> Generator[Item, None, None]:
    """Yield `items`, none of which may be None, while a thread produces the next `buffer_size`."""
    with closing(items), ThreadPoolExecutor(1) as executor:
        futures = deque(executor.submit(next, items, None) for _ in range(buffer_size))
        try:
            while (item := futures.popleft().result()) is not None:
                futures.append(executor.submit(next, items, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def _return_unchanged(result: Any) -> Any:
    return result


def convert_to_float_images(pixels: Tensor) -> Tensor:
    """Convert uint8 `pixels`, shape `(B, H, W, C)`, to floats in [0, 1], shape `(B, C, H, W)`."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def _delay_worker_exit(_worker: int) -> None:
    """Keep a worker alive after a stop signal, so that the main process can finish its step and save."""

    def schedule_exit(_number: int, _frame: object) -> None:
        timer = threading.Timer(WORKER_EXIT_DELAY_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    for number in STOP_SIGNALS:
        signal.signal(number, schedule_exit)


@dataclass(frozen=True)
class _FunctionDataset(Dataset):
    read: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.read(key)
        except InputError as error:
            return error  # raising it in a worker would wrap the message in a traceback
