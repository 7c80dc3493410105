"""Download and unpack the part of a published data set that a config reads."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench fetch` to `parser`."""
    parser.add_argument(
        "--cfg", required=True, help="the config whose data to download, such as imagenet_c/midea"
    )
    parser.add_argument(
        "--dialect", help="the harness that the file is from: doebler, cotta or continual_mae"
    )
    parser.add_argument(
        "--archive", type=Path, action="append", default=[], help="extract this file instead; may be repeated"
    )
    parser.add_argument("--keep-archives", action="store_true", help="keep the archives after extraction")
    parser.add_argument("--mirror", help="a base URL with the publisher's paths, to use instead")
    parser.add_argument("overrides", nargs=REMAINDER, help="KEY VALUE pairs, such as DATA_DIR ~/data")


def main(arguments: Namespace) -> None:
    """Run `tta-bench fetch` with the parsed `arguments`."""
    from tta_methods.benchmark.segments import list_domains, plan_segments
    from tta_methods.config.loader import load_config
    from tta_methods.data.download.dataset_fetcher import fetch_dataset
    from tta_methods.engine.builders import build_dataset

    cfg = load_config(arguments.cfg, arguments.overrides, arguments.dialect)
    dataset = build_dataset(cfg, list_domains(plan_segments(cfg)))
    print(f"Ready: {fetch_dataset(dataset, arguments.mirror, arguments.archive, arguments.keep_archives)}")
