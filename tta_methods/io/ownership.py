"""Decide whether an output path may be replaced, and lock it against other writers.

A command calls `validate_output` or `lock_output` before its work, and `write_output` for each file. Caches
and run directories get unique names from this package, so their writers call `atomic_write` directly.
"""

import gc
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from filelock import FileLock, Timeout

from tta_methods.errors import InputError
from tta_methods.io.files import (
    TEMPORARY_PREFIX,
    annotate_os_error,
    atomic_write,
    hash_file,
    hash_values,
    remove_path,
)
from tta_methods.io.migrations import is_legacy_temporary_file

LOCK_TIMEOUT_SECONDS = 6  # The workers of a killed process inherit its locks, and exit within 5 seconds.
MANIFEST_FILE = ".tta_methods-outputs"
MANIFEST_VERSION = 1


class OwnershipError(InputError):
    """An output path is an input, is locked, or holds something that its writer may not replace."""


@dataclass(frozen=True)
class OutputKind:
    """A type of output file.

    `description` is a noun phrase for error messages. `matches_content` returns whether an existing file is
    an output of this kind; a parse error counts as false, and by default no file matches.

    If `is_editable` is true, `write_output` appends the file's hash to a manifest in its directory, and a
    file whose hash is not listed there is never replaced. `matches_content` then applies only to file names
    that the manifest lacks, such as those written by releases before 0.5.0.
    """

    description: str
    matches_content: Callable[[Path], bool] = lambda path: False
    is_editable: bool = False


def validate_output(path: Path, kind: OutputKind, inputs: Iterable[Path] = ()) -> None:
    """Raise `OwnershipError` unless `path` is new or an unedited output of `kind`, and not in `inputs`."""
    validate_disjoint(path, inputs)
    target = _resolve_symlink(path)
    if not target.exists():
        return
    if not target.is_file():
        reason = "exists and is not a regular file"
    elif kind.is_editable and (recorded_hashes := _read_recorded_hashes(target)):
        reason = "" if hash_file(target) in recorded_hashes else "was edited after tta_methods wrote it"
    else:
        reason = "" if _matches_content(target, kind) else f"exists and is not {kind.description}"
    if reason:
        raise OwnershipError(
            f"{path} {reason}, so it is not replaced. Move it, or choose another output path."
        )


def validate_disjoint(path: Path, others: Iterable[Path]) -> None:
    """Raise `OwnershipError` if the output `path` is, links to or contains one of `others`."""
    for other in others:
        is_same_file = path.exists() and other.exists() and path.samefile(other)
        if is_same_file or Path(os.path.realpath(other)).is_relative_to(os.path.realpath(path)):
            raise OwnershipError(
                f"The output {path} is or contains {other}, which is also in use. Choose another output path."
            )


@contextmanager
def write_output(path: Path, kind: OutputKind, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path`, or the target of a symbolic link at `path`.

    `path` must pass `validate_output` as an output of `kind`. `durable` syncs the content to disk first.
    """
    target = _resolve_symlink(path)
    with atomic_write(target, durable) as temporary:
        yield temporary
        validate_output(path, kind)
        if kind.is_editable:
            # Append before the rename, so that the old and the new content are both listed after a crash.
            with target.with_name(MANIFEST_FILE).open("a", encoding="ascii") as manifest:
                manifest.write(f"\n{_get_manifest_prefix(target)}{hash_file(temporary)}")


def remove_output(path: Path, kind: OutputKind) -> None:
    """Delete `path` if it may be replaced as an output of `kind`, and raise `OwnershipError` otherwise."""
    validate_output(path, kind)
    path.unlink(missing_ok=True)


@contextmanager
def warn_if_not_owned() -> Iterator[None]:
    """Log an `OwnershipError` and continue. For a secondary output, which must not fail the whole command."""
    try:
        yield
    except OwnershipError as error:
        logging.getLogger(__name__).warning(str(error))


class OutputLock:
    """An exclusive lock on one output, released by `release`, garbage collection or process exit."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = target = Path(os.path.realpath(path))
        if target in _active_locks:
            gc.collect()  # The holder may be unreachable, but part of a reference cycle.
        if target in _active_locks and timeout >= 0:
            raise OwnershipError(
                f"{path} is locked by another writer in this process. If it is a Predictor, call close()."
            )
        self._file_lock = FileLock(target.with_name(f".{target.name}.lock"), thread_local=False)
        with annotate_os_error(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target.parent).close()  # Fails if the directory is read-only.
            with suppress(Timeout):
                self._file_lock.acquire(timeout)
        if not self._file_lock.is_locked:
            raise OwnershipError(f"Another process is using {path}.")
        _active_locks[target] = self

    def release(self) -> None:
        """Release the lock, if it is still held."""
        if self._file_lock.is_locked:
            _active_locks.pop(self.path, None)
            self._file_lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


_active_locks: WeakValueDictionary[Path, OutputLock] = WeakValueDictionary()


def lock_output(path: Path, kind: OutputKind, inputs: Iterable[Path] = (), wait: bool = False) -> OutputLock:
    """Call `validate_output(path, kind, inputs)`, lock `path`, and delete killed writers' temporary files.

    A read-only file or directory is refused. If `wait` is true, block until another writer releases the lock.
    """
    validate_output(path, kind, inputs)
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise OwnershipError(f"Cannot write {path}: the file is read-only.")
    lock = OutputLock(path, -1 if wait else LOCK_TIMEOUT_SECONDS)
    _remove_temporary_files(lock.path)
    return lock


def _remove_temporary_files(path: Path) -> None:
    """Delete what killed writers of `path` left. The caller must hold the lock on `path`."""
    prefix = f"{TEMPORARY_PREFIX}{hash_values(path.name)}-"
    for temporary in path.parent.glob(f"{TEMPORARY_PREFIX}*"):
        if temporary.name.startswith(prefix) or is_legacy_temporary_file(temporary):
            remove_path(temporary)


def _resolve_symlink(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _matches_content(path: Path, kind: OutputKind) -> bool:
    try:
        return bool(kind.matches_content(path))
    except Exception:  # Each parser has its own exception types for a file in another format.
        return False


def _get_manifest_prefix(path: Path) -> str:
    return f"{MANIFEST_VERSION} {hash_values(path.name)} "


def _read_recorded_hashes(path: Path) -> set[str]:
    manifest, prefix = path.with_name(MANIFEST_FILE), _get_manifest_prefix(path)
    lines = manifest.read_text("ascii", "replace").splitlines() if manifest.exists() else []
    return {line.removeprefix(prefix) for line in lines if line.startswith(prefix)}
