"""Run a method on a stream, as a config describes."""

import shlex
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `run` to `parser`."""
    parser.add_argument("--cfg", required=True, help="a YAML file, or a name from `tta-bench list`")
    parser.add_argument(
        "--dialect", help="the harness that the file was written for: doebler, cotta or continual_mae"
    )
    parser.add_argument("--in-sweep", action="store_true", help=SUPPRESS)  # the sweep writes the leaderboard
    parser.add_argument("--rung", type=int, help=SUPPRESS)  # a trial of `tune`, stored next to its config
    parser.add_argument("overrides", nargs=REMAINDER, help="KEY VALUE pairs, such as TEST.BATCH_SIZE 1")


def main(arguments: Namespace) -> None:
    """Run the config that `arguments` name, and print its summary."""
    from rich.console import Console

    from tta_methods.config.loader import load_config
    from tta_methods.engine.builders import configure_process

    cfg = load_config(arguments.cfg, arguments.overrides, arguments.dialect)
    configure_process(cfg)
    if arguments.rung is not None:
        from tta_methods.benchmark.sweeps.trial import run_trial

        run_trial(cfg, arguments.rung, Path(arguments.cfg).parent)
        return

    from tta_methods.benchmark.api import run_comparison
    from tta_methods.reporting.leaderboard import LEADERBOARD_FILE
    from tta_methods.reporting.summary import build_summary_table, format_comparison

    comparison = run_comparison(cfg, write_summaries=not arguments.in_sweep)
    if arguments.in_sweep:
        return
    Console().print(build_summary_table(comparison.all_results))
    print(f"Leaderboard: {Path(cfg.save_dir, LEADERBOARD_FILE)}")
    if sentence := format_comparison(comparison.all_results):
        print(sentence)
    if comparison.report_path:
        print(f"Report: {comparison.report_path}")
    else:
        print(f"To compare all runs there, with plots, run: tta-bench report {shlex.quote(cfg.save_dir)}")
