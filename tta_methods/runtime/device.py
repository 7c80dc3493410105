"""Selection of the device, precision and engine."""

import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from tta_methods.errors import InputError
from tta_methods.runtime.engine import Engine
from tta_methods.runtime.int8 import has_int8, int8_linear
from tta_methods.runtime.matmul import Linear, linear
from tta_methods.runtime.threads import DEVICE_LOCK, TF32_OVERRIDE
from tta_methods.settings import validate_value

Precision = Literal["auto", "fp32", "bf16", "int8"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    """Where and how a method runs.

    Attributes:
        device: The device of the model and the state.
        precision: The precision of the network's matrix products. Weights and losses are always fp32.
        engine: "plain", "eager", "graphs" or "compiled".
        batch_norm: "pooled" to pool batch norm statistics over small batches, or "batch".
    """

    device: torch.device
    precision: str
    engine: str = "eager"
    batch_norm: str = "batch"

    @classmethod
    def resolve(
        cls, device: str | torch.device = "auto", precision: str = "auto", engine: str = "auto"
    ) -> "Runtime":
        """Validate `device`, `precision` and `engine`, and return the runtime.

        "auto" selects a GPU with CUDA graphs if there is one, and bf16 if the device supports it.
        """
        resolved_device = _resolve_device(str(device).lower())
        precision = validate_value("precision", Precision, precision)
        if precision == "auto":
            precision = "bf16" if _has_bf16(resolved_device) else "fp32"
        engine = validate_value("engine", Engine, engine)
        if engine in ("auto", "graphs"):
            engine = "graphs" if resolved_device.type == "cuda" else "eager"
        runtime = cls(resolved_device, precision, engine)
        if precision == "int8" and not runtime.can_use_int8:
            raise InputError(
                f"int8 needs the eager engine on an x86 CPU with AVX2, and this is the {engine} engine on "
                f"{runtime.describe_hardware()}. Choose another precision."
            )
        return runtime

    @property
    def can_use_int8(self) -> bool:
        """Whether the device and the engine support int8."""
        return self.device.type == "cpu" and self.engine == "eager" and has_int8()

    @property
    def linear(self) -> Linear:
        """The function that computes the linear layers of a ViT's blocks."""
        return int8_linear if self.precision == "int8" else linear

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether steps are captured as CUDA graphs."""
        return self.device.type == "cuda" and self.engine in ("graphs", "compiled")

    @property
    def is_cuda(self) -> bool:
        """Whether the device is a GPU."""
        return self.device.type == "cuda"

    @contextmanager
    def select_device(self) -> Iterator[None]:
        """Make this the current GPU, which streams and graphs belong to, and hold `DEVICE_LOCK`."""
        if self.is_cuda:
            with DEVICE_LOCK, torch.cuda.device(self.device):
                yield
        else:
            yield

    def synchronize(self) -> None:
        """Wait until the device has finished its queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def autocast(self) -> AbstractContextManager[object]:
        """Return the autocast context for the network's forward pass."""
        # A cached cast would outlive an update, or a pass without gradients, inside a caller's autocast.
        return torch.autocast(
            self.device.type, torch.bfloat16, enabled=self.precision == "bf16", cache_enabled=False
        )

    @contextmanager
    def use_full_precision(self) -> Iterator[None]:
        """Disable the caller's autocast and, under fp32, cuDNN's default TF32."""
        with (
            TF32_OVERRIDE.apply_override(disable_tf32=self.precision == "fp32"),
            torch.autocast(self.device.type, enabled=False),
        ):
            yield

    def describe_hardware(self) -> str:
        """Return the GPU's name, or the CPU's instruction set and thread count."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one intra-op thread inside the context."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _resolve_device(name: str) -> torch.device:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return _select_default_device(gpu_count)
    available = ["cpu", *(["cuda"] if gpu_count else []), *(f"cuda:{index}" for index in range(gpu_count))]
    if name not in available:
        raise InputError(f"Device {name!r} is not available. Choose from: auto, {', '.join(available)}.")
    if name != "cpu" and (reason := _describe_missing_kernels(torch.device(name))):
        raise InputError(f"Device {name!r} cannot be used. {reason}")
    return torch.device(name)


def _select_default_device(gpu_count: int) -> torch.device:
    """Return the current GPU, or else the first one that torch has kernels for, or else the CPU."""
    if not gpu_count:
        return torch.device("cpu")
    if not (reason := _describe_missing_kernels(torch.device("cuda"))):
        return torch.device("cuda")
    candidates = (torch.device("cuda", index) for index in range(gpu_count))
    device = next((gpu for gpu in candidates if not _describe_missing_kernels(gpu)), torch.device("cpu"))
    _warn_once(f"Using the device {str(device)!r}. {reason}")
    return device


def _describe_missing_kernels(gpu: torch.device) -> str | None:
    """Return a message if the installed torch has no code that runs on `gpu`, otherwise `None`."""
    architectures = torch.cuda.get_arch_list()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))  # none in a ROCm build
    capability = torch.cuda.get_device_capability(gpu)
    # A binary (sm) runs on later GPUs of its major version; PTX (compute) runs on all later GPUs.
    if not targets or any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    ):
        return None
    if capability < (5, 0):
        advice = "No supported torch release has them."
    elif capability <= (9, 0):
        advice = "Install the CUDA 12.6 build (cu126) of torch and torchvision."
    else:
        advice = "Install a build of torch and torchvision for CUDA 13.0 (cu130) or later."
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu)} (compute "
        f"capability {capability[0]}.{capability[1]}), only for {', '.join(architectures)}. {advice}"
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()
