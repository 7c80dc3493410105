"""Stochastic restore (Wang et al., 2022)."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from tta_methods.runtime.bf16_copies import mark_changed
from tta_methods.runtime.finite_check import FiniteCheck
from tta_methods.runtime.generator import Generator

ALIGNMENT = 64  # elements; vectorized kernels need each tensor to start at an aligned address


class StochasticRestore(nn.Module):
    """Resets each scalar weight to its source value, independently, on each call.

    The parameters become views of one contiguous block, so that a few kernels serve all of them.

    Args:
        parameters: The weights, whose current values are the source values.
        rate: The probability of a reset.
        generator: The method's random generator.
        finite: The method's finite check, which can skip the reset.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], rate: float, generator: Generator, finite: FiniteCheck
    ) -> None:
        super().__init__()
        self.rate = rate  # a tuple, so that they do not register as submodules
        self.shared = (generator, finite)
        self.restored = list(parameters) if rate else []
        for index, parameter in enumerate(self.restored):
            self.register_buffer(f"source{index}", parameter.detach().flatten().clone())
        if self.restored:
            self._pack_parameters()

    @torch.no_grad()
    def forward(self) -> None:
        """Reset a random subset of the weights, in place."""
        generator, finite = self.shared
        if not self.restored:
            return
        if not all(
            parameter.untyped_storage() is self.values.untyped_storage() for parameter in self.restored
        ):
            self._pack_parameters()  # a deep copy, or a move to another device, separated them
        # The gaps between reset indices are geometric, so the cost is proportional to their number.
        expected_count = self.rate * len(self.values)
        scratch_index = len(self.values) - 1
        samples = generator.uniform(math.ceil(expected_count + 6 * math.sqrt(expected_count) + 6))
        indices = ((samples.log() / math.log1p(-self.rate)).long() + 1).cumsum(0) - 1
        indices = indices.clamp(max=scratch_index).masked_fill(finite.tripped > 0, scratch_index)
        self.values.index_copy_(0, indices, self.sources[indices])
        mark_changed(self.restored)

    def _pack_parameters(self) -> None:
        self.values = _flatten_into_block(self.restored)
        self.sources = _flatten_into_block(list(self.buffers()))


def _flatten_into_block(tensors: Sequence[Tensor]) -> Tensor:
    """Make `tensors` views of one vector, whose last element is scratch space."""
    lengths = [ALIGNMENT * math.ceil(tensor.numel() / ALIGNMENT) for tensor in tensors]
    block = tensors[0].new_zeros(sum(lengths) + 1)
    for tensor, chunk in zip(tensors, block[:-1].split(lengths), strict=True):
        tensor.data = chunk[: tensor.numel()].view_as(tensor).copy_(tensor.detach())
    return block
