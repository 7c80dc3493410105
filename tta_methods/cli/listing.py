"""List the methods, the data sets and the shipped configs, or describe one method."""

import textwrap
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tta_methods.base import TTAMethod


DESCRIPTION_WIDTH = 60
OVERVIEW_WIDTH = 90


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tta-bench list` to `parser`."""
    parser.add_argument("method", nargs="?", help="show its paper, settings, cost and supported models")


def main(arguments: Namespace) -> None:
    """Run `tta-bench list` with the parsed `arguments`."""
    if arguments.method:
        _print_method(arguments.method)
    else:
        _print_catalog()


def _print_method(name: str) -> None:
    from tabulate import tabulate

    from tta_methods.citations import format_citation
    from tta_methods.config.keys import get_setting_keys
    from tta_methods.registry import METHODS
    from tta_methods.settings import get_field_descriptions, resolve_method_config

    method = METHODS[name]
    settings_class = method.settings_class
    settings = resolve_method_config(settings_class, is_segmentation=not method.classifies).settings
    overview = {
        "Paper": format_citation(method),
        "Models": _format_supported_models(method),
        "Cost": method.cost and f"{method.cost} (F is a forward pass, and B a backward one)",
        "Source data": _format_source_data(settings.source_use(), method.accepts_source_statistics),
        "Predicts": f"{'after' if method.predicts_after_adapting else 'before'} it adapts to a batch",
    }
    for preset, values in settings_class.presets.items():
        overview[f"Preset {preset}"] = ", ".join(f"{field}={value}" for field, value in values.items())
    print(f"{method.name}: {_get_summary(method)}\n")
    overview_rows = [row for row in overview.items() if row[1]]
    print(tabulate(overview_rows, tablefmt="plain", maxcolwidths=[None, OVERVIEW_WIDTH]))

    keys = get_setting_keys(method.name, settings_class)
    unused_fields = settings.get_unused_fields()
    rows = []
    for field, description in get_field_descriptions(settings_class).items():
        unused_reason = f" Unused by default: {unused_fields[field]}." if field in unused_fields else ""
        meaning = textwrap.fill(description + unused_reason, DESCRIPTION_WIDTH)
        rows.append((field, keys[field], str(getattr(settings, field)), meaning))
    if rows:
        print(
            "",
            tabulate(rows, ["Setting", "Config key", "Default", "Meaning"], disable_numparse=True),
            sep="\n",
        )


def _get_summary(method: type) -> str:
    return (method.__doc__ or "").partition("\n")[0]


def _format_source_data(image_use: str, accepts_statistics: bool) -> str:
    if image_use == "none":
        return "optional: source statistics" if accepts_statistics else "none"
    return f"{image_use}: source images" + (" or source statistics" if accepts_statistics else "")


def _format_supported_models(method: "type[TTAMethod]") -> str:
    classifier = "any classifier with a linear head" if method.needs_head else "any classifier"
    if method.needs_patches:
        classifier = "a vision transformer"
        if method.needs_class_token:
            classifier += " with a class token and absolute positions"
    is_supported = {classifier: method.classifies, "a segmentation model": method.segments}
    return ", or ".join(model for model, supported in is_supported.items() if supported)


def _print_catalog() -> None:
    from rich.console import Console
    from rich.table import Table

    from tta_methods.benchmark.sweeps.grid import list_shipped_sweeps
    from tta_methods.config.yaml_files import list_shipped_configs
    from tta_methods.data.dataset import DATASETS
    from tta_methods.registry import METHODS

    methods = Table("method", "", box=None)
    for method in METHODS.list_classes():
        prefix = "A reconstruction. " if method.reconstruction else ""
        methods.add_row(method.name, prefix + _get_summary(method))
    benchmarks: dict[str, list[str]] = {}
    for path in list_shipped_configs().values():
        if path.stem != "base":
            benchmarks.setdefault(path.parent.name, []).append(path.stem)
    configs = Table("--cfg", "", box=None)
    for benchmark, names in benchmarks.items():
        configs.add_row(f"{benchmark}/", " ".join(names))
    datasets = f"data sets, each with any method as <data set>/<method>: {' '.join(DATASETS.list_names())}"
    Console(markup=False).print(
        methods, "", configs, "", datasets, "", f"sweeps: {' '.join(list_shipped_sweeps())}"
    )
