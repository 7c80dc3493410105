"""Find out whether your images have drifted, and whether adapting to them helps your model."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from tta_methods.cli.adapt import add_stream_arguments, get_flag_values
from tta_methods.errors import InputError

DEFAULTS = {"out": Path("check"), "ignore_index": 255}
# The options that a repeated check keeps, by attribute of the parsed arguments.
REPEATED_OPTIONS = (
    "model", "classes", "batch_size", "source_statistics", "class_shares",
    "reference", "val", "metric", "methods", "ignore_index", "out",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `check` to `parser`."""
    add_stream_arguments(parser)
    parser.add_argument("--out", type=Path, help="a directory (default: check)")
    parser.add_argument(
        "--labels",
        type=Path,
        help="a CSV file with the columns image and class; class directories; or label maps",
    )
    parser.add_argument("--reference", type=Path, help="a directory of images from the training distribution")
    parser.add_argument("--val", type=Path, help="class directories of such images, held out from training")
    parser.add_argument(
        "--metric",
        choices=("accuracy", "balanced_accuracy"),
        help="the metric that decides (default: balanced_accuracy if the reference is imbalanced)",
    )
    parser.add_argument("--methods", default="", help="comma-separated (default: those that suit the model)")
    parser.add_argument("--ignore-index", help="the label that a map leaves out (default: 255)")
    parser.set_defaults(**DEFAULTS)


class ShellFormatter:
    """Writes the next steps as shell commands, given the parsed `arguments` of this check."""

    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments

    def format_check(self, labels_path: Path) -> str:
        """Return the command that repeats the check with the labels at `labels_path`."""
        tokens = ["tta-bench", "check", str(self._arguments.input)]
        for name in REPEATED_OPTIONS:
            if (value := getattr(self._arguments, name)) not in (None, "", DEFAULTS.get(name)):
                tokens += [f"--{name.replace('_', '-')}", str(value)]
        return shlex.join([*tokens, "--labels", str(labels_path), *self._arguments.overrides])

    def format_adapt(self, arguments: Sequence[str], predictor_options: dict[str, str]) -> str:
        """Return the `adapt` command with `arguments`. `predictor_options` are not used."""
        return shlex.join(
            ["tta-bench", "adapt", str(self._arguments.input), "--model", self._arguments.model, *arguments]
        )


def main(arguments: Namespace) -> None:
    """Run `check` with the parsed `arguments`."""
    from tta_methods.config.node import parse_overrides
    from tta_methods.config.schema import IgnoreIndex
    from tta_methods.diagnostics.adaptation_check import AdaptationCheck
    from tta_methods.diagnostics.check_report import run_check
    from tta_methods.diagnostics.reference import Reference
    from tta_methods.engine.builders import configure_process
    from tta_methods.inference.deployment_config import validate_deployment_keys
    from tta_methods.inference.video import open_frames
    from tta_methods.settings import validate_value

    overrides = parse_overrides(arguments.overrides)
    for key, option in (("MODEL.ADAPTATION", "--methods"), ("KEEL.CLASS_SHARES", "--class-shares")):
        if key in overrides:
            raise InputError(f"Give {key} to `check` as {option}.")
    check = AdaptationCheck(
        frames=open_frames(arguments.input),
        output_directory=arguments.out,
        model=arguments.model,
        config_values=get_flag_values(arguments) | overrides,
        method_names=arguments.methods.replace(",", " ").split(),
        class_prior=arguments.class_shares,
        ignore_index=validate_value("--ignore-index", IgnoreIndex, arguments.ignore_index),
        labels_path=arguments.labels,
        reference=arguments.reference and Reference(arguments.reference, "--reference"),
        validation=arguments.val and Reference(arguments.val, "--val"),
        metric=arguments.metric,
    )
    validate_deployment_keys(overrides, check.source_config)
    configure_process(check.source_config)
    input_names = (arguments.input, arguments.model, arguments.labels, arguments.classes)
    print(run_check(check, ShellFormatter(arguments), [Path(name) for name in input_names if name]))
