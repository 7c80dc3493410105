"""Progress bars and log messages."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from tta_methods.io.files import annotate_os_error
from tta_methods.io.path_names import abbreviate_home

logger = logging.getLogger("tta_methods")


def create_progress_bar() -> Progress:
    """Return a progress bar that counts items. Each task requires a text field `status_text`."""
    status_text = TextColumn("{task.fields[status_text]}", markup=False)
    return _create_bar(MofNCompleteColumn(), status_text, TimeRemainingColumn(), TextColumn("left"))


def create_transfer_bar() -> Progress:
    """Return a progress bar that shows bytes and the transfer speed."""
    return _create_bar(DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())


def _create_bar(*columns: ProgressColumn) -> Progress:
    """Return a transient progress bar that is disabled unless stderr is a terminal."""
    console = Console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    return Progress(
        description, BarColumn(), *columns, console=console, transient=True, disable=not console.is_terminal
    )


class LogFileHandler(logging.Handler):
    """Appends to `path`. Unlike `logging.FileHandler`, a write error is raised, naming the file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        """Append `record` to the file, with the home directory abbreviated."""
        with (
            annotate_os_error(self.path),
            self.path.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            print(abbreviate_home(self.format(record)), file=file)


class ConsoleHandler(logging.Handler):
    """Prints to the current `sys.stderr`, which a live progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print `record`."""
        print(self.format(record), file=sys.stderr)


@contextmanager
def attach_log_handler(handler: logging.Handler) -> Iterator[None]:
    """Send the package's INFO messages to `handler` inside the context, and close it on exit."""
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()
