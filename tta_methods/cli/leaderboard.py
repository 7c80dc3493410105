"""Rank finished runs over their seeds, as CSV, Markdown and LaTeX."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench leaderboard` to `parser`."""
    parser.add_argument("directories", nargs="+", type=Path, help="searched recursively for runs")
    parser.add_argument("--out", type=Path, help="the output directory (default: the first one)")
    parser.add_argument(
        "--against", help="the baseline for gains: a method or a row's label (default: source)"
    )


def main(arguments: Namespace) -> None:
    """Run `tta-bench leaderboard` with the parsed `arguments`."""
    from rich.console import Console

    from tta_methods.io.results import load_results
    from tta_methods.reporting.ranking import rank_runs
    from tta_methods.reporting.tables import build_terminal_table, write_tables

    rankings = rank_runs(load_results(*arguments.directories), arguments.against)
    paths = write_tables(rankings, arguments.out or arguments.directories[0])
    Console(markup=False).print(*map(build_terminal_table, rankings))
    print("Wrote", *paths)
