"""`tta-bench`. Each sub-command imports its heavy modules only when it runs."""

import argparse
import atexit
import gc
import os
import re
import signal
import sys
import textwrap
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import tta_methods
from tta_methods.cli import (
    adapt,
    calibrate,
    check,
    fetch,
    fit,
    leaderboard,
    listing,
    report,
    run,
    speed,
    sweep,
    tune,
)
from tta_methods.errors import InputError, Stopped

DESCRIPTION = "Continual test-time adaptation: adapt a vision model to a shifting stream, without labels."
HELP_WIDTH = 78
SIGNAL_EXIT_CODE_BASE = 128  # shells report a fatal signal N as exit code 128 + N


class Command(NamedTuple):
    """A sub-command: its `module` with `add_arguments` and `main`, its `help`, and `example` arguments."""

    module: ModuleType
    help: str
    example: str


COMMANDS = {
    "check": Command(
        check,
        "Detect drift in unlabeled images, and estimate from a few labels whether adaptation helps.",
        "camera --model mine.safetensors --reference train",
    ),
    "adapt": Command(
        adapt,
        "Predict a directory of unlabeled images, or a video, in order, while the model adapts.",
        "camera --model mine.safetensors --out predictions.csv",
    ),
    "calibrate": Command(
        calibrate,
        "Compute the statistics of a model's training images, for --source-statistics.",
        "train --model mine.safetensors --out statistics.safetensors",
    ),
    "run": Command(
        run,
        "Run a method on a stream, as a config describes.",
        "--cfg folder/keel DATA_DIR photos CORRUPTION.NUM_EX 400",
    ),
    "sweep": Command(
        sweep,
        "Run a grid of configs, overrides and seeds, locally or on Slurm. Finished runs are skipped.",
        "midea/ingredients DATA_DIR ~/data",
    ),
    "tune": Command(
        tune,
        "Tune every method of a sweep with an equal budget on a held-out stream, and write the configs.",
        "keel/rivals DATA_DIR photos",
    ),
    "leaderboard": Command(
        leaderboard,
        "Rank finished runs over their seeds, as CSV, Markdown and LaTeX.",
        "output --against tent",
    ),
    "report": Command(report, "Plot finished runs, as one HTML page and as figure files.", "output"),
    "fetch": Command(
        fetch,
        "Download and extract the part of a published data set that a config reads.",
        "--cfg imagenet_c/midea DATA_DIR ~/data",
    ),
    "fit": Command(
        fit,
        "Fine-tune a model on labeled images or label maps, into a checkpoint for MODEL.CKPT_PATH.",
        "train --val test --out mine.safetensors",
    ),
    "speed": Command(
        speed,
        "Time methods against the plain engine, on random weights and generated images.",
        "--method keel,midea --model vit_small_patch16_224",
    ),
    "list": Command(
        listing, "List the methods, the data sets and the shipped configs, or describe one method.", "keel"
    ),
}


@cache
def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tta-bench` and its sub-commands."""
    parser = argparse.ArgumentParser(prog="tta-bench", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=tta_methods.__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.help,
            description=textwrap.fill(command.help, HELP_WIDTH),
            epilog=f"example:\n  tta-bench {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.module.add_arguments(subparser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tta-bench` with the arguments `argv`, by default the process's, and return the exit code."""
    parser = build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    if not (arguments.command or unparsed):
        parser.print_help()
        return 0
    # argparse consumes a variadic positional only once, so pairs after an option remain unparsed.
    if unparsed and (not hasattr(arguments, "overrides") or unparsed[0].startswith("-")):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if unparsed:
        arguments.overrides += unparsed

    _import_torch(is_deployment=arguments.command in ("adapt", "check"))
    from tta_methods.console import ConsoleHandler, attach_log_handler

    try:
        with attach_log_handler(ConsoleHandler()):
            COMMANDS[arguments.command].module.main(arguments)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not (
            isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))
        ):
            raise
        print("error: Out of memory. Try a smaller batch, image size or model.", file=sys.stderr)
        return 1
    except Stopped as stop:
        return SIGNAL_EXIT_CODE_BASE + stop.signal
    except KeyboardInterrupt:
        return SIGNAL_EXIT_CODE_BASE + signal.SIGINT
    return 0


def _import_torch(is_deployment: bool) -> None:
    """Import torch with garbage collection off, which saves about a second at import and again at exit."""
    if "torch" not in sys.modules:
        if is_deployment:  # idle threads would spin on the cores that decode large images
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        gc.disable()
        import_module("torchvision" if is_deployment else "torch")
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
