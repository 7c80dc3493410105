"""Atomic writes, content hashes, and values for JSON and CSV files."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

TEMPORARY_PREFIX = ".writing-"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`, whose file or directory replaces `path` if the block succeeds.

    If `durable` is true, fsync first, so that a power failure leaves either the old or the new content.
    """
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{hash_values(path.name)}-{uuid.uuid4().hex}{path.suffix}")
    with annotate_os_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            for written in (temporary, *temporary.glob("*")) if durable else ():
                if written.is_file():
                    with written.open("rb+") as file:
                        os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            remove_path(temporary)


def remove_path(path: Path) -> None:
    """Delete the file or directory at `path`, if there is one."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def annotate_os_error(path: Path) -> Iterator[None]:
    """Add `path` to any `OSError` from the block. The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error  # A nested writer's message is dropped.
        raise OSError(error.errno, f"Cannot write {path}: {cause}") from error
    except Exception as error:
        # torch.save raises RuntimeError while it handles the OSError; safetensors has only the errno as text.
        if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
            error_number = error.__context__.errno
        else:
            match = re.search(r"\(os error (\d+)\)", str(error))
            error_number = int(match[1]) if match else None
        if error_number is None:
            raise
        raise OSError(error_number, f"Cannot write {path}: {os.strerror(error_number)}") from error


def hash_values(*values: object) -> str:
    """Hash the JSON `values` to 16 hex digits that are the same on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def hash_to_int64(*values: object) -> int:
    """Return `hash_values(*values)` as a non-negative integer that fits int64."""
    return int(hash_values(*values), 16) >> 1


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return the size and modification time of `path`, which detect an edit without reading the file."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def normalize_json(value: object) -> Any:
    """Return `value` after a round trip through JSON, for comparing it with stored values."""
    return json.loads(json.dumps(value))


def format_csv_cell(value: object) -> Any:
    """Return `value` for a CSV file: a float is rounded, and text that starts like a formula is escaped."""
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r", "'")):
        return f"'{value}"
    return value
