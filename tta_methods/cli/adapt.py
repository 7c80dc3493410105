"""Predict a directory of unlabelled images, or a video, in order, while the model adapts under a guard."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path


def add_model_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `adapt`, `calibrate` and `check` share to `parser`."""
    parser.add_argument(
        "--model", required=True, help="a model's name, a checkpoint, or my_model.py:build_model"
    )
    parser.add_argument(
        "--classes",
        help="a text file with one class per line, or a directory of class directories: "
        "all the model's outputs, a subset, or CLIP's classes",
    )
    parser.add_argument("--batch-size", help="default: 8, or 1 for segmentation")
    parser.add_argument("overrides", nargs="*", help="config KEY VALUE pairs, such as PRECISION fp32")


def add_stream_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `adapt` and `check` share to `parser`."""
    parser.add_argument("input", type=Path, help="a directory of images, or a video file")
    add_model_arguments(parser)
    parser.add_argument(
        "--source-statistics",
        help="a file from `tta-bench calibrate`, or none (default: the state's, or else the model's own)",
    )
    parser.add_argument(
        "--class-shares",
        help="the class prior, if known: balanced, training, or weights, as in 3,1,1 or dog=3,cat=1",
    )


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `adapt` to `parser`."""
    add_stream_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("predictions.csv"), help="default: predictions.csv")
    parser.add_argument("--method", help="default: the state's method, or else keel")
    parser.add_argument("--state", type=Path, help="the state to resume and update (default: beside --out)")
    parser.add_argument(
        "--export",
        type=Path,
        help="path of the adapted model: a .safetensors, .pt or .onnx file, or a transformers directory",
    )
    parser.add_argument("--mix", action="store_true", help="read class directories in a shuffled order")
    parser.add_argument("--frame-rate", help="images per second to sustain, by skipping updates")
    parser.add_argument(
        "--guard",
        action=BooleanOptionalAction,
        help="fall back to the source model (default: the state's setting, or else on)",
    )


def get_flag_values(arguments: Namespace) -> dict[str, object]:
    """Return the values of the flags in `arguments` that set a config key, by that key."""
    values = {
        "MODEL.CLASSES": arguments.classes,
        "TEST.BATCH_SIZE": arguments.batch_size,
        "MODEL.ADAPTATION": getattr(arguments, "method", None),
        "SOURCE.STATISTICS": getattr(arguments, "source_statistics", None),
        "GUARD.ENABLED": getattr(arguments, "guard", None),
    }
    return {key: value for key, value in values.items() if value is not None}


def main(arguments: Namespace) -> None:
    """Run `adapt` with the parsed `arguments`."""
    from tta_methods.config.loader import validate_keys_are_used
    from tta_methods.config.node import parse_overrides
    from tta_methods.engine.builders import configure_process
    from tta_methods.inference.adaptation import AdaptationPaths, run_adaptation
    from tta_methods.inference.deployment_config import (
        build_deployment_config,
        get_task_name,
        parse_config_keys,
        validate_deployment_keys,
    )
    from tta_methods.inference.state_file import read_state_settings

    overrides = parse_overrides(arguments.overrides)
    if arguments.class_shares is not None:
        overrides["KEEL.CLASS_SHARES"] = arguments.class_shares
    paths = AdaptationPaths.from_arguments(
        arguments.input, arguments.out, arguments.state, arguments.export, Path(arguments.model)
    )
    task_name = get_task_name(arguments.model)
    stored_method, stored_values = read_state_settings(paths.state, task_name, overrides)
    values = stored_values | get_flag_values(arguments) | overrides
    method_name = str(values.pop("MODEL.ADAPTATION", stored_method))
    cfg = build_deployment_config(
        arguments.model, task_name, method_name, parse_config_keys(values, method_name)
    )
    validate_deployment_keys(overrides, cfg)
    validate_keys_are_used(get_flag_values(arguments) | overrides, [cfg])
    configure_process(cfg)
    run_adaptation(cfg, paths, arguments.mix, arguments.frame_rate)
