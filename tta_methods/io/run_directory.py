"""Select and lock the directory of a run: an unfinished one that it can resume, or else a new one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from tta_methods.errors import InputError
from tta_methods.io.files import TEMPORARY_PREFIX, remove_path
from tta_methods.io.ownership import LOCK_TIMEOUT_SECONDS
from tta_methods.io.results import RESULT_FILE, RunResult, read_result

STATE_FILE = "state.safetensors"
UNFINISHED_MARKER_PREFIX = ".unfinished-"  # followed by the run's id
LOCK_FILE = ".lock"


class SupportsRunIdentity(Protocol):
    """Identifies a run, and recognizes the directories that it started."""

    @property
    def id(self) -> str: ...

    def matches_run(self, directory: Path, stored_id: str) -> bool: ...


@contextmanager
def claim_run_directory(
    save_dir: Path, stem: str, identity: SupportsRunIdentity, can_resume: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield a run directory under an exclusive lock, which the system releases if the process is killed.

    Args:
        save_dir: The parent of all run directories.
        stem: The start of a new directory's name.
        identity: Selects the unfinished directories of this run.
        can_resume: Returns whether the run can resume in a given unfinished directory.
    """
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    for directory in find_unfinished_directories(save_dir, identity):
        try:
            lock = FileLock(directory / LOCK_FILE).acquire(timeout=max(0, deadline - time.monotonic()))
        except Timeout:
            continue
        with lock:
            # Another process may have finished the run since the search.
            if not (directory / RESULT_FILE).exists() and can_resume(directory):
                yield from _mark_unfinished(directory, identity.id)
                return
    directory = _create_directory(save_dir, stem)
    with FileLock(directory / LOCK_FILE):
        yield from _mark_unfinished(directory, identity.id)


def find_unfinished_directories(save_dir: Path, identity: SupportsRunIdentity) -> list[Path]:
    """Return the unfinished directories of the run `identity` in `save_dir`, newest first."""
    markers = save_dir.glob(f"*/{UNFINISHED_MARKER_PREFIX}*")
    directories = {
        marker.parent
        for marker in markers
        if not marker.with_name(RESULT_FILE).exists()
        and identity.matches_run(marker.parent, marker.name.removeprefix(UNFINISHED_MARKER_PREFIX))
    }
    return sorted(directories, reverse=True)


def list_finished_runs(save_dir: Path) -> Iterator[RunResult]:
    """Yield the valid results in `save_dir`, by descending directory name."""
    for path in sorted(save_dir.glob(f"*/{RESULT_FILE}"), reverse=True):
        with suppress(InputError):
            yield read_result(path)


def find_finished_run(save_dir: Path, run_id: str, protocol: dict[str, Any]) -> RunResult | None:
    """Return the newest result in `save_dir` that has this `run_id` and `protocol`, if any."""
    for result in list_finished_runs(save_dir):
        if result.run_id == run_id and result.protocol == protocol:
            return result
    return None


def _mark_unfinished(directory: Path, run_id: str) -> Iterator[Path]:
    (directory / f"{UNFINISHED_MARKER_PREFIX}{run_id}").touch()
    for temporary in list(directory.rglob(f"{TEMPORARY_PREFIX}*")):
        remove_path(temporary)
    yield directory
    (directory / STATE_FILE).unlink(missing_ok=True)
    for marker in directory.glob(f"{UNFINISHED_MARKER_PREFIX}*"):
        marker.unlink()


def _create_directory(save_dir: Path, stem: str) -> Path:
    """Create a directory with a unique name, even if another run starts in the same second."""
    save_dir.mkdir(parents=True, exist_ok=True)
    stem = f"{stem}_{time.strftime('%y%m%d_%H%M%S')}"
    attempts = count(1)
    while True:
        attempt = next(attempts)
        directory = save_dir / (stem if attempt == 1 else f"{stem}_{attempt}")
        with suppress(FileExistsError):
            directory.mkdir()
            return directory
