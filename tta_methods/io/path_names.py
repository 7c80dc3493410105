"""Spellings of paths that can be stored or shared without revealing the user's name."""

import os
import re
from pathlib import Path

from tta_methods.io.files import hash_values


def expand_home(path: str) -> str:
    """Expand a leading `~`, and otherwise return `path` unchanged: `./cifar10` and `cifar10` can differ."""
    return str(Path(path).expanduser()) if path.startswith("~") else path


def abbreviate_home(text: str) -> str:
    """Replace the home directory with `~` at the start of every path in `text`."""
    home = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111 (Path.home raises if there is none)
    if not home:  # the file system's root
        return text
    return re.sub(rf"(?<![\w./\\~-]){re.escape(home)}(?=[/\\]|\.?['\"]?(\s|$))", "~", text)


def get_absolute_path(path: str) -> str:
    """Return `path` as an absolute path, for comparing and hashing. An empty `path` stays empty."""
    return path and str(Path(path).absolute())


def get_path_id(path: Path) -> str:
    """Return `<name>#<hash>`, which identifies the absolute `path` without naming its parents."""
    return f"{path.name}#{hash_values(str(path))}"
