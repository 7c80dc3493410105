"""The files in the output directory of `check`, and how each is recognized as an earlier output."""

import csv
import json
from codecs import BOM_UTF8
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from tta_methods.inference.prediction_table import encode_csv
from tta_methods.io.files import format_csv_cell
from tta_methods.io.ownership import OutputKind, OwnershipError, lock_output, validate_output, write_output
from tta_methods.models.source_statistics import STATISTICS_FILE

PAGE_FILE = "check.html"
RESULT_FILE = "check.json"
PREDICTION_CACHE_FILE = "passes.npz"
REFERENCE_CACHE_FILE = "reference.npz"
VALIDATION_CACHE_FILE = "validation.npz"
LABEL_PRIOR_CACHE_FILE = "label_prior.npz"
DEFERRED_CACHE_FILE = "deferred.npz"
STATISTICS_FILE_NAME = "source_statistics.safetensors"
LABEL_FILE = "to_label.csv"
LABEL_COLUMNS = ("image", "class")


def _has_arrays(names: set[str], path: Path) -> bool:
    with np.load(path) as archive:
        return {"format_version", "key", "content", "look", *names} <= set(archive.files)


def _is_check_result(path: Path) -> bool:
    return {"format_version", "verdict", "candidates", "stretches"} <= json.loads(path.read_bytes()).keys()


def _is_check_page(path: Path) -> bool:
    content = path.read_bytes()
    return b"<title>Does adapting help?</title>" in content and b'id="verdict"' in content


PREDICTION_CACHE_KIND = OutputKind("a prediction cache of `check`", partial(_has_arrays, {"facts", "draws"}))
OUTPUT_KINDS = {
    PAGE_FILE: OutputKind("a page from `check`", _is_check_page),
    RESULT_FILE: OutputKind("a result of `check`", _is_check_result),
    PREDICTION_CACHE_FILE: PREDICTION_CACHE_KIND,
    REFERENCE_CACHE_FILE: OutputKind("a feature cache of `check`", partial(_has_arrays, set())),
    VALIDATION_CACHE_FILE: PREDICTION_CACHE_KIND,
    LABEL_PRIOR_CACHE_FILE: PREDICTION_CACHE_KIND,
    DEFERRED_CACHE_FILE: PREDICTION_CACHE_KIND,
    STATISTICS_FILE_NAME: STATISTICS_FILE,
}
LABEL_REQUEST_KIND = OutputKind("a label request from `check`", is_editable=True)


@contextmanager
def lock_output_files(
    directory: Path, unused_names: Container[str], inputs: Sequence[Path]
) -> Iterator[None]:
    """Validate and lock every fixed-name output in `directory`, before any of them is written.

    None may be one of `inputs`. The files in `unused_names`, which this check does not write, are skipped.
    """
    with ExitStack() as locks:
        for name, kind in OUTPUT_KINDS.items():
            if name not in unused_names:
                locks.enter_context(lock_output(directory / name, kind, inputs))
        yield


def write_label_request(directory: Path, rows: Iterable[tuple[str, str]]) -> Path:
    """Write `rows` to the first to_label[_N].csv in `directory` without labels or edits, and return it."""
    content = BOM_UTF8 + encode_csv(
        [LABEL_COLUMNS, *([format_csv_cell(cell) for cell in row] for row in rows)]
    )
    for number in count(1):
        path = directory / (LABEL_FILE if number == 1 else f"to_label_{number}.csv")
        if path.is_file() and path.read_bytes() == content:
            break
        with suppress(OwnershipError):
            validate_output(path, LABEL_REQUEST_KIND)
            if not (path.exists() and _has_labels(path)):
                with write_output(path, LABEL_REQUEST_KIND) as temporary:
                    temporary.write_bytes(content)
                break
    return path


def _has_labels(path: Path) -> bool:
    """An unedited request may repeat the labels of earlier rounds, and be their only remaining copy."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return any(row["class"] for row in csv.DictReader(file))
