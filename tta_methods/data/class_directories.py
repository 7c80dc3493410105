"""List the image files in a directory tree, and label them by their class directories."""

import logging
import os
import re
import unicodedata
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

from PIL import Image

from tta_methods.data.decoding import list_readable_formats, open_image
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.io.files import hash_values

# Image formats that Pillow cannot decode without a plug-in. They are reported apart from non-image files.
UNSUPPORTED_SUFFIXES = {
    ".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".orf", ".raf", ".rw2",
}  # fmt: skip
SYSTEM_FILE_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini")

logger = logging.getLogger(__name__)


@dataclass
class DirectoryListing:
    """The files under a directory, as relative POSIX paths. Hidden files and directories are excluded.

    Attributes:
        images: Files that Pillow can decode.
        unsupported_images: Files with one of `UNSUPPORTED_SUFFIXES`.
        other_files: All other files, and unreadable directories with a trailing slash.
    """

    images: list[str] = field(default_factory=list)
    unsupported_images: list[str] = field(default_factory=list)
    other_files: list[str] = field(default_factory=list)

    @classmethod
    def from_directory(cls, root: Path) -> "DirectoryListing":
        """Return the recursive listing of `root`. A directory with symlinks to it is listed once."""
        listing = cls()
        queue = deque([Path()] if root.is_dir() else [])
        visited = set(root.resolve().parents)
        while queue:
            directory = queue.popleft()
            resolved = (root / directory).resolve()
            if resolved in visited:
                continue
            visited.add(resolved)
            for subdirectory in listing._scan_directory(root, directory):
                if (root / subdirectory).is_symlink():  # visited last, so that the real name is preferred
                    queue.append(subdirectory)
                else:
                    queue.appendleft(subdirectory)
        return listing

    def _scan_directory(self, root: Path, directory: Path) -> list[Path]:
        """Add the files of `root / directory`, and return its subdirectories."""
        try:
            with os.scandir(root / directory) as entries:
                is_directory = {
                    entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
                    for entry in entries
                }
        except OSError as error:
            self.other_files.append(f"{directory.as_posix()}/ ({error.strerror})")
            return []
        is_adapt_output = directory.suffix == ".maps" and is_directory.keys() <= {"labels", "overlays"}
        if is_adapt_output:
            return []
        names = sorted(name for name in is_directory if is_visible_name(name))
        prefix = "".join(f"{part}/" for part in directory.parts)
        for path in (prefix + name for name in names if not is_directory[name]):
            suffix = PurePosixPath(path).suffix.lower()
            has_format_suffix = suffix[1:2].isalpha()
            if suffix in _list_readable_suffixes() or (not has_format_suffix and _is_image(root / path)):
                self.images.append(path)
            elif suffix in UNSUPPORTED_SUFFIXES:
                self.unsupported_images.append(path)
            else:
                self.other_files.append(path)
        return [directory / name for name in names if is_directory[name]]


def is_visible_name(name: str) -> bool:
    """Return whether the file `name` is neither hidden nor one of `SYSTEM_FILE_NAMES`."""
    return not name.startswith(".") and name not in SYSTEM_FILE_NAMES


def find_images(root: Path) -> list[str]:
    """Return the relative path of every image under `root`, and log all other files."""
    listing = DirectoryListing.from_directory(root)
    log_skipped_files(root, listing.unsupported_images, "in a format that Pillow cannot read")
    log_skipped_files(root, listing.other_files)
    return listing.images


def log_skipped_files(root: Path, names: list[str], reason: str = "not readable as images") -> None:
    """Warn that the files `names` under `root`, if there are any, are skipped for `reason`."""
    if names:
        logger.warning(f"Skipped in {root}, {len(names)} {reason}: {format_truncated_list(names)}.")


def list_images(root: Path) -> list[str]:
    """Return every `<class>/.../<image>` under `root`, in a shuffle that depends only on the paths."""
    paths = find_images(root)
    labeled_paths = [path for path in paths if "/" in path]
    if not labeled_paths:
        raise InputError(f"No images in {root}: expected one directory per class, as in <class>/<image>.jpg.")
    log_skipped_files(root, [path for path in paths if "/" not in path], "in no class directory")
    return sorted(labeled_paths, key=lambda path: hash_values(normalize_unicode(path)))


def label_images(names: list[str]) -> tuple[list[str], list[int]]:
    """Return the sorted class names of the `<class>/...` paths in `names`, and each path's class index."""
    return encode_labels([normalize_unicode(name.partition("/")[0]) for name in names])


def encode_labels(labels: list[str]) -> tuple[list[str], list[int]]:
    """Return the sorted unique values of `labels`, and each label's index among them."""
    class_indices = {name: index for index, name in enumerate(sorted(set(labels)))}
    return list(class_indices), [class_indices[label] for label in labels]


def get_natural_sort_key(name: str) -> tuple[list, str]:
    """Return a sort key for `name` that compares digits numerically, so `2.jpg` precedes `10.jpg`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC form. macOS stores file names in decomposed form."""
    return unicodedata.normalize("NFC", name)


@cache
def _list_readable_suffixes() -> set[str]:
    formats = [*list_readable_formats(), "MPO"]  # a multi-picture JPEG
    return {suffix for suffix, name in Image.registered_extensions().items() if name in formats}


def _is_image(path: Path) -> bool:
    with suppress(InputError), open_image(path):
        return True
    return False
