"""Run a grid of configs, overrides and seeds, locally or on Slurm. Finished runs are skipped."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tta_methods.errors import InputError


def add_launch_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `sweep` and `tune` share to `parser`."""
    parser.add_argument("file", help="a YAML file, or a name from `tta-bench list`")
    parser.add_argument("--jobs", help="concurrent local runs (default: one per GPU, or 1)")
    parser.add_argument("--slurm", action="store_true", help="submit each run as a Slurm job")
    parser.add_argument(
        "--minutes", default="240", help="a Slurm job's time limit, after which it is requeued"
    )
    parser.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="such as partition=gpu; may be repeated",
    )
    parser.add_argument("overrides", nargs="*", help="KEY VALUE pairs for every run, such as DATA_DIR ~/data")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench sweep` to `parser`."""
    add_launch_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="only list the runs that are unfinished")


@contextmanager
def open_launcher(arguments: Namespace) -> Iterator[Callable[[Sequence[Any]], None]]:
    """Yield a function that executes runs to completion, locally or on Slurm as `arguments` select."""
    from tta_methods import cli
    from tta_methods.benchmark.sweeps.launch import LocalPool
    from tta_methods.benchmark.sweeps.slurm import run_on_slurm
    from tta_methods.settings import Count, validate_value

    jobs = validate_value("--jobs", Count | None, arguments.jobs)
    minutes = validate_value("--minutes", Count, arguments.minutes)
    pairs = [option.partition("=") for option in arguments.sbatch]
    options = {name.lstrip("-"): value or True for name, _, value in pairs}
    if "time" in options:
        raise InputError("Give the time limit as --minutes.")
    if arguments.slurm:
        yield lambda runs: run_on_slurm(runs, minutes, options, cli.main) if runs else None
    else:
        with closing(LocalPool(jobs, cli.main)) as pool:
            yield pool.run


def main(arguments: Namespace) -> None:
    """Run `tta-bench sweep` with the parsed `arguments`."""
    from rich.console import Console

    from tta_methods.benchmark.sweeps.grid import read_sweep
    from tta_methods.benchmark.sweeps.launch import find_unfinished_runs, validate_runs_finished
    from tta_methods.config.loader import validate_keys_are_used
    from tta_methods.config.node import parse_overrides
    from tta_methods.console import logger
    from tta_methods.io.image_files import find_image_files, log_image_files
    from tta_methods.io.results import load_results
    from tta_methods.reporting.leaderboard import write_leaderboard
    from tta_methods.reporting.ranking import rank_runs
    from tta_methods.reporting.tables import build_terminal_table, write_tables

    with open_launcher(arguments) as launch:
        overrides = parse_overrides(arguments.overrides)
        runs = read_sweep(arguments.file, overrides)
        validate_keys_are_used(overrides, [run.cfg for run in runs])
        unfinished = find_unfinished_runs(runs)
        logger.info(f"{len(runs)} runs, of which {len(runs) - len(unfinished)} are finished.")
        if arguments.dry_run:
            print(*(run.label for run in unfinished), sep="\n")
            return
        try:
            launch(unfinished)
        finally:
            for save_dir in filter(Path.is_dir, {Path(run.cfg.save_dir) for run in runs}):
                write_leaderboard(save_dir)

    failed_ids = {run.id for run in find_unfinished_runs(unfinished)}
    for save_dir in dict.fromkeys(Path(run.cfg.save_dir) for run in runs if run.id not in failed_ids):
        finished = load_results(save_dir)
        rankings = rank_runs(finished)
        print("Wrote", *write_tables(rankings, save_dir))
        Console(markup=False).print(*map(build_terminal_table, rankings))
        log_image_files(find_image_files(run.directory for run in finished))
        print(f"For plots, run: tta-bench report {shlex.quote(str(save_dir))}")
    validate_runs_finished(unfinished, len(runs))
