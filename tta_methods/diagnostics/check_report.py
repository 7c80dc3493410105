"""Run a check, write its files, and present it in a terminal or a notebook."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tabulate import tabulate

from tta_methods.config.loader import get_unused_key_reason
from tta_methods.diagnostics import check_summary as summary
from tta_methods.diagnostics.adaptation_check import STATISTICS_KEY, AdaptationCheck
from tta_methods.diagnostics.check_page import LabelRequest, write_check_page
from tta_methods.diagnostics.check_result import CheckResult
from tta_methods.diagnostics.labels import build_label_rows
from tta_methods.diagnostics.output_files import (
    LABEL_FILE,
    OUTPUT_KINDS,
    PAGE_FILE,
    PREDICTION_CACHE_FILE,
    REFERENCE_CACHE_FILE,
    RESULT_FILE,
    STATISTICS_FILE_NAME,
    VALIDATION_CACHE_FILE,
    lock_output_files,
    write_label_request,
)
from tta_methods.diagnostics.previews import read_previews
from tta_methods.errors import InputError
from tta_methods.io.ownership import write_output

MAX_PRINTED_CLASSES = 20
NOTEBOOK_FRAME_HEIGHT = 720  # in pixels
LABEL_MAP_PLACEHOLDER = Path("LABEL_MAPS")
# The flags of `adapt` that set a config key.
FLAGS_BY_KEY = {
    "MODEL.CLASSES": "--classes",
    "TEST.BATCH_SIZE": "--batch-size",
    STATISTICS_KEY: "--source-statistics",
}


class CommandFormatter(Protocol):
    """Writes the next steps in the language from which the check was started."""

    def format_check(self, labels_path: Path) -> str:
        """Return the command that repeats the check with the labels at `labels_path`."""

    def format_adapt(self, arguments: Sequence[str], predictor_options: dict[str, str]) -> str:
        """Return the command that adapts, given the `arguments` of `adapt` and the `predictor_options`."""


@dataclass(frozen=True)
class CheckReport:
    """The outcome of a check. `str` gives the report as text, and a notebook shows its page.

    Attributes:
        verdict: "helps", "no_gain" or "unclear".
        needs_retraining: Whether even the best candidate is far below the reference; `None` if unknown.
        predictor_options: The keywords of `Predictor` that select the recommended candidate.
        page_path: The file of the page.
        record: The content of check.json.
        text: The report as text.
        page: The page's HTML.
    """

    verdict: str
    needs_retraining: bool | None
    predictor_options: dict[str, str]
    page_path: Path
    record: dict[str, Any] = field(repr=False)
    text: str = field(repr=False)
    page: str = field(repr=False)

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        """An inline frame keeps the page's styles and scripts apart from the notebook's."""
        style = f"width: 100%; height: {NOTEBOOK_FRAME_HEIGHT}px; border: 0"
        return (
            f'<iframe title="Does adapting help?" style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'
        )


def run_check(check: AdaptationCheck, formatter: CommandFormatter, inputs: Sequence[Path]) -> CheckReport:
    """Run `check` and write its files, none of which may be in `inputs`, with commands by `formatter`."""
    directory = check.output_directory
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--out must name a directory, but {directory} is not one.")
    is_written = {
        REFERENCE_CACHE_FILE: check.reference,
        VALIDATION_CACHE_FILE: check.validation,
        STATISTICS_FILE_NAME: check.writes_statistics,
    }
    with lock_output_files(directory, [name for name, value in is_written.items() if not value], inputs):
        result = check.compute_result()
        arguments, options = _build_recommendation(check, result)
        command = formatter.format_adapt(arguments, options)
        request = _request_labels(check, result, formatter)
        record = summary.build_record(result, arguments)
        with write_output(directory / RESULT_FILE, OUTPUT_KINDS[RESULT_FILE]) as path:
            path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        with write_output(directory / PAGE_FILE, OUTPUT_KINDS[PAGE_FILE]) as path:
            write_check_page(result, command, request, path)
            page = path.read_text(encoding="utf-8")
    text = _format_text(check, result, command, request)
    return CheckReport(
        result.verdict, result.needs_retraining, options, directory / PAGE_FILE, record, text, page
    )


def _build_recommendation(check: AdaptationCheck, result: CheckResult) -> tuple[list[str], dict[str, str]]:
    """Return the arguments of `adapt` and the keywords of `Predictor` for the selected candidate."""
    candidate = result.selected_candidate
    cfg = check.build_config(candidate)
    values = dict(check.config_values)
    if check.writes_statistics:
        values[STATISTICS_KEY] = cfg.source.statistics
    values = {key: value for key, value in values.items() if not get_unused_key_reason(key, cfg)}
    options = {"method": candidate.method}
    flags, overrides = ["--method", candidate.method], []
    if candidate.class_shares:
        options["class_shares"] = candidate.class_shares
        flags += ["--class-shares", candidate.class_shares]
    elif result.cache.is_shuffled:  # A class prior implies --mix.
        flags.append("--mix")
    if STATISTICS_KEY in values:
        options["source_statistics"] = values[STATISTICS_KEY]
    for key, value in values.items():
        if key in FLAGS_BY_KEY:
            flags += [FLAGS_BY_KEY[key], str(value)]
        else:
            overrides += [key, str(value)]
    return flags + overrides, options


def _request_labels(
    check: AdaptationCheck, result: CheckResult, formatter: CommandFormatter
) -> LabelRequest | None:
    cache = result.cache
    names = [cache.names[index] for index in result.requested_indices]
    if not names:
        return None
    path = write_label_request(
        check.output_directory, build_label_rows(result.labels, names, cache.label_space)
    )
    if cache.is_dense:
        return LabelRequest(path, formatter.format_check(check.labels_path or LABEL_MAP_PLACEHOLDER), {}, "")
    previews = read_previews(check.frames, names, check.source_config)
    return LabelRequest(path, formatter.format_check(path), previews, check.stream_hash)


def _format_text(
    check: AdaptationCheck, result: CheckResult, command: str, request: LabelRequest | None
) -> str:
    directory = check.output_directory
    recall_rows = summary.build_recall_table(result)
    tables = [
        recall_rows[:MAX_PRINTED_CLASSES],
        summary.build_score_table(result),
        summary.build_gain_table(result),
    ]
    lines = [tabulate(rows, "keys", disable_numparse=True) + "\n" for rows in tables if rows]
    lines += [
        f"The page lists all {len(recall_rows)} classes." if len(recall_rows) > MAX_PRINTED_CLASSES else "",
        f"Report: {directory / PAGE_FILE}",
        f"That page and {directory / PREDICTION_CACHE_FILE} hold small copies of some of your images.",
        summary.describe_reference(result) if result.scores else "",
        summary.describe_skipped_candidates(result),
        summary.describe_drift(result),
        summary.describe_verdict(result),
    ]
    if request:
        image_count = len(result.requested_indices)
        if request.path.name != LABEL_FILE and not check.labels_path:
            lines.append(
                f"{directory / LABEL_FILE} is kept, because it may hold your labels or edits. "
                "To use them, pass it as --labels."
            )
        if result.cache.is_dense:
            step = f"draw label maps for the {image_count} frames in {request.path}. Then run:"
        else:
            step = f"label {image_count} images, on that page or in {request.path}. Then run:"
        lines += [
            f"{'Next,' if result.verdict == 'unclear' else 'To learn more,'} {step}",
            f"  {request.command}",
        ]
    lines += [f"{summary.describe_command_purpose(result)}:", f"  {command}"]
    return "\n".join(filter(None, lines)).encode(errors="replace").decode()  # A file name need not be UTF-8.
