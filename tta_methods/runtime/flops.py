"""FLOP counting, and the measurement of peak matrix multiplication throughput."""

import time
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from tta_methods.runtime.device import Runtime

GPU_MATRIX_SIZE = 8192
CPU_MATRIX_SIZE = 2048
REPEAT_COUNT = 6

_aten = torch.ops.aten
# Torch has formulas only for the GPU's attention kernels. The CPU's take the same leading arguments.
_FORMULAS = flop_registry | {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        _aten._scaled_dot_product_flash_attention
    ],
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _aten._scaled_dot_product_flash_attention_backward
    ],
}


class FlopCounter(TorchDispatchMode):
    """Counts FLOPs in `total`. Torch's counter uses module hooks, which `autograd.grad` rejects."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(function.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


@cache
def measure_matmul_throughput(device: torch.device, precision: str) -> float:
    """Return the FLOP/s of the fastest of several large products on `device` in `precision`."""
    size = GPU_MATRIX_SIZE if device.type == "cuda" else CPU_MATRIX_SIZE
    runtime = Runtime(device, precision)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else None)
    seconds = []
    for _ in range(REPEAT_COUNT):
        runtime.synchronize()
        start_time = time.perf_counter()
        matrix @ matrix
        runtime.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(seconds)
