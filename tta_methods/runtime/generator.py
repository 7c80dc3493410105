"""The random number generator of a method."""

import math

import torch
from torch import Tensor, nn


def _wrap_to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _shift_right(bits: Tensor, bit_count: int) -> Tensor:
    return (bits >> bit_count) & (2 ** (64 - bit_count) - 1)  # the mask drops the copies of the sign bit


_MANTISSA_BITS = 23  # of fp32
_GAMMA = _wrap_to_int64(0x9E3779B97F4A7C15)
_MIXERS = ((30, _wrap_to_int64(0xBF58476D1CE4E5B9)), (27, _wrap_to_int64(0x94D049BB133111EB)))


class Generator(nn.Module):
    """SplitMix64 (Steele, Lea and Flood, 2014) in tensor operations, starting from `seed`.

    Unlike a `torch.Generator`, its whole state is one integer on the device. So a skipped step can be rolled
    back without synchronizing, and a seed or a saved state gives the same numbers on every device.
    """

    position: Tensor

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.register_buffer("position", torch.tensor(seed))
        self.has_drawn = False

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """Return an fp32 tensor of `shape`, uniform in the open interval (`low`, `high`)."""
        count = math.prod(shape)
        self.has_drawn = True
        bits = self.position.add(torch.arange(1, count + 1, device=self.position.device), alpha=_GAMMA)
        self.position.add_(_wrap_to_int64(_GAMMA * count))
        for shift, multiplier in _MIXERS:
            bits = (bits ^ _shift_right(bits, shift)) * multiplier
        # SplitMix64's last xor-shift leaves these top bits as they are.
        unit = (_shift_right(bits, 64 - _MANTISSA_BITS).float() + 0.5) / 2**_MANTISSA_BITS
        return (unit if (low, high) == (0, 1) else low + (high - low) * unit).view(shape)

    def normal(self, *shape: int) -> Tensor:
        """Return an fp32 tensor of `shape` from the standard normal distribution."""
        return convert_uniform_to_normal(self.uniform(*shape))


def convert_uniform_to_normal(uniform: Tensor) -> Tensor:
    """Apply the inverse CDF of the standard normal distribution to `uniform`, in (0, 1)."""
    return math.sqrt(2) * (2 * uniform - 1).erfinv()
