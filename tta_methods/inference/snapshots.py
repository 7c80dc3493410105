"""The snapshot history of a state file: numbered copies of it in a directory beside it."""

import filecmp
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from tta_methods.console import logger
from tta_methods.io.files import TEMPORARY_PREFIX, remove_path
from tta_methods.io.ownership import OwnershipError, remove_output, warn_if_not_owned, write_output
from tta_methods.io.states import STATE

SNAPSHOT_NAME = re.compile(r"(\d+)-\d{8}T\d{6}Z\.safetensors")  # the sequence number and the UTC time


class SnapshotHistory:
    """Schedules snapshots and bounds their number. The caller must hold the lock on `state_path`.

    Args:
        state_path: The state file.
        interval_seconds: The time between timed snapshots, or None for none.
        max_count: The number of snapshots to keep, besides the pinned one.

    Attributes:
        pinned_name: The file name of a snapshot that is never deleted.
        failure_count: The number of timed snapshots that could not be written.
    """

    def __init__(self, state_path: Path, interval_seconds: float | None, max_count: int) -> None:
        self.directory = state_path.with_name(f"{state_path.name}.snapshots")
        self.interval_seconds = interval_seconds
        self.pinned_name: str | None = None
        self.failure_count = 0
        self._state_path = state_path
        self._max_count = max_count
        self._last_snapshot_time = time.monotonic()

    def list_snapshots(self) -> list[Path]:
        """Return the paths of the snapshots, oldest first."""
        paths = (path for path in self.directory.glob("*") if SNAPSHOT_NAME.fullmatch(path.name))
        return sorted(paths, key=_parse_sequence_number)

    def pin_snapshot(self, path: Path) -> None:
        """Exempt `path` from deletion in place of the pinned snapshot, if it is in the history."""
        if path.parent.resolve() == self.directory.resolve():
            self.pinned_name = path.name

    def save_snapshot(self, save_state: Callable[[], None], prune: bool = True) -> Path:
        """Call `save_state`, which replaces the state file, and return the path of that file's snapshot.

        If `prune` is true, the oldest snapshots beyond `max_count` are deleted.
        """
        self._last_snapshot_time = time.monotonic()
        if self._state_path.exists() and not any(
            filecmp.cmp(self._state_path, path, shallow=False) for path in reversed(self.list_snapshots())
        ):
            self._copy_state_file()  # Its content would otherwise be lost.
        # The state file comes first, so that after a crash it is never older than the latest snapshot.
        save_state()
        snapshot = self._copy_state_file()
        for path in self.list_snapshots()[: -self._max_count] if prune else ():
            if path.name != self.pinned_name:
                with warn_if_not_owned():
                    remove_output(path, STATE)
        return snapshot

    def save_snapshot_if_due(self, save_state: Callable[[], None]) -> None:
        """Call `save_snapshot(save_state)` once the interval has passed. A failure is logged, not raised."""
        if self.interval_seconds and time.monotonic() - self._last_snapshot_time >= self.interval_seconds:
            try:
                self.save_snapshot(save_state)
            except (OSError, OwnershipError) as error:
                self.failure_count += 1
                logger.warning(f"The timed snapshot failed; next try in {self.interval_seconds:g} s. {error}")

    def _copy_state_file(self) -> Path:
        for temporary in self.directory.glob(f"{TEMPORARY_PREFIX}*"):  # left by a killed process
            remove_path(temporary)
        number = max(map(_parse_sequence_number, self.list_snapshots()), default=0) + 1
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._state_path.stat().st_mtime))
        path = self.directory / f"{number:06}-{timestamp}.safetensors"
        with write_output(path, STATE) as temporary:
            shutil.copyfile(self._state_path, temporary)
        return path


def _parse_sequence_number(path: Path) -> int:
    return int(path.name.partition("-")[0])
