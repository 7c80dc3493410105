"""The CSV file of predictions, as `adapt` writes it and as a spreadsheet saves it again."""

import csv
import io
import os
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tta_methods.io.files import annotate_os_error, format_csv_cell, hash_to_int64
from tta_methods.io.ownership import OutputKind, write_output
from tta_methods.io.text import list_decodings

COLUMNS = ("image", "class_index", "class", "confidence", "answered_by")
SKIPPED_PREFIX = "skipped: "  # in the column answered_by, before the reason why an image is unreadable


class PredictionRow(NamedTuple):
    """The text of each of `COLUMNS`, and all `cells` in file order, including any that a user added."""

    image: str
    class_index: str
    class_name: str
    confidence: str
    predicted_by: str
    cells: list[str]

    @property
    def frame_name(self) -> str:
        """The image's name, without the apostrophe that escapes a spreadsheet formula."""
        return self.image.removeprefix("'")

    @property
    def name_hash(self) -> int:
        """A hash of the image cell."""
        return hash_to_int64(self.image)

    @property
    def row_hash(self) -> int:
        """A hash of the prediction that does not depend on a spreadsheet's number format."""
        confidence: object = self.confidence
        with suppress(ValueError):
            confidence = float(self.confidence.replace(",", "."))
        return hash_to_int64(self.image, self.class_index, confidence, self.predicted_by)

    @property
    def is_skipped(self) -> bool:
        """Whether the image was unreadable."""
        return self.predicted_by.startswith(SKIPPED_PREFIX)

    @property
    def has_extra_cells(self) -> bool:
        """Whether a cell outside `COLUMNS` is filled."""
        return sum(map(bool, self.cells)) > sum(map(bool, self[: len(COLUMNS)]))


@dataclass
class PredictionTable:
    """A file's `header` and `rows`. An interrupted write leaves `has_unterminated_row` true."""

    header: list[str] = field(default_factory=lambda: list(COLUMNS))
    rows: list[PredictionRow] = field(default_factory=list)
    has_unterminated_row: bool = False

    def parse_row(self, cells: list[str]) -> PredictionRow:
        """Return the row whose `cells` are in the order of `header`."""
        by_column = dict(zip(self.header, cells, strict=False))
        return PredictionRow._make([*(by_column.get(column, "") for column in COLUMNS), cells])

    def create_row(self, values: Sequence[object]) -> PredictionRow:
        """Return the row with `values` in the order of `COLUMNS`, formatted as CSV cells."""
        by_column = dict(zip(COLUMNS, map(format_csv_cell, values), strict=True))
        return self.parse_row([str(by_column.get(column, "")) for column in self.header])

    def encode_lines(self) -> Iterator[bytes]:
        """Yield the encoded header, and then each encoded row."""
        for cells in (self.header, *(row.cells for row in self.rows)):
            yield encode_csv([cells])

    def write_csv(self, path: Path) -> None:
        """Replace the file at `path` atomically, unless it already has this content."""
        content = encode_csv([self.header, *(row.cells for row in self.rows)])
        # Replacing a file with several hard links keeps later appends from changing the other links.
        if not path.exists() or path.read_bytes() != content or path.stat().st_nlink > 1:
            with write_output(path, PREDICTIONS) as temporary:
                temporary.write_bytes(content)


PREDICTIONS = OutputKind("a CSV file from `adapt`", lambda path: any(parse_tables(path.read_bytes())))


def parse_tables(content: bytes) -> Iterator[PredictionTable]:
    """Yield one table for each encoding and delimiter under which `content` has `COLUMNS`."""
    if not content.removeprefix(BOM_UTF8).strip(b"\0 \r\n"):
        yield PredictionTable()
    for lines, is_terminated in parse_csv_variants(content):
        header = next(lines, [])
        if set(COLUMNS) <= set(header):
            table = PredictionTable(header, has_unterminated_row=not is_terminated)
            table.rows = [table.parse_row(cells) for cells in lines]
            yield table


def parse_csv_variants(content: bytes) -> Iterator[tuple[Iterator[list[str]], bool]]:
    """Yield, per encoding and delimiter of `content`, the non-empty rows and whether a newline ends them."""
    # The first text inverts `encode_csv`, which preserves the bytes of a file name that is not UTF-8.
    texts = [content.decode("utf-8-sig", "surrogateescape"), *map(str, list_decodings(content))]
    for text in dict.fromkeys(text.removeprefix("\ufeff").rstrip("\0") for text in texts):
        with suppress(csv.Error):
            for delimiter in ",;\t":
                if delimiter == "," or delimiter in text:
                    lines = list(filter(any, csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)))
                    yield iter(lines), text.endswith(("\r", "\n"))


def append_rows(path: Path, rows: Sequence[PredictionRow], durable: bool = False) -> None:
    """Append `rows` to the file at `path`, and fsync it if `durable` is true."""
    with annotate_os_error(path), path.open("ab") as file:
        file.write(encode_csv(row.cells for row in rows))
        if durable:
            file.flush()
            os.fsync(file.fileno())


def encode_csv(rows: Iterable[Sequence[str]]) -> bytes:
    """Return `rows` as UTF-8 CSV, preserving the bytes of file names in another encoding."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode("utf-8", "surrogateescape")
