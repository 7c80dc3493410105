"""A dynamically quantized int8 linear layer, for passes without a gradient on an x86 CPU.

Each row of the inputs and of the weight has its own scale, so no image affects the quantization of another.
The weight is quantized in every call. That is cheap, and leaves no copy to become stale during training.
"""

import torch
from torch import Tensor

from tta_methods.runtime.matmul import linear

MAX_QUANTIZED_VALUE = 127
ZERO_POINT = 128  # inputs are unsigned bytes
# Below these sizes of the layer's smaller dimension and its activations, quantizing costs what int8 saves.
MIN_FEATURES = 128
MIN_ELEMENT_COUNT = 2**17
ROUNDING_OFFSET = 1.5 * 2**23  # adding it to a float leaves the nearest integer in the lowest bits


def has_int8() -> bool:
    """Return whether this CPU and torch build have the int8 kernels."""
    return (
        torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available()
    )


def int8_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(inputs, weight, bias)`, in int8 if no gradient is needed and the layer is large."""
    rows = inputs.flatten(0, -2)
    out_features, in_features = weight.shape
    needs_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (inputs, weight, bias)
    )
    min_features = min(out_features, in_features)
    if (
        needs_gradient
        or min_features < MIN_FEATURES
        or min_features * len(rows) < MIN_ELEMENT_COUNT
        or in_features % 2
    ):
        return linear(inputs, weight, bias)
    scales = _compute_scale(torch.maximum(rows.amax(1), -rows.amin(1)))
    # AVX2 adds adjacent pairs of products in 16 bits, which must not overflow.
    magnitudes = weight.abs()
    weight_scales = _compute_scale((magnitudes[:, ::2] + magnitudes[:, 1::2]).amax(1))
    onednn = torch.ops.onednn
    product = onednn.qlinear_pointwise(
        *(_quantize(rows, scales, ZERO_POINT).byte(), 1.0, ZERO_POINT),
        onednn.qlinear_prepack(_quantize(weight, weight_scales, 0).char(), None),
        *(weight_scales, torch.zeros(out_features, dtype=torch.long)),
        *(None, 1.0, 0, torch.float32, "none", [], ""),
    )
    bias = torch.zeros(out_features) if bias is None else bias
    return torch.addcmul(bias, product, scales[:, None], out=product).unflatten(0, inputs.shape[:-1])


def _compute_scale(max_magnitude: Tensor) -> Tensor:
    return (max_magnitude / MAX_QUANTIZED_VALUE).clamp(min=1e-30)


def _quantize(matrix: Tensor, scales: Tensor, zero_point: int) -> Tensor:
    """Return integers whose lowest byte is round(matrix / scales) + zero_point, 3× faster than torch."""
    offset = matrix.new_full(matrix.shape[1:], ROUNDING_OFFSET + zero_point)
    return torch.addcmul(offset, matrix, 1 / scales[:, None]).view(torch.int32)
