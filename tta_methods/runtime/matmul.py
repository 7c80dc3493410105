"""A linear layer that uses oneDNN in fp32 on Zen 5, where torch's default, MKL, has half its speed."""

import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

ZEN_5_CPU_FAMILY = 26
MIN_MULTIPLICATION_COUNT = 2**22  # below this, oneDNN's overhead exceeds its gain


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(inputs, weight, bias)`, computed by oneDNN where that is faster."""
    is_fp32_on_cpu = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32
    if (
        torch.compiler.is_compiling()
        or not is_fp32_on_cpu
        or torch.is_autocast_enabled("cpu")
        or inputs.numel() * len(weight) < MIN_MULTIPLICATION_COUNT
        or not prefers_onednn()
    ):
        return F.linear(inputs, weight, bias)
    return _OneDnnLinear.apply(inputs.flatten(0, -2), weight, bias).unflatten(0, inputs.shape[:-1])


@cache
def prefers_onednn() -> bool:
    """Return whether the CPU is Zen 5 or later, even with AVX-512 hidden. On Zen 3, oneDNN is slower."""
    description = platform.processor()  # has the vendor and family on Windows
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        description = file.read(200)
    family = re.search(r"family\D+(\d+)", description, re.IGNORECASE)
    is_recent = "AuthenticAMD" in description and family is not None and int(family[1]) >= ZEN_5_CPU_FAMILY
    return is_recent and torch.backends.mkldnn.is_available()


def _apply_onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """rows · weightᵀ + bias"""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if context.needs_input_grad[1] else None, weight)
        return _apply_onednn_linear(rows, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        rows, weight = context.saved_tensors
        needs_rows_grad, needs_weight_grad, needs_bias_grad = context.needs_input_grad
        return (
            _apply_onednn_linear(gradient, weight.T) if needs_rows_grad else None,
            _compute_weight_gradient(gradient, rows) if needs_weight_grad else None,
            gradient.sum(0) if needs_bias_grad else None,
        )


def _compute_weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    """oneDNN is fast only with the narrower operand as its weight."""
    if gradient.shape[1] >= rows.shape[1]:
        return _apply_onednn_linear(gradient.T, rows.T)
    return _apply_onednn_linear(rows.T, gradient.T).T.contiguous()
