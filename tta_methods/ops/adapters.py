"""ViDA adapters (Liu et al., 2024): a low-rank and a high-rank linear branch beside a layer."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tta_methods.errors import InputError
from tta_methods.models.key_conversion import MERGED_ADAPTERS
from tta_methods.models.model_copy import copy_model


class Adapter(nn.Module):
    """A weight parametrization, W → W + s₁U₁D₁ + s₂U₂D₂. Linear branches can be added to the weight itself.

    On a convolution, a branch equals a narrow convolution followed by a 1 × 1 convolution.

    Args:
        weight: The weight to adapt, for its shape and device.
        ranks: The rank of each branch.
    """

    def __init__(self, weight: Tensor, ranks: Sequence[int]) -> None:
        super().__init__()
        self.scales: Iterable[float | Tensor] = [1.0] * len(ranks)
        self.down = nn.ParameterList()
        self.up = nn.ParameterList()
        for rank in ranks:
            self.down.append((torch.randn(rank, weight[0].numel()) / rank**2).to(weight.device))
            self.up.append(weight.new_zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        """Return `weight` plus the scaled branches."""
        for scale, up, down in zip(self.scales, self.up, self.down, strict=True):
            weight = weight + (scale * up @ down).view_as(weight)
        return weight


def inject_adapters(layers: Iterable[nn.Linear | nn.Conv2d], ranks: Sequence[int]) -> list[nn.Parameter]:
    """Add an adapter with `ranks` to each of `layers`, in place, and return the new parameters.

    An adapter that was merged into a layer's checkpoint is restored; any other starts at zero.
    """
    parameters: list[nn.Parameter] = []
    for layer in layers:
        adapter = Adapter(layer.weight, ranks)
        if stored := vars(layer).pop(MERGED_ADAPTERS, None):
            _unmerge_adapter(adapter, layer.weight, stored)
        parametrize.register_parametrization(layer, "weight", adapter)
        type(layer).__getstate__ = _raise_pickling_error  # type: ignore[method-assign]
        parameters += adapter.parameters()
    return parameters


def _raise_pickling_error(self: object) -> object:
    raise InputError(
        "A method with adapters cannot be pickled, since torch creates a new class for each adapted layer. "
        "Save its copy_state() instead."
    )


@torch.no_grad()
def _unmerge_adapter(adapter: Adapter, weight: Tensor, stored: Sequence[tuple[Tensor, Tensor]]) -> None:
    ranks = [len(down) for down in adapter.down]
    stored_ranks = [len(down) for down, _ in stored]
    if ranks != stored_ranks:
        raise InputError(
            f"The checkpoint's adapters have the ranks {stored_ranks}, but the settings ask for {ranks}."
        )
    for down, up, (stored_down, stored_up) in zip(adapter.down, adapter.up, stored, strict=True):
        weight.sub_(up.copy_(stored_up) @ down.copy_(stored_down))


def scale_adapters(root: nn.Module, scales: Tensor) -> None:
    """Set the branch `scales`, shape `(branches,)`, of every adapter under `root`."""
    for module in root.modules():
        if isinstance(module, Adapter):
            module.scales = scales.unbind()


@torch.no_grad()
def merge_adapters(network: nn.Module) -> nn.Module:
    """Return a frozen copy of `network` with its adapters merged into the weights."""
    merged = copy_model(network).requires_grad_(False)
    for layer in list(merged.modules()):
        is_parametrized = parametrize.is_parametrized(layer, "weight")
        if is_parametrized and any(isinstance(module, Adapter) for module in layer.modules()):
            # `remove_parametrizations` would modify the class, which the copy shares with `network`.
            weight = layer.weight
            original_class = parametrize.type_before_parametrizations(layer)
            layer.__class__ = original_class
            del layer.parametrizations
            layer.weight = nn.Parameter(cast(Tensor, weight), requires_grad=False)
    return merged
