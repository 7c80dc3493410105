"""Render rankings as CSV, Markdown and terminal tables, and write the ranking files."""

from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Column, Table
from rich.text import Text
from tabulate import tabulate

from tta_methods.io.ownership import validate_output
from tta_methods.reporting.columns import make_unique_titles, merge_columns
from tta_methods.reporting.latex import render_bibliography, render_latex_tables
from tta_methods.reporting.output_kinds import RANKING_KINDS
from tta_methods.reporting.prose import format_footnote, format_title
from tta_methods.reporting.ranking import Entry, Ranking
from tta_methods.reporting.rendering import escape_markdown, render_csv, render_template, write_text

RANKING_STEM = "ranking"
TEXT_COLUMNS = ("Method", "Marks")
COLUMNS_OMITTED_IN_TERMINAL = ("Rank", "Seeds", "ECE %", "Peak GB")  # to fit 80 characters


def write_tables(rankings: Sequence[Ranking], directory: Path) -> list[Path]:
    """Write `rankings` to ranking.csv, .md, .tex and .bib in `directory`, and return the paths."""
    renderers = {
        "csv": _render_ranking_csv,
        "md": _render_markdown,
        "tex": render_latex_tables,
        "bib": render_bibliography,
    }
    paths = {suffix: directory / f"{RANKING_STEM}.{suffix}" for suffix in renderers}
    for suffix, path in paths.items():
        validate_output(path, RANKING_KINDS[suffix])
    for suffix, path in paths.items():
        write_text(path, RANKING_KINDS[suffix], renderers[suffix](rankings))
    return list(paths.values())


def format_rows(ranking: Ranking, include_domains: bool = True) -> list[dict[str, str]]:
    """Return each entry's rounded values by column title, omitting the columns that are empty in all rows.

    Args:
        ranking: The ranking to format.
        include_domains: Whether each natural domain gets a column.
    """
    task = ranking.task
    domains = ranking.domains if include_domains and ranking.is_natural else []
    titles = make_unique_titles(
        {name: name for name in domains}, reserved=[task.get_metric_title(), "ECE", "Balanced"]
    )
    rows = []
    for entry in ranking.entries:
        scores = {name: task.convert_to_score(error) for name, error in entry.domain_errors.items()}
        balanced_error = entry.balanced_error if ranking.has_class_imbalance else None
        mean_score = task.convert_to_score(entry.error)
        rows.append(
            {
                "Rank": str(entry.rank),
                "Method": entry.label,
                f"{task.get_metric_title()} %": f"{mean_score:.2f}{_format_spread(entry)}",
                **{f"{titles[name]} %": _format_number(scores.get(name), ".1f") for name in domains},
                "Published": _format_number(entry.published_error, ".1f"),
                "Seeds": str(len(entry.runs)),
                "Gain": _format_number(entry.gain, "+.2f"),
                "95 % interval": "{:+.2f} to {:+.2f}".format(*entry.interval) if entry.interval else "",
                "Balanced %": _format_number(balanced_error, ".1f"),
                **{name: _format_number(entry.metrics.get(name), ".4g") for name in ranking.metric_names},
                "ECE %": _format_number(entry.calibration_error, ".1f"),
                "Forgetting": _format_number(entry.forgetting, "+.1f"),
                "Images/s": _format_number(entry.images_per_second, ",.1f"),
                "Peak GB": _format_number(entry.peak_gigabytes, ".2f"),
                "Marks": "; ".join(entry.flags),
            }
        )
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    return [{column: row[column] for column in columns} for row in rows]


def build_terminal_table(ranking: Ranking) -> Table:
    """Return the main columns of `ranking` as a rich table. The ranking files have the other columns."""
    rows = format_rows(ranking, include_domains=False)
    titles = [title for title in rows[0] if title not in COLUMNS_OMITTED_IN_TERMINAL]
    table = Table(
        *(Column(title, no_wrap=title not in TEXT_COLUMNS, overflow="fold") for title in titles),
        title=Text(format_title(ranking)),
        caption=Text(format_footnote(ranking)),
        box=box.SIMPLE_HEAD,
        padding=0,
    )
    for row in rows:
        table.add_row(*(Text(row[title]) for title in titles))
    return table


def _render_ranking_csv(rankings: Sequence[Ranking]) -> str:
    rows, optional_cells = [], []
    for ranking in rankings:
        for entry in ranking.entries:
            domain_cells = ranking.task.format_csv_cells(entry.error, entry.domain_errors)
            mean_column, mean = domain_cells.popitem()
            gain_low, gain_high = entry.interval or (None, None)
            metric_cells = ranking.get_metric_cells(entry)
            optional_cells.append(domain_cells | metric_cells)
            rows.append(
                {
                    "protocol": ranking.name,
                    "rank": entry.rank,
                    "method": entry.method,
                    "variant": entry.label,
                    "seeds": " ".join(str(run.seed) for run in entry.runs),
                    mean_column: mean,
                    "deviation": entry.deviation,
                    "published": entry.published_error,
                    "gain": entry.gain,
                    "gain_low": gain_low,
                    "gain_high": gain_high,
                    "calibration_error": entry.calibration_error,
                    **metric_cells,
                    "forgetting": entry.forgetting,
                    "images_per_second": entry.images_per_second,
                    "peak_gb": entry.peak_gigabytes,
                    "marks": "; ".join(entry.flags),
                    **domain_cells,
                }
            )
    empty_columns = {
        name for name in merge_columns(optional_cells) if all(row.get(name) is None for row in optional_cells)
    }
    return render_csv([name for name in merge_columns(rows) if name not in empty_columns], rows)


def _render_markdown(rankings: Sequence[Ranking]) -> str:
    sections = []
    for ranking in rankings:
        rows = [
            {escape_markdown(column): escape_markdown(text) for column, text in row.items()}
            for row in format_rows(ranking)
        ]
        sections.append(
            render_template(
                "ranking.md.jinja",
                title=format_title(ranking),
                table=tabulate(rows, "keys", "github", disable_numparse=True),
                footnote=format_footnote(ranking),
            )
        )
    return "\n".join(sections)


def _format_spread(entry: Entry) -> str:
    if entry.is_seed_independent:
        return " (no spread)"
    return "" if entry.deviation is None else f" ± {entry.deviation:.2f}"


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
