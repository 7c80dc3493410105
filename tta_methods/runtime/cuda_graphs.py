"""Capture and replay of a whole step as one CUDA graph."""

import gc
import pickle
import random
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Tensors = tuple[Tensor | None, ...]
Step = Callable[[Tensor], Tensors]
First = TypeVar("First")
Second = TypeVar("Second")

EAGER_CALLS = 2  # the first initializes libraries and compiles; the second is checked for side effects
MAX_GRAPHS_PER_BATCH_SIZE = 12
MAX_GRAPHS = 8 * MAX_GRAPHS_PER_BATCH_SIZE  # request batching produces every size up to the default of 8
MAX_SUMMARY_DEPTH = 5


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    images: Tensor
    outputs: Tensors


class CudaGraphRunner:
    """Runs each variant and shape of a step eagerly `EAGER_CALLS` times, and from then on as a graph.

    A replay runs no Python, so a step that synchronizes with the device or changes host state stays eager.
    """

    def __init__(self) -> None:
        self._call_counts: Counter[Hashable] = Counter()
        self._capturable_keys: set[Hashable] = set()
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._thread_state = threading.local()
        self._stream: Any = None
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def __reduce__(self) -> tuple[type, tuple]:
        return CudaGraphRunner, ()  # graphs point into the original's memory, so a copy captures again

    def run(self, step: Step, variant: Hashable, images: Tensor, owner: nn.Module) -> Tensors:
        """Run or replay `step` on `images`, and return its outputs.

        Args:
            step: A function from a batch to a tuple of tensors or None.
            variant: Identifies the control flow of `step`; each value gets its own graph.
            images: The batch, on the GPU.
            owner: The module whose host state `step` must leave unchanged to be captured.
        """
        key = (variant, images.shape)
        self._call_counts[key] += 1
        # Capture cannot create a thread's cuBLAS and cuDNN handles, so it first runs the step eagerly.
        eager_keys = vars(self._thread_state).setdefault("eager_keys", set())
        can_capture = key in self._capturable_keys and key in eager_keys
        if can_capture and key not in self._graphs and self._has_capacity(len(images)):
            self._graphs[key] = self._capture(step, images)
        if captured := self._graphs.get(key):
            captured.images.copy_(images)
            captured.graph.replay()
            return tuple(None if output is None else output.clone() for output in captured.outputs)
        eager_keys.add(key)
        if self._call_counts[key] != EAGER_CALLS:
            return step(images)
        before = snapshot_host_state(owner, images.device)
        outputs, has_synchronized = _run_with_sync_detection(step, images)
        if not has_synchronized and snapshot_host_state(owner, images.device) == before:
            self._capturable_keys.add(key)
        return outputs

    def _has_capacity(self, batch_size: int) -> bool:
        graph_count = sum(len(captured.images) == batch_size for captured in self._graphs.values())
        return graph_count < MAX_GRAPHS_PER_BATCH_SIZE and len(self) < MAX_GRAPHS

    def _capture(self, step: Step, images: Tensor) -> _CapturedGraph:
        if not self._graphs:  # the graphs never overlap, so they share their working memory
            self._stream = torch.cuda.Stream()
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        images = images.clone()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # freeing another method's graph would abort the capture
        try:
            # A data loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return _CapturedGraph(graph, images, step(images))
        except RuntimeError as error:
            error.add_note('This happened while recording a CUDA graph. The engine "eager" records none.')
            raise
        finally:
            if was_gc_enabled:
                gc.enable()


def run_on_parallel_streams(first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Return `(first(), second())`, on separate streams during graph capture.

    `first` must not train, draw random numbers, or read the results of `second`.
    """
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return first(), second()
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = first()
    results = result, second()
    main.wait_stream(side)
    return results


def snapshot_host_state(owner: nn.Module, device: torch.device) -> list[object]:
    """Return a comparable summary of the state that a replay on `device` would not update.

    It covers the attributes and tensor addresses of `owner`, and the global random number generators.
    """
    attributes = [
        _summarize_value(value, device) for module in owner.modules() for value in vars(module).values()
    ]
    addresses = [tensor.data_ptr() for tensor in (*owner.parameters(), *owner.buffers())]
    numpy_state: Any = np.random.get_state()
    generators = [torch.get_rng_state().tolist(), random.getstate(), numpy_state[1].tolist(), numpy_state[2]]
    return [attributes, addresses, generators]


def _summarize_value(value: object, device: torch.device, depth: int = MAX_SUMMARY_DEPTH) -> object:
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), None if value.device == device else value._version
    if isinstance(value, torch.optim.Optimizer):
        return object()  # never equal: an optimizer counts its steps on the host
    if isinstance(
        value, np.ndarray | np.generic | np.random.Generator | np.random.RandomState | random.Random
    ):
        return pickle.dumps(value)
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if depth and isinstance(value, dict | list | tuple | set | deque):
        return [
            _summarize_value(item, device, depth - 1)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
    if depth and hasattr(value, "__dict__") and not callable(value):  # modules are visited by the caller
        return _summarize_value(vars(value), device, depth - 1)
    return id(value)


def _run_with_sync_detection(step: Step, images: Tensor) -> tuple[Tensors, bool]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(max(previous_mode, 1))
        try:
            outputs = step(images)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return outputs, any("called a synchronizing" in str(warning.message) for warning in caught or ())
