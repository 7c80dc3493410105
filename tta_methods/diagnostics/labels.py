"""Read the labels that score the candidates: a CSV file, class directories, or label maps."""

import filecmp
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tta_methods.console import logger
from tta_methods.data.class_directories import find_images, label_images, list_images, normalize_unicode
from tta_methods.data.classes import get_display_names, has_class_names, match_classes
from tta_methods.data.images import ImageFiles
from tta_methods.data.segmentation_dataset import SegmentationDataset, resize_label_map
from tta_methods.diagnostics.output_files import LABEL_COLUMNS
from tta_methods.diagnostics.recording import GRID_SIZE
from tta_methods.errors import InputError, resolve_choice
from tta_methods.inference.frames import DirectoryFrames, FrameSource
from tta_methods.inference.prediction_table import parse_csv_variants
from tta_methods.label_space import LabelSpace

# The label of an image that shows none of the model's classes, in a file and as an index.
NO_CLASS_NAME = "(none)"
NO_CLASS_LABEL = -2
# The same for an image whose class the user cannot tell. It completes a round, but enters no estimate.
UNRECOGNIZED_NAME = "(cannot tell)"
UNRECOGNIZED_LABEL = -3
SPECIAL_LABELS = {NO_CLASS_NAME: NO_CLASS_LABEL, UNRECOGNIZED_NAME: UNRECOGNIZED_LABEL}
SEPARATOR_NAMES = {",": "a comma", ";": "a semicolon", "\t": "a tab", "|": "a vertical bar", " ": "a space"}
SEPARATORS = "".join(SEPARATOR_NAMES)
SEPARATOR_PATTERN = re.compile(f"([{SEPARATORS}])")
FINGERPRINT_BYTES = 4096
Labels = dict[str, Any]  # by image name: a logit index, or for segmentation one per grid point


def read_labels(path: Path, frames: FrameSource, label_space: LabelSpace, ignore_index: int | None) -> Labels:
    """Return the labels of some of the images of a stream.

    Args:
        path: A CSV file, a directory of class directories, or a directory of label maps.
        frames: The stream.
        label_space: The model's outputs.
        ignore_index: The label that label maps leave out, or `None` for classification.
    """
    if not path.exists():
        raise InputError(f"There is no file or directory of labels at {path}.")
    if ignore_index is not None:
        labels = _read_label_maps(path, frames, label_space, ignore_index)
    elif path.is_dir():
        labels = _read_class_directories(path, frames, label_space)
    else:
        labels = _read_csv(path, frames, label_space)
    if not labels:
        raise InputError(f"{path} gives no label for any image of {frames.path}.")
    return labels


def get_unique_class_names(label_space: LabelSpace) -> list[str]:
    """Return the class names of `label_space`. A duplicate, such as ImageNet's "crane", gets its index."""
    names = get_display_names(label_space)
    counts = Counter(names)
    pairs = zip(names, label_space.output_indices, strict=True)
    return [name if counts[name] == 1 else f"{name} ({index})" for name, index in pairs]


def build_label_rows(
    labels: Labels, requested_names: Sequence[str], label_space: LabelSpace
) -> list[tuple[str, str]]:
    """Return CSV rows for `labels`, named by `label_space`, then blank ones for `requested_names`."""
    class_names = dict(enumerate(get_unique_class_names(label_space)))
    class_names |= {label: name for name, label in SPECIAL_LABELS.items()}
    rows = [(name, class_names[label]) for name, label in labels.items() if isinstance(label, int)]
    return [*rows, *((name, "") for name in requested_names)]


class _ImageResolver:
    """Maps a cell to the name of a frame."""

    def __init__(self, frames: FrameSource) -> None:
        self._frames = frames
        self._names = {normalize_unicode(name): name for name in getattr(frames, "names", ())}
        self._names_by_basename: dict[str, list[str]] = defaultdict(list)
        for normalized, name in self._names.items():
            self._names_by_basename[PurePosixPath(normalized).name.casefold()].append(name)

    def find_name(self, cell: str) -> str | None:
        """Match a frame index, a relative path, a path that ends in one, or a unique base name."""
        for text in _list_spellings(cell):
            if not self._names and text.isdecimal() and int(text) < self._frames.frame_count:
                return str(int(text))
            parts = text.replace("\\", "/").split("/")
            for suffix in (text, *("/".join(parts[start:]) for start in range(len(parts)))):
                if suffix in self._names:
                    return self._names[suffix]
            if len(parts) == 1 and len(matches := self._names_by_basename[text.casefold()]) == 1:
                return matches[0]
        return None


class _ClassResolver:
    """Maps a cell to a logit index. It adds output indices and spreadsheet edits to `match_classes`."""

    def __init__(self, label_space: LabelSpace) -> None:
        self._label_space = label_space
        self._names = [normalize_unicode(name) for name in get_unique_class_names(label_space)]
        labels = {name: label for label, name in enumerate(self._names)} | SPECIAL_LABELS
        self._labels = {name.casefold(): label for name, label in labels.items()} | labels
        if not any(name.isdecimal() for name in self._names):  # A numeric name need not equal its index.
            self._labels |= {str(index): label for label, index in enumerate(label_space.output_indices)}

    def resolve_label(self, cell: str) -> int:
        # A stray separator precedes the class if it was typed after the comma that `check` wrote.
        # NFKC maps the full-width letters and digits of East Asian input methods to ASCII.
        normalized = unicodedata.normalize("NFKC", cell).strip(SEPARATORS)
        spellings = (*_list_spellings(cell), *_list_spellings(normalized))
        for text in spellings:
            for key in (text, text.casefold()):
                if key in self._labels:
                    return self._labels[key]
        if has_class_names(self._label_space):
            with suppress(InputError):
                return match_classes([spellings[-2]], self._label_space)[0]  # aliases, such as a WordNet id
        return self._labels[resolve_choice(cell, self._names, "class")]


def _list_spellings(cell: str) -> list[str]:
    """A spreadsheet may retain or drop the apostrophe that escapes a formula, and appends .0 to numbers."""
    stripped = " ".join(cell.split()).removeprefix("'")
    spellings = (cell.removeprefix("'"), cell, stripped, stripped.removesuffix(".0"))
    return [normalize_unicode(text) for text in spellings]


def _read_csv(path: Path, frames: FrameSource, label_space: LabelSpace) -> Labels:
    """Use the first encoding and delimiter under which every row is valid."""
    errors = []
    for rows, _ in parse_csv_variants(path.read_bytes()):
        for cells in rows:  # a title may precede the header
            header = [cell.strip().lower() for cell in cells]
            if set(LABEL_COLUMNS) <= set(header):
                try:
                    return _parse_rows(rows, header, frames, label_space)
                except InputError as error:
                    errors.append(error)
                break
    raise InputError(f"{path}: {errors[0]}" if errors else f"{path} needs the columns image and class.")


def _parse_rows(
    rows: Iterator[list[str]], header: list[str], frames: FrameSource, label_space: LabelSpace
) -> Labels:
    labels: Labels = {}
    images = _ImageResolver(frames)
    classes = _ClassResolver(label_space)
    columns = [header.index(column) for column in LABEL_COLUMNS]
    for cells in rows:
        image_cell, class_cell = (cells[column] if column < len(cells) else "" for column in columns)
        if not class_cell.strip():
            _validate_unlabeled_row(cells, len(header), images)
        elif (image_cell.strip().lower(), class_cell.strip().lower()) != LABEL_COLUMNS:  # a repeated header
            name = images.find_name(image_cell)
            if name is None:
                raise InputError(f"{image_cell!r} does not name one image of {frames.path}.")
            label = classes.resolve_label(class_cell)
            if labels.setdefault(name, label) != label:
                raise InputError(f"{name} is given two classes.")
    return labels


def _validate_unlabeled_row(cells: list[str], column_count: int, images: _ImageResolver) -> None:
    """Raise `InputError` if a row whose class cell is empty holds a label in another cell."""
    if surplus := "".join(cells[column_count:]).strip():
        raise InputError(
            f"the row of {cells[0]!r} has {len(cells)} cells and the header has {column_count}. "
            f"Move {surplus!r} into the column class."
        )
    for cell in cells:
        parts = SEPARATOR_PATTERN.split(cell.strip())
        if len(parts) == 1 or images.find_name(cell):
            continue
        for index in range(1, len(parts), 2):
            before, after = "".join(parts[:index]), "".join(parts[index + 1 :])
            if after.strip(SEPARATORS) and images.find_name(before.strip('"')):
                raise InputError(
                    f"the row {cell!r} separates the image from its class with "
                    f"{SEPARATOR_NAMES[parts[index]]}, unlike the header. Use one separator in every row."
                )


def _read_class_directories(root: Path, frames: FrameSource, label_space: LabelSpace) -> Labels:
    """`root` may be the input itself, or hold copies of some of its images."""
    files = list_images(root)
    class_names, class_indices = label_images(files)
    if has_class_names(label_space) or len(class_names) == label_space.num_classes:
        labels = match_classes(class_names, label_space)
    else:
        labels = list(map(_ClassResolver(label_space).resolve_label, class_names))
    frame_names = _match_files_to_frames(root, files, frames)
    if unmatched_count := sum(not frame_names[file] for file in files):
        logger.warning(
            f"{unmatched_count} images in {root} are not in {frames.path}, so their labels are not used."
        )
    pairs = zip(files, class_indices, strict=True)
    return {name: labels[class_index] for file, class_index in pairs for name in frame_names[file]}


def _match_files_to_frames(root: Path, files: Sequence[str], frames: FrameSource) -> Mapping[str, list[str]]:
    if not isinstance(frames, DirectoryFrames):
        stems = {file: PurePosixPath(file).stem for file in files}
        return {file: [str(int(stem))] if stem in frames else [] for file, stem in stems.items()}
    if root.resolve() == frames.path.resolve():
        return {file: [file] for file in files}
    names_by_fingerprint = defaultdict(list)
    for name in frames.names:
        with suppress(OSError):
            names_by_fingerprint[_compute_fingerprint(frames.path / name)].append(name)
    return {
        file: [
            name
            for name in names_by_fingerprint[_compute_fingerprint(root / file)]
            if filecmp.cmp(root / file, frames.path / name, shallow=False)
        ]
        for file in files
    }


def _compute_fingerprint(path: Path) -> tuple[int, int]:
    """Return the size and a hash of the middle, so that files of equal size need not all be compared."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(size // 2)
        return size, hash(file.read(FINGERPRINT_BYTES))


def _read_label_maps(root: Path, frames: FrameSource, label_space: LabelSpace, ignore_index: int) -> Labels:
    """A label map has its image's name, with the suffix replaced or another appended."""
    if not root.is_dir():
        raise InputError(f"For segmentation, --labels must be a directory of label maps; got {root}.")
    files_by_stem = {str(PurePosixPath(file).with_suffix("")): file for file in find_images(root)}
    names = getattr(frames, "names", None) or [stem for stem in files_by_stem if stem in frames]
    labels = {}
    for name in names:
        if file := files_by_stem.get(name) or files_by_stem.get(str(PurePosixPath(name).with_suffix(""))):
            files = ImageFiles(root, [file])
            dataset = SegmentationDataset(files, files, None, ignore_index).match_label_space(label_space)
            labels[name] = np.ravel(resize_label_map(dataset.read_map(0), (GRID_SIZE, GRID_SIZE)))
    return labels
