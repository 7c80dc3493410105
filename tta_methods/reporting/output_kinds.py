"""The output kinds of tables and reports, which decide whether an existing file may be replaced."""

import re

from tta_methods.io.migrations import LEGACY_OUTPUT_PATTERNS
from tta_methods.io.ownership import OutputKind


def _create_kind(description: str, format_name: str) -> OutputKind:
    pattern = re.compile(LEGACY_OUTPUT_PATTERNS[format_name], re.DOTALL)
    return OutputKind(description, lambda path: bool(pattern.match(path.read_bytes())), is_editable=True)


LEADERBOARD = _create_kind("a generated leaderboard", "leaderboard")
RANKING_KINDS = {
    "csv": _create_kind("a generated ranking", "csv"),
    "md": _create_kind("a generated ranking", "md"),
    "tex": _create_kind("a generated ranking", "tex"),
    "bib": _create_kind("a generated bibliography", "bib"),
}
REPORT_PAGE = _create_kind("a generated report", "report")
FIGURE = _create_kind("a generated figure", "figure")
