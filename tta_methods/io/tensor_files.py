"""Read and write safetensors files.

Reading uses a single file handle. The library's `safe_open` opens a file twice, so a file that another
process replaces in between would appear damaged.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import safetensors.torch
import torch
from torch import Tensor

MAX_HEADER_BYTES = 10**8  # the format's limit


def read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of the safetensors file at `path`, without reading its tensors."""
    with path.open("rb") as file:
        return _read_header_metadata(file)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of the safetensors file at `path`."""
    with path.open("rb") as file:
        metadata = _read_header_metadata(file)
        file.seek(0)
        return safetensors.torch.load(file.read()), metadata


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file with the default permissions.

    Args:
        path: The temporary path that `write_output` yields.
        tensors: Tensors on any device. They may be non-contiguous and may share memory.
        metadata: The text entries of the header.
    """
    # `save_file` writes a randomly named file with mode 0600 beside its target. The staging directory's name
    # starts with that of `path`, so the next writer deletes whatever a killed one leaves.
    with tempfile.TemporaryDirectory(prefix=path.name, dir=path.parent) as staging_directory:
        staged = Path(staging_directory, "tensors")
        safetensors.torch.save_file(_unshare_tensors(tensors), staged, metadata)
        path.touch()
        shutil.copymode(path, staged)
        staged.replace(path)


def hash_tensors(tensors: Mapping[str, Tensor], prefix: str = "") -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `prefix` and of `tensors`, in key order."""
    hasher = hashlib.sha256(prefix.encode())
    for _, tensor in sorted(tensors.items()):
        hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()[:16]


def _unshare_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous tensors with separate storages, as `save_file` requires. Copy only where needed."""
    unshared, storage_addresses = {}, set()
    for name, tensor in tensors.items():
        contiguous = tensor.detach().contiguous()
        address = contiguous.untyped_storage().data_ptr()
        unshared[name] = contiguous.clone() if address in storage_addresses else contiguous
        storage_addresses.add(address)
    return unshared


def _read_header_metadata(file: IO[bytes]) -> dict[str, str]:
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length)) if length <= MAX_HEADER_BYTES else None
    if not isinstance(header, dict):
        raise ValueError("it is not a safetensors file")
    return header.get("__metadata__") or {}
