"""Allocator settings, and the measurement of peak memory."""

import ctypes
import gc
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, to be faulted in again at every step."""
    if _GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def trim_heap() -> None:
    """Return the heap's free pages to the system, where glibc is the allocator."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def release_memory(device: torch.device) -> None:
    """Free unused memory on `device`. No method may be alive: its graphs use the cuBLAS workspaces."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.init()
        torch._C._cuda_clearCublasWorkspaces()  # each stream that was ever used keeps one


def reset_peak_memory(device: torch.device) -> None:
    """Restart the measurement of `get_peak_memory` for `device`."""
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif _GLIBC:
        trim_heap()
        with suppress(OSError):  # some sandboxes forbid it, and then the peak is the process's
            Path("/proc/self/clear_refs").write_text("5")


def get_peak_memory(device: torch.device) -> int | None:
    """Return the peak bytes that torch reserved on a GPU `device`, or the peak RSS on Linux, or None."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if _GLIBC and (match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())):
        return 1024 * int(match[1])
    return None
