"""Write predictions to a CSV file, and track which rows a state wrote and which are still valid.

A file belongs to the state that has recorded some of its rows. A state is therefore saved before the first
rows that it writes. Rows written after the last save are recomputed, as are those of replaced images. No
other row is ever removed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from tta_methods.console import logger
from tta_methods.engine.loop import Callback
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.inference.frames import UNKNOWN_VERSION, Frame, FrameBatch, FrameSource, FrameVersion
from tta_methods.inference.label_map_writer import LabelMapWriter
from tta_methods.inference.prediction_table import (
    SKIPPED_PREFIX,
    PredictionRow,
    PredictionTable,
    append_rows,
    parse_tables,
)
from tta_methods.inference.predictor import NO_CLASS_INDEX, Prediction, Predictor
from tta_methods.io.files import format_csv_cell, hash_to_int64
from tta_methods.io.migrations import migrate_checksum_record
from tta_methods.io.path_names import get_path_id

MAX_LOGGED_SKIPS = 3


class RowEntry(NamedTuple):
    """The `row_hash` of a written row, and the `version` of its image."""

    row_hash: int
    version: FrameVersion


@dataclass
class WriterRecord:
    """What a state stores about one CSV file.

    Attributes:
        input_id: `get_path_id` of the resolved input.
        output_id: `get_path_id` of the resolved CSV file.
        is_finished: If false, the file may end in rows that were written after this record was saved.
        user_row_hashes: Hashes of the rows that a user added or edited.
        entries: The state's rows, by the hash of the image's name.
    """

    input_id: str
    output_id: str
    is_finished: bool = False
    user_row_hashes: list[int] = field(default_factory=list)
    entries: dict[int, RowEntry] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "WriterRecord":
        """Return the record whose `to_dict` is `stored`."""
        entries = {
            name_hash: RowEntry(row_hash, FrameVersion(*version))
            for name_hash, row_hash, *version in stored["rows"].tolist()
        }
        return cls(stored["input"], stored["out"], stored["finished"], stored["foreign"], entries)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form: JSON values, and the entries as the int64 tensor "rows", `(N, 4)`."""
        rows = [(name_hash, entry.row_hash, *entry.version) for name_hash, entry in self.entries.items()]
        return {
            "input": self.input_id,
            "out": self.output_id,
            "finished": self.is_finished,
            "foreign": self.user_row_hashes,
            "rows": torch.tensor(rows, dtype=torch.int64).reshape(-1, 4),
        }

    def count_known_rows(self, row_hashes: Sequence[int]) -> int:
        """Return how many of `row_hashes` this record has, as the state's or as a user's."""
        known_hashes = {entry.row_hash for entry in self.entries.values()}.union(self.user_row_hashes)
        return sum(row_hash in known_hashes for row_hash in row_hashes)


class PredictionWriter(Callback[FrameBatch]):
    """Append one row per frame. As a container, it holds the names of the frames that have a valid row.

    Call `load_state_dict`, which changes no file, and then `remove_stale_rows` before the first batch.

    Args:
        path: The resolved path of the CSV file.
        frames: The input.
        predictor: Decodes the logits of the loop's only runner.
        save_state: Saves the state, including this writer's `state_dict`.
        map_writer: For segmentation, writes each frame's label map before its row.
    """

    def __init__(
        self,
        path: Path,
        frames: FrameSource,
        predictor: Predictor,
        save_state: Callable[[], None],
        map_writer: LabelMapWriter | None = None,
    ) -> None:
        self.skipped_frames: list[Frame] = []
        self.is_known_output = False  # whether the loaded state has written to `path`
        self._path = path
        self._frames = frames
        self._predictor = predictor
        self._save_state = save_state
        self._map_writer = map_writer
        self._model_names = (predictor.method.name, "source")
        self._record = WriterRecord(get_path_id(frames.path.resolve()), get_path_id(path))
        self._table = PredictionTable()
        self._stored_records: list[dict[str, Any]] = [{}]  # of every file that the state has written to
        self._record_index = 0

    def __contains__(self, name: object) -> bool:
        return hash_to_int64(format_csv_cell(name)) in self._record.entries

    def __len__(self) -> int:
        return len(self._record.entries)

    def state_dict(self) -> dict[str, Any]:
        """Return every file's record, as JSON under "records" and as tensors. Call `flush` first."""
        self._stored_records[self._record_index] = self._record.to_dict()
        records = [dict(stored) for stored in self._stored_records]
        tensors = {f"rows.{index}": record.pop("rows") for index, record in enumerate(records)}
        return {"records": records, **tensors}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Find the file's record in `state_dict`, and determine which of its rows are still valid."""
        self._stored_records = [
            {**record, "rows": state_dict[f"rows.{index}"]}
            for index, record in enumerate(state_dict["records"])
        ]
        self.is_known_output = any(stored["out"] == self._record.output_id for stored in self._stored_records)
        tables = list(parse_tables(self._path.read_bytes() if self._path.exists() else b""))
        if tables and not tables[0].rows:
            self._table = tables[0]
            self._record_index = len(self._stored_records)
            self._stored_records.append({})
        else:
            self._table, self._record_index, previous = self._find_record(tables)
            self._reconcile_rows(previous)

    def remove_stale_rows(self) -> None:
        """Rewrite the file without the rows that must be recomputed."""
        self._table.write_csv(self._path)
        self._table.rows.clear()

    def on_batch_end(self, batch: FrameBatch, outputs: Sequence[Any]) -> None:
        predictions = iter(
            self._predictor.decode_logits(outputs[0], batch.readable_frames) if outputs else ()
        )
        rows = [
            self._skip_frame(frame) if frame.error else self._create_row(frame, next(predictions))
            for frame in batch.frames
        ]
        entries = {
            row.name_hash: RowEntry(row.row_hash, frame.version)
            for row, frame in zip(rows, batch.frames, strict=True)
        }
        if not self._record.entries:  # The saved state must be able to identify the file by these rows.
            self._record.entries |= entries
            self._save_state()
        append_rows(self._path, rows)
        self._record.entries |= entries

    def flush(self) -> None:
        """Fsync the file, so that a saved state records no row that a power failure could lose."""
        append_rows(self._path, [], durable=True)

    def mark_finished(self) -> None:
        """Record that no rows follow the next save."""
        self._record.is_finished = True

    def _create_row(self, frame: Frame, prediction: Prediction) -> PredictionRow:
        if self._map_writer and frame.original and prediction.label_map is not None:
            self._map_writer.write_label_map(frame.name, frame.original, prediction.label_map)
        elif self._map_writer:
            self._map_writer.remove_label_map(frame.name)
        confidence = "" if prediction.index == NO_CLASS_INDEX else prediction.confidence
        return self._table.create_row(
            [frame.name, prediction.index, prediction.label, confidence, prediction.answered_by]
        )

    def _skip_frame(self, frame: Frame) -> PredictionRow:
        self.skipped_frames.append(frame)
        if len(self.skipped_frames) <= MAX_LOGGED_SKIPS:
            logger.warning(f"Skipping {frame.name}: {frame.error}")
        if self._map_writer:
            self._map_writer.remove_label_map(frame.name)
        return self._table.create_row([frame.name, NO_CLASS_INDEX, "", "", SKIPPED_PREFIX + frame.error])

    def _find_record(self, tables: Sequence[PredictionTable]) -> tuple[PredictionTable, int, WriterRecord]:
        """Match by content, because the file may have been moved or saved by a spreadsheet."""
        best_score = (0, True)
        best_match = None
        for table in tables:
            row_hashes = [row.row_hash for row in table.rows]
            for index, stored in reversed(list(enumerate(self._stored_records))):
                record = WriterRecord.from_dict(migrate_checksum_record(stored, table, self._frames))
                score = (record.count_known_rows(row_hashes), record.output_id == self._record.output_id)
                if score > best_score:
                    best_score = score
                    best_match = (table, index, record)
        return best_match or self._raise_conflict("exists, and this state did not write it")

    def _reconcile_rows(self, previous: WriterRecord) -> None:
        """Classify each row as valid, a user's, or stale, and remove the stale ones from the table."""
        rows = self._table.rows
        if self._table.has_unterminated_row and rows and self._is_truncated(rows[-1], previous):
            rows.pop()
        current_versions = self._get_current_versions(previous)
        previous_user_hashes = set(previous.user_row_hashes)
        record = self._record
        retained_rows = []
        edited_names = []
        for row in rows:
            name_hash, row_hash = row.name_hash, row.row_hash
            if row_hash in previous_user_hashes:
                record.user_row_hashes.append(row_hash)
            elif entry := previous.entries.get(name_hash):
                version = current_versions.get(name_hash)
                if version is None:  # the image was deleted
                    record.entries[name_hash] = entry
                elif version.content_hash == entry.version.content_hash and not row.is_skipped:
                    record.entries[name_hash] = RowEntry(entry.row_hash, version)
                elif row_hash == entry.row_hash and self._is_unedited(row):
                    continue
                else:
                    record.user_row_hashes.append(row_hash)
                    edited_names.append(row.image)
            elif not self._is_unedited(row):
                record.user_row_hashes.append(row_hash)
            elif row.frame_name in self._frames:
                if previous.is_finished:
                    self._raise_conflict(f"has a row for {row.image} that this state did not write")
                continue
            elif previous.is_finished:
                record.user_row_hashes.append(row_hash)
            else:  # written after the last save, for an image that was since deleted
                record.entries[name_hash] = RowEntry(row_hash, UNKNOWN_VERSION)
            retained_rows.append(row)
        self._table.rows = retained_rows
        if edited_names:
            names = format_truncated_list(edited_names)
            logger.warning(f"Edited rows are retained, although their images have changed: {names}.")

    def _get_current_versions(self, previous: WriterRecord) -> dict[int, FrameVersion]:
        """Return the version of each recorded image that still exists. Reject a different input."""
        names = {row.name_hash: row.frame_name for row in self._table.rows}
        versions = {
            name_hash: self._frames.get_version(name, previous.entries[name_hash].version)
            for name_hash, name in names.items()
            if name_hash in previous.entries and name in self._frames
        }
        changed_count = sum(
            version.content_hash != previous.entries[name_hash].version.content_hash
            for name_hash, version in versions.items()
        )
        if previous.input_id != self._record.input_id and 2 * changed_count >= len(versions):
            input_name = previous.input_id.rpartition("#")[0]
            self._raise_conflict(f"holds the predictions for {input_name}, and this is another input")
        if changed_count and self._frames.path.is_file():
            self._raise_conflict(
                f"holds the predictions for an earlier {self._frames.path}, which has been replaced"
            )
        if changed_count:
            logger.info(f"{changed_count} images have changed since they were predicted.")
        return versions

    def _is_unedited(self, row: PredictionRow) -> bool:
        """Return whether this writer could have written `row`."""
        classes = self._predictor.classes
        if row.class_index.isdecimal() and int(row.class_index) in classes:
            has_valid_class = row.class_name == format_csv_cell(classes[int(row.class_index)])
        else:
            has_valid_class = (row.class_index, row.class_name) == (str(NO_CLASS_INDEX), "")
        has_valid_model = row.predicted_by in self._model_names or row.is_skipped
        return has_valid_class and has_valid_model and not row.has_extra_cells

    def _is_truncated(self, row: PredictionRow, previous: WriterRecord) -> bool:
        """Return whether the last `row` is an interrupted write, for an image that has no other row."""
        is_prefix = any(name.startswith(row.predicted_by) for name in (*self._model_names, SKIPPED_PREFIX))
        is_expected = not previous.is_finished or row.name_hash in previous.entries
        is_unique = sum(other.image == row.image for other in self._table.rows) == 1 or len(row.cells) == 1
        is_complete = self._is_unedited(row) or row.predicted_by in self._model_names
        return (
            is_prefix
            and is_expected
            and is_unique
            and not is_complete
            and self._frames.has_name_prefix(row.frame_name)
        )

    def _raise_conflict(self, reason: str) -> NoReturn:
        raise InputError(f"{self._path} {reason}. Choose another --out.")
