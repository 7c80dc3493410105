"""Tune every method of a sweep with an equal budget on a held-out stream, and write the configs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from tta_methods.cli import sweep


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench tune` to `parser`."""
    sweep.add_launch_arguments(parser)
    parser.add_argument("--trials", default=6, help="how many settings each method tries (default: 6)")
    parser.add_argument(
        "--search",
        default="halving",
        help="halving stops most trials early (default); full runs every trial on the whole stream",
    )


def main(arguments: Namespace) -> None:
    """Run `tta-bench tune` with the parsed `arguments`."""
    import shlex

    from pydantic import Field
    from tabulate import tabulate

    from tta_methods.benchmark.sweeps.grid import read_sweep, read_tuning_keys
    from tta_methods.benchmark.sweeps.halving import convert_to_halving
    from tta_methods.benchmark.sweeps.launch import validate_runs_finished
    from tta_methods.benchmark.sweeps.tuned_files import validate_tuned_paths, write_tuned_configs
    from tta_methods.benchmark.sweeps.tuning import build_searches, format_summary_rows, run_searches
    from tta_methods.config.loader import validate_keys_are_used
    from tta_methods.config.node import parse_overrides
    from tta_methods.settings import validate_value

    trials = validate_value("--trials", Annotated[int, Field(ge=3, le=100)], arguments.trials)
    strategy = validate_value("--search", Literal["halving", "full"], arguments.search)
    overrides = parse_overrides(arguments.overrides)
    with sweep.open_launcher(arguments) as launch:
        runs = read_sweep(arguments.file, overrides)
        validate_keys_are_used(overrides, [run.cfg for run in runs])
        searches = build_searches(runs, read_tuning_keys(arguments.file, overrides))
        validate_tuned_paths(searches, [Path(arguments.file)])
        if strategy == "halving":
            searches = convert_to_halving(searches)

        def execute_runs(pending_runs: Sequence[Any]) -> None:
            launch(pending_runs)
            validate_runs_finished(pending_runs, len(pending_runs))

        run_searches(searches, trials, execute_runs)
    print(tabulate(format_summary_rows(searches), "keys", disable_numparse=True))
    print("\nThose figures are from the tuning stream. To run the chosen settings on the test stream:")
    print(f"  tta-bench sweep {shlex.quote(str(write_tuned_configs(searches)))}")
