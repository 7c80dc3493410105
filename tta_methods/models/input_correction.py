"""Fixed corrections of a model's input, and their embedding in an exported module.

An embedded correction is a set of buffers of the module, and a forward pre-hook that applies them. The
buffers are in its state dict, so loading that into a module without the correction fails.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.dct import compute_dct, compute_inverse_dct

CORRECTION_PREFIX = "input_correction_"
QUANTILE_LEVELS = (0.01, 0.5, 0.99)
GRID_SIZE = 64  # Pixels are subsampled to between one and two times this side.
EPSILON = 1e-6


class InputCorrection(nn.Module):
    """A fixed linear filter and offset for images of one size, in operators that ONNX supports.

    Args:
        gain: Factor of each DCT coefficient, shape `(channels, height, width)`.
        offset: Added to each channel, shape `(channels, 1, 1)`.
        row_dct: The orthonormal DCT matrix of shape `(height, height)`.
        column_dct: That of shape `(width, width)`.
    """

    gain: Tensor
    offset: Tensor
    row_dct: Tensor
    column_dct: Tensor

    def __init__(self, gain: Tensor, offset: Tensor, row_dct: Tensor, column_dct: Tensor) -> None:
        super().__init__()
        self.register_buffer("gain", gain)
        self.register_buffer("offset", offset)
        self.register_buffer("row_dct", row_dct)
        self.register_buffer("column_dct", column_dct)

    def forward(self, images: Tensor) -> Tensor:
        """Return the corrected `images`, shape `(batch, channels, height, width)`, clamped to [0, 1]."""
        if images.shape[2:] != self.gain.shape[1:]:
            raise InputError(
                f"This model's input correction is for images with a height and width of "
                f"{tuple(self.gain.shape[1:])} pixels, got {tuple(images.shape[2:])}."
            )
        spectrum = compute_dct(images, self.row_dct, self.column_dct) * self.gain
        return (compute_inverse_dct(spectrum, self.row_dct, self.column_dct) + self.offset).clamp(0, 1)


def compute_intensity_quantiles(images: Tensor, is_traceable: bool = True) -> Tensor:
    """Return the `QUANTILE_LEVELS` of the values of each of `images`, shape `(batch, 3)`.

    Unless `is_traceable` is required, as by an export, CPU tensors use NumPy's much faster sort.
    """
    stride = max(1, math.isqrt(images[0, 0].numel()) // GRID_SIZE)
    values = images[..., ::stride, ::stride].flatten(1)
    if is_traceable or not values.is_cpu:
        values = values.sort(1).values
    else:
        values = torch.from_numpy(np.sort(values.detach().numpy()))
    return torch.stack([values[:, round(level * (values.shape[1] - 1))] for level in QUANTILE_LEVELS], dim=1)


class QuantileMatching(nn.Module):
    """Moves the intensity quantiles of each image toward their training range, by a piecewise linear curve.

    Args:
        quantile_range: `InputStatistics.quantile_range`, shape `(2, 3)`.
        strength: The fraction of its distance from that range by which a quantile moves.
    """

    quantile_range: Tensor
    strength: Tensor

    def __init__(self, quantile_range: Tensor, strength: float | Tensor) -> None:
        super().__init__()
        self.register_buffer("strength", torch.as_tensor(strength, dtype=torch.float32), persistent=False)
        self.register_buffer("quantile_range", quantile_range.clone(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the matched `images`, shape `(batch, channels, height, width)`, clamped to [0, 1]."""
        quantiles = compute_intensity_quantiles(images)
        shifts = self.strength * (quantiles.clamp(self.quantile_range[0], self.quantile_range[1]) - quantiles)
        low, median, high = quantiles.T[..., None, None, None]
        low_shift, median_shift, high_shift = shifts.T[..., None, None, None]
        below = ((images - low) / (median - low + EPSILON)).clamp(0, 1) * (median_shift - low_shift)
        above = ((images - median) / (high - median + EPSILON)).clamp(0, 1) * (high_shift - median_shift)
        return (images + low_shift + below + above).clamp(0, 1)


class NormalizedCorrection(nn.Module):
    """Applies `correction`, which takes images in [0, 1], to images normalized with `mean` and `std`."""

    mean: Tensor
    std: Tensor

    def __init__(self, correction: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.correction = correction
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "NormalizedCorrection | None":
        """Return the correction among the `tensors` of a module or a checkpoint, or None if there is none."""
        values = {
            name.removeprefix(CORRECTION_PREFIX): tensor.float()
            for name, tensor in tensors.items()
            if name.startswith(CORRECTION_PREFIX)
        }
        if not values:
            return None
        mean, std = values.pop("mean"), values.pop("std")
        correction_class: Any = InputCorrection if "gain" in values else QuantileMatching
        return cls(correction_class(**values), mean, std)

    def forward(self, images: Tensor) -> Tensor:
        """Return the corrected `images`, normalized and of shape `(batch, channels, height, width)`."""
        with torch.autocast(images.device.type, enabled=False):
            corrected = self.correction(images * self.std + self.mean)
        return ((corrected - self.mean) / self.std).to(images.dtype)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return CPU copies of the tensors that `from_tensors` takes."""
        return {
            CORRECTION_PREFIX + name.rpartition(".")[2]: tensor.cpu().clone(
                memory_format=torch.contiguous_format
            )
            for name, tensor in self.named_buffers(remove_duplicate=False)
        }

    def embed_in(self, network: nn.Module) -> None:
        """Make `network`, which is on the CPU, apply this correction to its input."""
        for name, tensor in self.to_tensors().items():
            network.register_buffer(name, tensor)
        network.register_forward_pre_hook(_correct_first_argument, prepend=True, with_kwargs=True)


def find_input_correction(network: nn.Module) -> NormalizedCorrection | None:
    """Return the correction that is embedded in `network`, if any."""
    return NormalizedCorrection.from_tensors(dict(network.named_buffers(recurse=False)))


def pop_input_correction(network: nn.Module) -> NormalizedCorrection | None:
    """Remove the embedded correction from `network`, and return it if there is one."""
    correction = find_input_correction(network)
    if correction is not None:
        for name in [name for name in network._buffers if name.startswith(CORRECTION_PREFIX)]:
            delattr(network, name)
        for key, hook in list(network._forward_pre_hooks.items()):
            if hook is _correct_first_argument:
                del network._forward_pre_hooks[key], network._forward_pre_hooks_with_kwargs[key]
    return correction


def _correct_first_argument(network: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    correction: Any = find_input_correction(network)
    if args:
        return (correction(args[0]), *args[1:]), kwargs
    name = "pixel_values" if "pixel_values" in kwargs else next(iter(kwargs))
    return args, kwargs | {name: correction(kwargs[name])}
