"""State files: a method's state as safetensors, with the metadata of the run that it belongs to."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from tta_methods.errors import InputError, validate_format_version
from tta_methods.io.migrations import migrate_state_file
from tta_methods.io.ownership import OutputKind, write_output
from tta_methods.io.tensor_files import read_metadata, read_tensors, write_tensors

FORMAT_VERSION = 2
STATE_METADATA_KEY = "tta_methods_run"
METHOD_PREFIX = "method."
StateMetadata = dict[str, Any]
STATE = OutputKind("a saved state", lambda path: STATE_METADATA_KEY in read_metadata(path))


def write_state(
    path: Path,
    state: Mapping[str, Any],
    metadata: StateMetadata,
    header: Mapping[str, str] | None = None,
    **tensors: Tensor,
) -> None:
    """Write a state file atomically.

    Args:
        path: The file to create or replace.
        state: A snapshot from the method's `copy_state`.
        metadata: JSON values, such as the position in the stream.
        header: Other entries of the file's header, which describe some of `tensors`.
        **tensors: Other tensors to store, such as the predictions so far.
    """
    tensors |= {METHOD_PREFIX + name: tensor for name, tensor in state["tensors"].items()}
    metadata = {"format_version": FORMAT_VERSION, "state": {**state, "tensors": None}, **metadata}
    with write_output(path, STATE) as temporary:
        write_tensors(temporary, tensors, {**(header or {}), STATE_METADATA_KEY: json.dumps(metadata)})


def read_state_metadata(path: Path) -> StateMetadata:
    """Return the metadata of the state file at `path`, without reading its tensors."""
    with _wrap_state_errors(path):
        return _parse_state(read_metadata(path), {}, path)[0]


def read_state(path: Path) -> tuple[dict[str, Any], StateMetadata, dict[str, Tensor]]:
    """Return the method's state, the metadata and the other tensors of the state file at `path`."""
    with _wrap_state_errors(path):
        tensors, header = read_tensors(path)
        metadata, tensors = _parse_state(header, tensors, path)
    method_names = [name for name in tensors if name.startswith(METHOD_PREFIX)]
    state = metadata["state"] | {
        "tensors": {name.removeprefix(METHOD_PREFIX): tensors.pop(name) for name in method_names}
    }
    return state, metadata, tensors


def _parse_state(
    header: dict[str, str], tensors: dict[str, Tensor], path: Path
) -> tuple[StateMetadata, dict[str, Tensor]]:
    metadata = json.loads(header[STATE_METADATA_KEY])
    validate_format_version(metadata["format_version"], FORMAT_VERSION, path)
    return migrate_state_file(metadata, tensors, path.stat().st_mtime_ns)


@contextmanager
def _wrap_state_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a saved state. Move it to start again.") from error
