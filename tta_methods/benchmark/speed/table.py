"""Measures speed cases into a resumable JSON file, and formats them as a table."""

import json
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from tta_methods.benchmark.speed.cases import SpeedCase
from tta_methods.benchmark.speed.measure import SpeedBenchmark, build_case_config
from tta_methods.console import logger
from tta_methods.errors import validate_format_version
from tta_methods.io.migrations import migrate_speed_row
from tta_methods.io.ownership import OutputKind, lock_output, write_output
from tta_methods.io.results import get_library_versions
from tta_methods.runtime.device import Runtime

FORMAT_VERSION = 1
Row = dict[str, Any]
SPEED_FILE = OutputKind(
    "from `tta-bench speed`",
    lambda path: {"format_version", "speed_rows"} <= json.loads(path.read_bytes()).keys(),
)


def measure_cases(cases: Sequence[SpeedCase], seconds: float, path: Path | None) -> list[Row]:
    """Return one row of measurements per case.

    Args:
        cases: What to time. All are validated before the first is timed.
        seconds: The approximate duration of each measurement.
        path: A file that receives each row when it is measured. A row in it from the same hardware and
            library versions is reused.
    """
    cfgs = [build_case_config(case) for case in cases]
    rows = []
    with lock_output(path, SPEED_FILE) if path else nullcontext(), tempfile.TemporaryDirectory() as directory:
        stored_rows = _read_rows(path) if path and path.exists() else []
        for number, (case, cfg) in enumerate(zip(cases, cfgs, strict=True), 1):
            runtime = Runtime.resolve(cfg.device, cfg.precision, cfg.engine)
            identity = asdict(case) | {
                "engine": runtime.engine,
                "precision": runtime.precision,
                "hardware": runtime.describe_hardware(),
                "versions": get_library_versions(),
                "seconds": seconds,
            }
            row = next((row for row in stored_rows if identity.items() <= row.items()), None)
            if row is None:
                row = identity | SpeedBenchmark(cfg, seconds, Path(directory)).measure()
                stored_rows.append(row)
                if path:
                    _write_rows(path, stored_rows)
            logger.info(f"{number}/{len(cases)} {' | '.join(_format_row(row).values())}")
            rows.append(row)
    return rows


def build_speed_table(rows: Sequence[Row]) -> Table:
    """Return a Markdown table of `rows` from `measure_cases`."""
    formatted_rows = [_format_row(row) for row in rows]
    table = Table(*formatted_rows[0], box=box.MARKDOWN)
    for cells in formatted_rows:
        table.add_row(*cells.values())
    return table


def _format_row(row: Row) -> dict[str, str]:
    method_parts = [row["method"], "compiled"] if row["engine"] == "compiled" else [row["method"]]
    method_parts += [f"{key} {value}" for key, value in row["overrides"].items()]
    cells = {
        "Method": ", ".join(method_parts),
        "Model": f"{row['model']} at {row['image_size']}" if row["image_size"] else row["model"],
        "Batch": str(row["batch_size"]),
        "End to end": _format_number(row["end_to_end"]),
        "Step": _format_number(row["step"]),
    }
    for title, throughput in (("Plain", row["plain"]), ("Plain, autocast", row["plain_autocast"])):
        if throughput:
            cells[title] = f"{_format_number(throughput)} ({row['step'] / throughput:.2f}×)"
        elif row["precision"] == "bf16":
            cells[title] = ""
    return cells | {
        "Median ms": _format_number(1000 * row["median_seconds"]),
        "99 % ms": _format_number(1000 * row["p99_seconds"]),
        "Peak GB": f"{row['peak_bytes'] / 1e9:.2f}" if row["peak_bytes"] else "",
        "Warm-up s": f"{row['warm_up_seconds']:.1f}",
        "Matrix rate": f"{100 * row['share_of_matrix_rate']:.0f} %",
    }


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _read_rows(path: Path) -> list[Row]:
    content = json.loads(path.read_bytes())
    validate_format_version(content["format_version"], FORMAT_VERSION, path)
    return [migrate_speed_row(row) for row in content["speed_rows"]]


def _write_rows(path: Path, rows: list[Row]) -> None:
    with write_output(path, SPEED_FILE) as temporary:
        text = json.dumps({"format_version": FORMAT_VERSION, "speed_rows": rows}, indent=1)
        temporary.write_text(text + "\n", encoding="utf-8")
