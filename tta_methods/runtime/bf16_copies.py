"""Cached bf16 copies of weights, cast when a weight changes instead of in every forward pass.

A copy replaces its weight in the autograd graph, so the gradient is in bf16 and needs no cast either.
Staleness is detected by torch's version counter, which `.data` writes and fused kernels do not increment.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_tta_bf16"


@dataclass
class Bf16Copy:
    """A bf16 `tensor`, and the `version` counter of its weight at the time of the cast."""

    tensor: Tensor
    version: int


def create_bf16_copies(weights: Iterable[Tensor]) -> None:
    """Attach a bf16 copy to each of `weights`."""
    for weight in weights:
        copy = weight.detach().bfloat16().requires_grad_(weight.requires_grad)
        setattr(weight, _ATTRIBUTE, Bf16Copy(copy, weight._version))


def get_bf16_copy(weight: Tensor | None) -> Any:
    """Return the bf16 copy of `weight` if it has one, otherwise `weight`."""
    copy = getattr(weight, _ATTRIBUTE, None)
    return copy.tensor if copy else weight


def has_bf16_copy(weight: Tensor) -> bool:
    """Return whether `weight` has a bf16 copy."""
    return hasattr(weight, _ATTRIBUTE)


def mark_changed(weights: Iterable[Tensor]) -> None:
    """Invalidate the copies of `weights` after a write that did not increment their version counters."""
    torch.autograd.graph.increment_version([weight for weight in weights if has_bf16_copy(weight)])


def mark_fresh(weight: Tensor) -> None:
    """Record that the copy of `weight` is up to date."""
    getattr(weight, _ATTRIBUTE).version = weight._version


def refresh_bf16_copies(weights: Iterable[Tensor]) -> None:
    """Recast the stale copies of `weights`."""
    stale = [
        weight
        for weight in weights
        if (copy := getattr(weight, _ATTRIBUTE, None)) and copy.version != weight._version
    ]
    if stale:
        with torch.no_grad():
            torch._foreach_copy_([get_bf16_copy(weight) for weight in stale], stale)
        for weight in stale:
            mark_fresh(weight)
