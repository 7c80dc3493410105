"""Validate merged config values into a frozen `Config`, and write one back."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from tta_methods.config.external_formats import translate_external_config
from tta_methods.config.keys import (
    flatten_config,
    get_all_keys,
    get_config_groups,
    get_harness_keys,
    get_inherited_keys,
    get_method_keys,
    get_result_affecting_keys,
    get_setting_keys,
    get_storable_values,
    import_plugins,
    parse_values,
)
from tta_methods.config.node import ConfigNode, flatten_node, get_default_values, parse_overrides
from tta_methods.config.schema import DATA_CLASSES, BaseConfig, Config
from tta_methods.config.yaml_files import read_named_config
from tta_methods.data.classes import list_class_directories, read_class_names
from tta_methods.data.corruptions.imagenet_c import GENERATED_CORRUPTIONS
from tta_methods.data.dataset import DATASETS, Dataset
from tta_methods.errors import InputError, resolve_choice
from tta_methods.io.files import atomic_write
from tta_methods.protocols.base import PROTOCOLS
from tta_methods.registry import METHODS
from tta_methods.settings import Scope, resolve_method_config, validate_value
from tta_methods.tasks.task import TASKS


def load_config(
    source: CfgNode | str | os.PathLike[str], overrides: Sequence[Any] = (), dialect: str | None = None
) -> Config:
    """Merge a config and its overrides with yacs, and validate the result.

    Args:
        source: A `CfgNode`, which is not modified, a YAML file, or the name of a shipped config.
        overrides: Alternating keys and values. Each key must have an effect.
        dialect: The harness that `source` and `overrides` were written for, if it is not this one.
    """
    override_values = parse_overrides(overrides)
    import_plugins(override_values.get("PLUGINS"))
    if isinstance(source, CfgNode):
        values = _get_non_default_values(source)
    else:
        values = read_named_config(os.fspath(source), allow_external=bool(dialect))
    values |= override_values  # as one layer, so that an overridden PLUGINS is not imported
    node = ConfigNode()
    node.merge_from_dict(translate_external_config(dialect, values) if dialect else values)
    cfg = build_config(_get_non_default_values(node))
    validate_keys_are_used(override_values, [cfg])
    return cfg


def _get_non_default_values(node: CfgNode) -> dict[str, Any]:
    defaults = get_default_values()
    return {key: value for key, value in flatten_node(node).items() if value != defaults.get(key, MISSING)}


def build_config(values: Mapping[str, Any]) -> Config:
    """Validate all `values`, by dotted key, and return the `Config` of the keys that their method reads."""
    import_plugins(values.get("PLUGINS"))
    values = {key: value for key, value in parse_values(values).items() if value is not MISSING}
    method = METHODS[values.get("MODEL.ADAPTATION", "source")]
    dataset = DATASETS[values.get("CORRUPTION.DATASET", "folder")]
    inherited = {
        key: values[parent] for parent, key in get_inherited_keys(method).items() if parent in values
    }
    values = inherited | values | {"MODEL.ADAPTATION": method.name, "CORRUPTION.DATASET": dataset.name}
    if "SETTING" in values:
        values["SETTING"] = PROTOCOLS[values["SETTING"]].name
    values["MODEL.CLASSES"] = resolve_class_names(values.get("MODEL.CLASSES", ()))
    if dataset.default_domains and dataset.is_precropped and "CORRUPTION.TYPE" in values:
        values["CORRUPTION.TYPE"] = [
            resolve_choice(name, GENERATED_CORRUPTIONS, "CORRUPTION.TYPE")
            for name in values["CORRUPTION.TYPE"]
        ]

    fields_by_group: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for key, spec in get_method_keys(method.name, dataset.name).items():
        if key in values or spec.group != "settings":
            value = validate_value(key, spec.annotation, values.get(key, spec.default))
            fields_by_group[spec.group][spec.name] = value
    settings, preset = resolve_method_config(
        method.settings_class,
        fields_by_group["settings"],
        is_segmentation=TASKS[dataset.task].is_dense,
        preset=fields_by_group[None].get("requested_preset", ""),
    )
    groups = {name: group_class(**fields_by_group[name]) for name, group_class in get_config_groups().items()}
    return Config(**fields_by_group[None], **groups, settings=settings, preset=preset)


def resolve_class_names(classes: tuple[str, ...]) -> tuple[str, ...]:
    """Return `classes`, the value of MODEL.CLASSES, or the names in the path that is its only item."""
    if len(classes) == 1 and classes != (DATA_CLASSES,):
        path = Path(classes[0]).expanduser()
        return tuple(list_class_directories(path) if path.is_dir() else read_class_names(path))
    return classes


def validate_keys_are_used(keys: Iterable[str], cfgs: Sequence[BaseConfig]) -> None:
    """Raise `InputError` if one of the command-line `keys` has no effect on any of `cfgs`.

    Keys from files are exempt, because one file may serve several methods.
    """
    known_keys = get_all_keys()
    for key in keys:
        if key in known_keys and all(reasons := [get_unused_key_reason(key, cfg) for cfg in cfgs]):
            raise InputError(f"{key} has no effect here: {reasons[0]}. Leave it out.")


def get_unused_key_reason(key: str, cfg: BaseConfig) -> str:
    """Return why `key` has no effect on `cfg`, or "" if it has one."""
    method_name = cfg.model.adaptation
    key = get_inherited_keys(cfg.method).get(key, key)
    if key not in get_method_keys(method_name):
        return f"the method is {method_name}, which does not read it"
    if key.startswith("GUARD.") and key != "GUARD.ENABLED" and not cfg.guarded:
        return "the guard is off (GUARD.ENABLED)"
    has_comparison = isinstance(cfg, Config) and cfg.test.compare_with
    if key == "SOURCE.STATISTICS" and not (cfg.method.accepts_source_statistics or has_comparison):
        return f"{method_name} reads no source statistics"
    setting_keys = get_setting_keys(method_name, type(cfg.settings))
    for name, reason in cfg.settings.get_unused_fields().items():
        if setting_keys[name] == key:
            return reason
    return _get_unused_benchmark_key_reason(key, cfg) if isinstance(cfg, Config) else ""


def _get_unused_benchmark_key_reason(key: str, cfg: Config) -> str:
    if key.startswith("FIT.") and (
        cfg.dataset.load_training_images is Dataset.load_training_images or cfg.model.ckpt_path
    ):
        return "only the quick start fine-tunes its model"
    if key == "TEST.DELTA_DIRICHLET" and not cfg.protocol.orders_by_label:
        return "SETTING is not a correlated one"
    if key == "ENGINE" and cfg.test.budget:
        return "TEST.BUDGET counts passes on the plain engine"
    if key == "TEST.CLEAN_DIR" and not cfg.test.forgetting:
        return "TEST.FORGETTING is off"
    return ""


def write_config(cfg: Config, path: Path) -> None:
    """Write the resolved values of `cfg` to the YAML file at `path`."""
    nested: dict[str, Any] = {}
    for key, value in get_storable_values(cfg).items():
        group_name, _, name = key.rpartition(".")
        group = nested.setdefault(group_name, {}) if group_name else nested
        group[name] = list(value) if isinstance(value, tuple) else value
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(nested, allow_unicode=True), encoding="utf-8")


def build_comparison_configs(cfg: Config) -> list[Config]:
    """Return Source under TEST.WITH_SOURCE, then `cfg`, then the distinct configs of TEST.COMPARE_WITH."""
    cfgs = [cfg]
    if cfg.test.with_source and cfg.model.adaptation != "source":
        cfgs.insert(0, _replace_method(cfg, {"MODEL.ADAPTATION": "source"}))
    for name in cfg.test.compare_with:
        other = _replace_method(cfg, read_named_config(name))
        if get_result_affecting_keys(other) != get_result_affecting_keys(cfg):
            cfgs.append(other)
    return cfgs


def _replace_method(cfg: Config, other_values: dict[str, Any]) -> Config:
    """Return the model and stream of `cfg` with the method that `other_values` configure."""
    import_plugins(other_values.get("PLUGINS"))
    shared_keys = {key for key, spec in get_harness_keys().items() if Scope.METHOD not in spec.scope}
    shared_values = {key: value for key, value in flatten_config(cfg).items() if key in shared_keys}
    method_values = {key: value for key, value in other_values.items() if key not in shared_keys}
    return build_config(shared_values | method_values | {"TEST.COMPARE_WITH": ()})
