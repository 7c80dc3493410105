"""The engine of the running step. Shared ops query it to select optimizations, so methods need not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

Engine = Literal["auto", "plain", "eager", "graphs", "compiled"]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A function is compiled for each shape, and for each set of trainable parameters.
MAX_COMPILED_VARIANTS = 256

_current_engine: ContextVar[str] = ContextVar("engine", default="eager")


@contextmanager
def use_engine(engine: str) -> Iterator[None]:
    """Make `engine` the current engine inside the context."""
    token = _current_engine.set(engine)
    try:
        yield
    finally:
        _current_engine.reset(token)


def is_reference_engine() -> bool:
    """Return whether the current engine is "plain", the unoptimized reference."""
    return _current_engine.get() == "plain"


def is_compiled_engine() -> bool:
    """Return whether the current engine is "compiled"."""
    return _current_engine.get() == "compiled"


def can_read_without_sync(tensor: Tensor) -> bool:
    """Return whether to branch on the value of `tensor`.

    On a GPU, reading it stalls the step and prevents graph capture.
    """
    if torch.compiler.is_compiling():
        return False
    return is_reference_engine() or (tensor.device.type == "cpu" and not is_compiled_engine())


def compilable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate `function` so that the compiled engine runs it through `torch.compile`."""

    @wraps(function)
    def dispatch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not is_compiled_engine():
            return function(*args, **kwargs)
        from torch._dynamo import config

        with config.patch(recompile_limit=MAX_COMPILED_VARIANTS):
            return _compile_function(function)(*args, **kwargs)

    return dispatch


@cache
def _compile_function(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False)
