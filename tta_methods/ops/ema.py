"""Exponential moving averages of weights, for a teacher or for regularization toward the source model."""

from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from tta_methods.runtime.bf16_copies import mark_changed
from tta_methods.runtime.engine import can_read_without_sync, is_reference_engine
from tta_methods.runtime.finite_check import FiniteCheck
from tta_methods.runtime.fused_update import EmaTarget


def clone_frozen_parameters(parameters: Iterable[Tensor]) -> nn.ParameterList:
    """Return copies of `parameters` that need no gradient, as a module that is part of the state."""
    return nn.ParameterList(
        nn.Parameter(parameter.detach().clone(), requires_grad=False) for parameter in parameters
    )


class Ema:
    """θ' ← α θ' + (1 − α) θ, for pairs of tensors.

    Args:
        averages: The tensors θ'.
        currents: The tensors θ.
        decay: α, or a function that maps θ to it.
        finite: The method's finite check, which can skip the update.
    """

    def __init__(
        self,
        averages: Iterable[Tensor],
        currents: Iterable[Tensor],
        decay: float | Callable[[Tensor], float],
        finite: FiniteCheck,
    ) -> None:
        self.finite = finite
        self.pairs = [
            (current, EmaTarget(average, decay(current) if callable(decay) else decay))
            for average, current in zip(averages, currents, strict=True)
        ]

    @torch.no_grad()
    def update(self, done: Container[Tensor] = (), only_if: Tensor | None = None) -> None:
        """Update the averages in place.

        Args:
            done: The currents whose averages a fused optimizer step has already updated.
            only_if: A boolean scalar. If it is false, nothing changes.
        """
        skip = self.finite.get_skip_flag(only_if)
        if can_read_without_sync(skip) and skip:
            return
        groups: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
        for current, (average, decay) in self.pairs:
            if current not in done:
                averages, currents = groups.setdefault(decay, ([], []))
                averages.append(average)
                currents.append(current)
        for decay, (averages, currents) in groups.items():
            if is_reference_engine():
                torch._foreach_lerp_(averages, currents, 1 - decay)
                continue
            # Fused SGD with these arguments computes θ' − (1 − α)(θ' − θ).
            # Unlike `_foreach_lerp_`, it can be skipped by a flag on the device.
            sgd(
                averages, currents, [None] * len(averages),
                lr=1 - decay, weight_decay=1, maximize=True, momentum=0, dampening=0, nesterov=False,
                fused=True, found_inf=skip,
            )  # fmt: skip
            mark_changed(averages)
