"""The result of a benchmark run, and the files that store it."""

import json
import logging
import os
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from tta_methods.errors import InputError, format_truncated_list, validate_format_version
from tta_methods.io.files import atomic_write, hash_values, normalize_json
from tta_methods.io.migrations import migrate_result
from tta_methods.metrics import (
    WeightedSamples,
    compute_balanced_error,
    compute_class_errors,
    compute_pooled_class_scores,
    compute_weighted_mean,
    convert_confusion_to_samples,
)
from tta_methods.version import VERSION

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
ARRAYS_VERSION = 2  # of predictions whose segments hold different images
METRICS_LOG_VERSION = 1
ANALYSIS_DIRECTORY = "analysis"
TRIALS_DIRECTORY = "tuned/trials"
RESULT_FILE = "result.json"
PREDICTIONS_FILE = "predictions.npz"
SAMPLES_FILE = "samples.npz"
METRICS_LOG_FILE = "values.jsonl"
# result.json has these fields only for segmentation.
SEGMENTATION_FIELDS = ("mean_iou", "miou", "iou", "pixel_error")
PER_CLASS_FIELDS = ("class_errors", "iou")
MIN_IMBALANCE_RATIO = 2


@dataclass(frozen=True, kw_only=True)
class SegmentResult:
    """The scores of one domain in one segment of the stream, in percent.

    Attributes:
        corruption: The name of the corruption or natural domain.
        severity: From 1 to 5, or 0 for a natural domain.
        round: The pass over the sequence of domains, from 1.
        samples: The number of images.
        error: The top-1 error, or 100 − `miou` for segmentation.
        calibration_error: The expected calibration error.
        balanced_error: The mean of `class_errors`. Both are None if the run did not record them.
        class_errors: The error on the images or pixels of each class, with None for an absent class.
        metrics: The value of each metric from `register_metric`, or None where it is not finite.
        collapsed: Whether the predictions collapsed to a few classes. None if it was not measured.
        miou: The mean intersection over union. None for classification, as are `iou` and `pixel_error`.
        iou: The IoU of each class, with None for a class that is neither labeled nor predicted.
        pixel_error: The percentage of labeled pixels that are misclassified.
    """

    corruption: str
    severity: int
    round: int
    samples: int
    error: float
    calibration_error: float
    balanced_error: float | None = None
    class_errors: list[float | None] | None = field(default=None, repr=False)
    metrics: dict[str, float | None] = field(default_factory=dict)
    collapsed: bool | None = None
    miou: float | None = None
    iou: list[float | None] | None = field(default=None, repr=False)
    pixel_error: float | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class RunResult:
    """The result of one method on one stream.

    Each attribute is the field of result.json with the same name (see docs/results.md), except for two.

    Attributes:
        directory: The run directory, which also holds the predictions, the config and the log.
        counts: The counters that only some runs have, such as `held_batches`. In result.json they are
            top-level fields.
    """

    # What ran.
    task: str
    method: str
    method_version: int
    preset: str | None = None
    description: str
    settings: dict[str, Any]
    departures: list[str] | None = None  # None if the run did not record them
    reconstruction: bool
    used_source_data: bool
    source_data: dict[str, Any] | None
    predicts_after_adapting: bool
    search: Any = None
    budget: float | None
    steps: int
    episodic: bool
    reset_after_updates: int
    guard: dict[str, Any] | None
    seed: int
    uses_seed: bool
    batch_size: int
    batch_norm: str
    protocol: dict[str, Any]
    run_id: str | None
    config_id: str | None

    # Where it ran.
    precision: str
    engine: str | None
    hardware: str
    versions: dict[str, str]
    finished_at: str = ""
    directory: Path = field(default=Path(), compare=False)

    # What was measured.
    mean_error: float
    mean_calibration_error: float
    mean_balanced_error: float | None = None
    class_errors: list[float | None] | None = None
    class_counts: list[int] | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    mean_iou: float | None = None
    clean_error_before: float | None
    clean_error_after: float | None
    images_per_second: float
    peak_bytes: int | None
    skipped_batches: int
    fallbacks: int
    images_from_source: int | None = None
    share_from_source: float | None
    counts: dict[str, int] = field(default_factory=dict)
    segments: tuple[SegmentResult, ...]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], directory: Path = Path()) -> Self:
        """Build the result of the run in `directory` from `values`, the fields of a current result.json.

        An unknown field becomes an entry of `counts` if it is an integer, and is otherwise ignored.
        """
        arguments = _select_fields(cls, values)
        unknown = {name: values[name] for name in values if name not in (*arguments, "format_version")}
        arguments["counts"] = {name: value for name, value in unknown.items() if type(value) is int}
        arguments["segments"] = tuple(
            SegmentResult(**_select_fields(SegmentResult, segment)) for segment in values["segments"]
        )
        arguments["directory"] = directory
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of result.json."""
        values = asdict(self, dict_factory=_omit_unset_segmentation_fields)
        del values["directory"]
        counts, segments = values.pop("counts"), values.pop("segments")
        return normalize_json({"format_version": FORMAT_VERSION, **values, **counts, "segments": segments})

    def to_records(self) -> list[dict[str, Any]]:
        """Return one flat dictionary per segment, for `pandas.DataFrame`.

        Each has the columns that identify the run, the segment's index, its scalar fields and its metrics.
        """
        run_columns = {
            "run": self.directory.name,
            "protocol": self.protocol_name,
            "dataset": self.protocol["dataset"],
            "model": self.protocol["model"],
            "method": self.method,
            "preset": self.preset,
            "description": self.description,
            "seed": self.seed,
            "batch_size": self.batch_size,
        }
        records = []
        for index, segment in enumerate(self.segments):
            values = _omit_unset_segmentation_fields(vars(segment).items())
            values |= values.pop("metrics")
            scalars = {name: value for name, value in values.items() if name not in PER_CLASS_FIELDS}
            records.append({**run_columns, "segment": index, **scalars})
        return records

    @property
    def protocol_name(self) -> str:
        """`<dataset>-<order>-<hash>`. Two results are comparable only if it is equal."""
        order = self.protocol["ordering"].get("situation", self.protocol["setting"])
        return f"{self.protocol['dataset']}-{order}-{hash_values(self.protocol)[:8]}"

    @property
    def forgetting(self) -> float | None:
        """The increase of the error on clean images over the stream, in points. None if not measured."""
        if self.clean_error_before is None or self.clean_error_after is None:
            return None
        return self.clean_error_after - self.clean_error_before

    @property
    def has_collapsed(self) -> bool:
        """Whether the predictions collapsed in any segment."""
        return any(segment.collapsed for segment in self.segments)

    @property
    def has_class_imbalance(self) -> bool:
        """Whether the stream's largest class has at least twice as many samples as its smallest."""
        counts = [count for count in self.class_counts or () if count]
        return bool(counts) and max(counts) >= MIN_IMBALANCE_RATIO * min(counts)

    def __repr__(self) -> str:
        return (
            f"RunResult(method={self.method!r}, protocol={self.protocol_name!r}, seed={self.seed}, "
            f"mean_error={self.mean_error:.2f}, directory={str(self.directory)!r})"
        )


def write_result(directory: Path, result: RunResult, arrays: Mapping[str, Any]) -> RunResult:
    """Write predictions.npz and then result.json, whose presence marks a run as finished.

    Args:
        directory: The run directory.
        result: The content of result.json, apart from `finished_at`.
        arrays: The content of predictions.npz.

    Returns:
        The result as `read_result` would return it.
    """
    values = replace(result, finished_at=datetime.now(UTC).isoformat()).to_dict()
    with atomic_write(directory / PREDICTIONS_FILE) as path:
        np.savez_compressed(path, **{"format_version": FORMAT_VERSION, **arrays})
    with atomic_write(directory / RESULT_FILE) as path:
        path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
    return RunResult.from_dict(values, directory)


def read_result(path: Path) -> RunResult:
    """Read the result.json at `path`, of any release. Raise `InputError` if it is invalid."""
    try:
        values = json.loads(path.read_bytes())
        validate_format_version(values["format_version"], FORMAT_VERSION, path)
        return RunResult.from_dict(migrate_result(values, path.parent.name), path.parent)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a result of tta_methods.") from error


def load_results(directory: str | os.PathLike[str], *directories: str | os.PathLike[str]) -> list[RunResult]:
    """Load the result of every finished run in or below a directory.

    The trials of `tta-bench tune` are skipped. So is an invalid result file, with a warning. If a result
    has no errors by class, they are computed from its predictions.npz.

    Args:
        directory: A `SAVE_DIR`, any directory above one, or a single run directory.
        *directories: More directories to search.

    Returns:
        One `RunResult` per run, oldest first.

    Raises:
        InputError: If a directory does not exist, or if no finished run is found.
    """
    roots = [Path(root).expanduser() for root in (directory, *directories)]
    if missing := [root for root in roots if not root.is_dir()]:
        raise InputError(f"No directory at {format_truncated_list(missing)}.")
    paths = {
        path.resolve()
        for root in roots
        for path in root.rglob(RESULT_FILE)
        if not path.relative_to(root).match(f"{TRIALS_DIRECTORY}/*/{RESULT_FILE}")
    }
    if not (results := read_valid_results(sorted(paths))):
        raise InputError(f"No finished run in {format_truncated_list(roots)}.")
    return sorted(map(_add_class_errors, results), key=lambda result: result.finished_at)


def read_valid_results(paths: Iterable[Path]) -> list[RunResult]:
    """Return the results at `paths`, and log a warning for each invalid file."""
    results = []
    for path in paths:
        try:
            results.append(read_result(path))
        except InputError as error:
            logger.warning(f"Skipping a run: {error}")
    return results


def get_library_versions() -> dict[str, str]:
    """Return the versions of this package, torch and timm."""
    return {"tta_methods": VERSION} | {name: _get_installed_version(name) for name in ("torch", "timm")}


@cache
def _get_installed_version(distribution: str) -> str:
    return version(distribution)


def read_metrics_log(path: Path) -> list[dict[str, Any]]:
    """Return the complete lines after the header of the values.jsonl at `path`, or none if it is missing."""
    lines = []
    with suppress(FileNotFoundError, ValueError):
        for text in path.read_bytes().splitlines():
            lines.append(json.loads(text))
    validate_format_version(lines[0]["format_version"] if lines else 0, METRICS_LOG_VERSION, path)
    return lines[1:]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the versioned .npz file at `path`. Raise `InputError` if it is damaged."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
        stored_version = int(arrays["format_version"])
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged. Delete it to leave it out.") from error
    validate_format_version(stored_version, ARRAYS_VERSION, path)
    return arrays


def flatten_predictions(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a classifier's predictions.npz `arrays`, of either format, with one element per stream image.

    The keys are `predictions`, `labels`, `domains`, `images` and `rows`, an index into `RunResult.segments`.
    """
    predictions = arrays["predictions"]
    flat = {
        name: np.resize(arrays[name], predictions.size)
        for name in ("predictions", "labels", "domains", "images")
    }
    lengths = arrays["lengths"] if "lengths" in arrays else [predictions.shape[1]] * len(predictions)
    segments = np.repeat(np.arange(len(lengths)), lengths)
    _, flat["rows"] = np.unique(segments * (flat["domains"].max() + 1) + flat["domains"], return_inverse=True)
    return flat


def select_evenly_spaced(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced elements of `indices`, to choose the images of samples.npz."""
    return indices[np.linspace(0, len(indices) - 1, min(max_count, len(indices))).round().astype(int)]


def _add_class_errors(result: RunResult) -> RunResult:
    """Return `result` with errors by class, if it lacks them and its predictions can be read."""
    if result.class_errors is not None:
        return result
    try:
        samples = _read_segment_samples(result)
    except (FileNotFoundError, InputError):
        return result
    if len(samples) != len(result.segments):  # a segment without labeled pixels, which cannot be located
        return result
    num_classes = max(
        len(result.segments[0].iou or ()), *(int(row.labels.max(initial=0)) + 1 for row in samples)
    )
    segments = tuple(
        replace(
            segment,
            balanced_error=compute_balanced_error(*row),
            class_errors=compute_class_errors(*row, num_classes),
        )
        for segment, row in zip(result.segments, samples, strict=True)
    )
    is_weighted = result.task == "classification" and "natural" not in result.protocol
    weights = [segment.samples if is_weighted else 1 for segment in segments]
    return replace(
        result,
        segments=segments,
        mean_balanced_error=compute_weighted_mean([segment.balanced_error for segment in segments], weights),
        **compute_pooled_class_scores(samples, num_classes),
    )


def _read_segment_samples(result: RunResult) -> list[WeightedSamples]:
    """Return the stored predictions and labels of each element of `result.segments`."""
    arrays = read_arrays(result.directory / PREDICTIONS_FILE)
    if "confusion" in arrays:
        matrices = arrays["confusion"][arrays["confusion"].any((2, 3))]
        # A labeled class has no IoU only if the data set does not score it.
        return [
            convert_confusion_to_samples(
                matrix, [index for index, iou in enumerate(row.iou or ()) if iou is None]
            )
            for matrix, row in zip(matrices, result.segments, strict=False)
        ]
    flat = flatten_predictions(arrays)
    groups = np.split(flat["rows"].argsort(kind="stable"), np.bincount(flat["rows"]).cumsum()[:-1])
    return [
        WeightedSamples(flat["predictions"][indices], flat["labels"][indices], np.ones(len(indices), int))
        for indices in groups
    ]


def _select_fields(dataclass_type: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {entry.name: values[entry.name] for entry in fields(dataclass_type) if entry.name in values}


def _omit_unset_segmentation_fields(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in items if value is not None or name not in SEGMENTATION_FIELDS}
