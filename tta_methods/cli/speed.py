"""Time methods against the plain engine, on random weights and generated images."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench speed` to `parser`."""
    parser.add_argument("--method", type=_split_commas, default="midea", help="comma-separated methods")
    parser.add_argument(
        "--model", type=_split_commas, default="vit_base_patch16_224", help="comma-separated model names"
    )
    parser.add_argument("--batch-size", type=_split_commas, default="8", help="comma-separated batch sizes")
    parser.add_argument("--all", action="store_true", help="every method, instead of the three options above")
    parser.add_argument("--seconds", default=1.0, help="the duration of each measurement (default: 1)")
    parser.add_argument(
        "--out", type=Path, help="a JSON file to write or resume (with --all: output/speed.json)"
    )
    parser.add_argument("overrides", nargs="*", help="config KEY VALUE pairs, such as ENGINE compiled")


def main(arguments: Namespace) -> None:
    """Run `tta-bench speed` with the parsed `arguments`."""
    from rich.console import Console

    from tta_methods.benchmark.speed.cases import SpeedCase, list_all_cases
    from tta_methods.benchmark.speed.table import build_speed_table, measure_cases
    from tta_methods.config.loader import build_config
    from tta_methods.config.node import parse_overrides
    from tta_methods.engine.builders import configure_process
    from tta_methods.runtime.device import Runtime
    from tta_methods.settings import Count, Positive, validate_value

    overrides = parse_overrides(arguments.overrides)
    output_path = arguments.out
    cfg = build_config(overrides)
    seconds = validate_value("--seconds", Positive, arguments.seconds)
    runtime = Runtime.resolve(cfg.device, cfg.precision)
    configure_process(cfg)
    if arguments.all:
        cases = list_all_cases(runtime.device.type == "cuda")
        output_path = output_path or Path(cfg.save_dir) / "speed.json"
    else:
        sizes = [validate_value("--batch-size", Count, size) for size in arguments.batch_size]
        cases = [SpeedCase(*case) for case in product(arguments.method, arguments.model, sizes)]
    rows = measure_cases(
        [replace(case, overrides=case.overrides | overrides) for case in cases], seconds, output_path
    )
    Console(markup=False, width=240).print(build_speed_table(rows))
    print(
        f"Images/s in {runtime.precision} on {runtime.describe_hardware()}, whose matrix rate is "
        f"{rows[0]['matrix_rate'] / 1e12:.3g} TFLOP/s. In brackets: our step against that path."
    )
