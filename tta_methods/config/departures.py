"""Determine how a run differs from the published method whose name it carries."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

from tta_methods.base import TTAMethod
from tta_methods.config.keys import is_builtin_method, list_parent_methods
from tta_methods.config.loader import build_config
from tta_methods.config.schema import BaseConfig, Config
from tta_methods.config.yaml_files import list_shipped_configs, read_named_config
from tta_methods.errors import InputError
from tta_methods.io.migrations import get_legacy_departures
from tta_methods.io.results import RunResult
from tta_methods.methods.cotta import PUBLISHED_THRESHOLDS
from tta_methods.methods.eata import PUBLISHED_FISHER_WEIGHT, PUBLISHED_MARGINS
from tta_methods.methods.pea import PUBLISHED_JUMP_RATIOS
from tta_methods.registry import METHODS
from tta_methods.settings import OptimSettings, Settings, resolve_method_config
from tta_methods.tasks.task import TASKS

# The shipped configs of these data sets hold the published recipes.
PAPER_DATASETS = {"classification": ("imagenet_c", "cifar10_c", "cifar100_c"), "segmentation": ("acdc",)}
UNPUBLISHED_CONFIGS = ("acdc/midea",)  # MiDEA's paper has no segmentation experiment
# The published settings of methods whose defaults and shipped configs use another learning rate.
PUBLISHED_OVERRIDES: dict[str, list[dict[str, Any]]] = {
    "rmt": [{"lr": 1e-2}, {"optimizer": "Adam", "lr": 1e-3}]
}
# The published values that a setting of None resolves to.
AUTOMATIC_VALUES: dict[tuple[str, str], list[float]] = {
    ("cotta", "threshold"): [*PUBLISHED_THRESHOLDS.values()],
    ("eata", "diversity_margin"): [*PUBLISHED_MARGINS.values()],
    ("eata", "fisher_weight"): [PUBLISHED_FISHER_WEIGHT],
    ("pea", "jump_ratio"): [*PUBLISHED_JUMP_RATIOS.values()],
}
# The name prefixes of the data sets on which GTTA's published recipe is its style-transfer variant.
GTTA_STYLE_TRANSFER_DATASETS = ("imagenet_", "ccc", "domainnet126")
MAX_LISTED_VALUES = 7


class Recipe(NamedTuple):
    """A published configuration of a method."""

    settings: Settings
    reset_after_updates: int = 0


def get_departures(result: RunResult) -> list[str]:
    """Return the departures recorded in `result`. Derive them if it predates release 0.5.0."""
    if result.departures is not None:
        return result.departures
    protocol = result.protocol
    departures = _find_departures(vars(result), protocol["dataset"])
    return departures + get_legacy_departures(result.method, result.method_version, protocol["model"])


def find_config_departures(cfg: Config) -> list[str]:
    """Return one phrase for each difference between `cfg` and the nearest published recipe of its method."""
    return find_method_departures(cfg, description=cfg.desc, search=cfg.search, budget=cfg.test.budget)


def find_method_departures(
    cfg: BaseConfig, description: str = "", search: str = "", budget: float | None = None
) -> list[str]:
    """Return the departures of `cfg`. `description`, `search` and `budget` are a benchmark's keys."""
    fields = {
        "method": cfg.method.name,
        "task": cfg.task.name,
        "description": description,
        "settings": asdict(cfg.settings),
        "search": search,
        "used_source_data": bool(cfg.source.data_dir),
        "batch_size": cfg.batch_size,
        "reset_after_updates": cfg.model.reset_after_num_updates,
        "episodic": cfg.model.episodic,
        "steps": cfg.steps,
        "guard": cfg.guarded,
        "batch_norm": cfg.model.batch_norm,
        "budget": budget,
        "precision": cfg.precision,
    }
    return _find_departures(fields, cfg.dataset_name)


def find_harness_departures(result: Mapping[str, Any]) -> list[str]:
    """Return the departures in `result` that the harness applied, as opposed to changed settings."""
    applies = {
        "episodic": result["episodic"],
        f"{result['steps']} steps per batch": result["steps"] > 1,
        "guarded": result["guard"],
        "pooled batch norms": result["batch_norm"] == "pooled" and result["method"] != "source",
        f"within {result['budget'] or 0:g} passes": result["budget"],
        "int8": result["precision"] == "int8",
    }
    return [departure for departure, is_applied in applies.items() if is_applied]


def _find_departures(result: Mapping[str, Any], dataset: str) -> list[str]:
    try:
        method = METHODS[result["method"]]
        settings_class = method.settings_class
        settings = settings_class(
            **{k: v for k, v in result["settings"].items() if k in settings_class.get_annotations()}
        )
    except InputError:  # a plug-in that is not loaded, or whose settings class rejects the stored values
        return [*_compare_reset_interval(result, 0), *find_harness_departures(result)]
    recipes = _list_recipes(method, result, dataset)
    departures = min((_compare_with_recipe(result, settings, recipe) for recipe in recipes), key=len)
    if departures and result.get("search"):
        departures.insert(0, "tuned")
    if settings.source_use() == "optional" and not result["used_source_data"]:
        departures.append("no source data")
    if method.name == "gtta" and dataset.startswith(GTTA_STYLE_TRANSFER_DATASETS):
        departures.append("mixup instead of style transfer")
    return departures + find_harness_departures(result)


def _list_recipes(method: type[TTAMethod], result: Mapping[str, Any], dataset: str) -> list[Recipe]:
    """Return the recipes that `result` may be compared with. The first one wins a tie."""
    parents = list_parent_methods(method)
    if parents and parents[0].settings_class is method.settings_class:
        return _list_recipes(parents[0], result, dataset)
    if method.name == "keel" or not is_builtin_method(method):  # their defaults define them
        is_segmentation = TASKS[result["task"]].is_dense
        return [
            Recipe(resolve_method_config(method.settings_class, is_segmentation=is_segmentation).settings)
        ]
    defaults, paper_datasets = method.settings_class(), PAPER_DATASETS[result["task"]]
    if method.name in PUBLISHED_OVERRIDES:
        return [Recipe(replace(defaults, **overrides)) for overrides in PUBLISHED_OVERRIDES[method.name]]
    recipes = []
    for name in list_shipped_configs():
        directory, _, stem = name.partition("/")
        is_applicable = directory == dataset if dataset in paper_datasets else directory in paper_datasets
        may_match = stem.startswith(method.name) or result["description"]  # avoids parsing every config
        if not (is_applicable and may_match) or name in UNPUBLISHED_CONFIGS:
            continue
        cfg = _load_shipped_config(name)
        # A variant such as MiDEA-U or ETA applies only under its own DESC, or else its own batch size.
        is_selected = (
            cfg.desc == result["description"]
            if cfg.desc
            else stem == method.name or cfg.test.batch_size == result["batch_size"]
        )
        if cfg.model.adaptation == method.name and is_selected:
            recipes.append(Recipe(cfg.settings, cfg.model.reset_after_num_updates))
    return [*recipes, Recipe(defaults)] if dataset in paper_datasets else [Recipe(defaults), *recipes]


@cache
def _load_shipped_config(name: str) -> Config:
    return build_config(read_named_config(str(list_shipped_configs()[name])))


def _compare_with_recipe(result: Mapping[str, Any], settings: Settings, recipe: Recipe) -> list[str]:
    ignored, published, batch_size = set(settings.get_unused_fields()), recipe.settings, result["batch_size"]
    if (
        isinstance(settings, OptimSettings)
        and isinstance(published, OptimSettings)
        and math.isclose(settings.get_learning_rate(batch_size), published.get_learning_rate(batch_size))
    ):
        ignored |= {"lr", "lr_per_image"}
    departures = []
    for name, value in asdict(settings).items():
        expected = getattr(published, name, value)
        accepted = AUTOMATIC_VALUES.get((result["method"], name), []) if expected is None else []
        if name not in ignored and value not in [expected, *accepted]:
            departures.append(_format_setting(name, value, expected))
    return departures + _compare_reset_interval(result, recipe.reset_after_updates)


def _format_setting(name: str, value: Any, expected: Any) -> str:
    if (
        isinstance(value, tuple) and len(value) > MAX_LISTED_VALUES
    ):  # such as one class prior per ImageNet class
        return f"{name} ({len(value)} values)"
    text = f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
    return f"update gate ({text})" if name == "max_class_imbalance" and value < 1 <= expected else text


def _compare_reset_interval(result: Mapping[str, Any], expected: int) -> list[str]:
    if (interval := result["reset_after_updates"]) == expected:
        return []
    return [f"reset every {interval} updates" if interval else "no periodic reset"]
