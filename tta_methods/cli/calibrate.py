"""Compute the source statistics of a model from its training images, for --source-statistics."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tta_methods.cli.adapt import add_model_arguments, get_flag_values
from tta_methods.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `calibrate` to `parser`."""
    parser.add_argument(
        "data", help="a directory of training images, with or without class directories; cifar10 or cifar100"
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("statistics.safetensors"), help="default: statistics.safetensors"
    )


def main(arguments: Namespace) -> None:
    """Run `calibrate` with the parsed `arguments`."""
    from tta_methods.config.loader import validate_keys_are_used
    from tta_methods.config.node import parse_overrides
    from tta_methods.engine.builders import configure_process
    from tta_methods.inference.calibration import calibrate_predictor
    from tta_methods.inference.deployment_config import (
        build_deployment_config,
        get_task_name,
        parse_config_keys,
        validate_deployment_keys,
    )
    from tta_methods.inference.predictor import Predictor
    from tta_methods.io.ownership import lock_output
    from tta_methods.models.source_statistics import STATISTICS_FILE

    out = arguments.out
    if out.suffix != ".safetensors":
        raise InputError(f"--out must end in .safetensors; got {out}.")
    overrides = parse_overrides(arguments.overrides)
    values = parse_config_keys(get_flag_values(arguments) | overrides, "source")
    cfg = build_deployment_config(
        arguments.model, get_task_name(arguments.model), "source", values, {"guarded": False}
    )
    validate_deployment_keys(overrides, cfg)
    validate_keys_are_used(overrides, [cfg])
    configure_process(cfg)
    with lock_output(out, STATISTICS_FILE, [Path(arguments.model)]):
        statistics = calibrate_predictor(Predictor.from_config(cfg), arguments.data)
        statistics.save(out)
    labels = "without a class prior" if statistics.class_prior is None else "with their class prior"
    print(f"Saved {out}: the statistics of {statistics.image_count} images, {labels}.")
