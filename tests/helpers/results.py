"""Run results for tests that need no run."""

import csv
import json
from pathlib import Path

from tests.helpers.paths import COMPATIBILITY_DIRECTORY
from tta_methods.cli import main
from tta_methods.io.migrations import migrate_result
from tta_methods.io.results import RunResult

RELEASED_RESULT = json.loads((COMPATIBILITY_DIRECTORY / "0.1.0-result.json").read_text())
SPECIAL_CHARACTERS = "=cmd() <b>|$x_1$ \\input{a} 50% [a](b)"


def make_segments(errors_by_domain, **fields):
    template = RELEASED_RESULT["segments"][0] | fields
    return [template | {"corruption": name, "error": error} for name, error in errors_by_domain.items()]


def make_result(**fields):
    return RunResult.from_dict(migrate_result(RELEASED_RESULT | fields, ""))


def store_result(name, error, protocol=None, **fields):
    """Write output/`name`/result.json, with the mean `error`."""
    protocol = RELEASED_RESULT["protocol"] | (protocol or {})
    result = RELEASED_RESULT | {"description": "", "mean_error": error, "protocol": protocol} | fields
    Path("output", name).mkdir(parents=True)
    Path("output", name, "result.json").write_text(json.dumps(result))


def write_ranking():
    """Rank the results under output/, and return the rows of ranking.csv."""
    assert main(["leaderboard", "output"]) == 0
    with Path("output/ranking.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
