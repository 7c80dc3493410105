"""The config keys, derived from the schema and the registered methods, and the parsing of their values."""

from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from tta_methods.base import TTAMethod
from tta_methods.config.schema import Config
from tta_methods.data.dataset import DATASETS
from tta_methods.data.labelled import DOWNLOADABLE_DATASETS
from tta_methods.errors import InputError, resolve_choice
from tta_methods.io.migrations import validate_not_renamed
from tta_methods.io.path_names import abbreviate_home, get_absolute_path
from tta_methods.plugins import import_plugin
from tta_methods.registry import METHODS
from tta_methods.settings import (
    OptimSettings,
    Scope,
    Settings,
    get_changed_defaults,
    get_field_descriptions,
    resolve_method_config,
    validate_value,
)
from tta_methods.tasks.task import TASKS

# The placeholder for a default that depends on the method, its preset or the data set.
DEPENDENT_DEFAULT = "default"
DATASET_DEPENDENT_KEYS = ("MODEL.ARCH", "CORRUPTION.TYPE", "TEST.BATCH_SIZE")
_OPTIM_KEY_NAMES = {"optimizer": "METHOD", "weight_decay": "WD"}


class Key(NamedTuple):
    """The specification of a config key.

    Attributes:
        annotation: The type of its value.
        default: Its default value.
        group: The field of `Config` that holds its dataclass, or None for a field of `Config` itself.
        name: The name of its field.
        description: Its meaning.
        scope: What it applies to.
    """

    annotation: Any
    default: object
    group: str | None
    name: str
    description: str
    scope: Scope


_PRESET_SPEC = Key(
    str, "", None, "requested_preset", "A preset of the method's settings.", Scope.METHOD | Scope.INCIDENTAL
)


@cache
def get_config_groups() -> dict[str, Any]:
    """Return the dataclass of each group, by its field name in `Config`."""
    return {name: hint for name, hint in get_type_hints(Config).items() if is_dataclass(hint)}


@cache
def get_harness_keys() -> Mapping[str, Key]:
    """Return the keys that do not depend on the method."""
    group_scopes = {field.name: field.metadata.get("scope", Scope.GENERAL) for field in fields(Config)}
    keys = {}
    for group, group_class in [(None, Config), *get_config_groups().items()]:
        hints = get_type_hints(group_class, include_extras=True)
        descriptions = get_field_descriptions(group_class)
        for field in fields(group_class):
            if group is None and not descriptions[field.name]:  # a group, or derived from other keys
                continue
            key = field.metadata.get("key") or (f"{group}.{field.name}" if group else field.name).upper()
            scope = field.metadata.get("scope", Scope.GENERAL) | group_scopes.get(group or "", Scope.GENERAL)
            keys[key] = Key(
                hints[field.name], field.default, group, field.name, descriptions[field.name], scope
            )
    return keys


def get_setting_keys(group: str, settings_class: type[Settings]) -> dict[str, str]:
    """Return the config key of each field of `settings_class`, whose non-OPTIM keys are in `group`."""
    optim_fields = OptimSettings.get_annotations() if issubclass(settings_class, OptimSettings) else {}
    return {
        name: (
            f"OPTIM.{_OPTIM_KEY_NAMES.get(name, name)}" if name in optim_fields else f"{group}.{name}"
        ).upper()
        for name in settings_class.get_annotations()
    }


@cache
def _build_setting_specs(group: str, settings_class: Any, is_segmentation: bool = False) -> dict[str, Key]:
    defaults = resolve_method_config(settings_class, is_segmentation=is_segmentation).settings
    annotations = settings_class.get_annotations()
    descriptions = get_field_descriptions(settings_class)
    specs = {f"{group}.PRESET".upper(): _PRESET_SPEC} if settings_class.presets else {}
    return specs | {
        key: Key(
            annotations[name], getattr(defaults, name), "settings", name, descriptions[name], Scope.METHOD
        )
        for name, key in get_setting_keys(group, settings_class).items()
    }


def get_method_keys(method_name: str, dataset_name: str = "folder") -> dict[str, Key]:
    """Return the keys that a run of `method_name` on `dataset_name` reads, with that run's defaults."""
    dataset = DATASETS[dataset_name]
    task = TASKS[dataset.task]
    keys = dict(get_harness_keys())
    defaults = (dataset.default_model, tuple(dataset.default_domains), task.benchmark_batch_size)
    for key, default in zip(DATASET_DEPENDENT_KEYS, defaults, strict=True):
        keys[key] = keys[key]._replace(default=default)
    settings_class: Any = METHODS[method_name].settings_class
    return keys | _build_setting_specs(method_name, settings_class, task.is_dense)


def get_all_keys() -> dict[str, Key]:
    """Return every key that a config may hold, whichever method it runs."""
    keys = dict(get_harness_keys())
    for method in METHODS.list_classes():
        settings_class: Any = method.settings_class
        keys |= _build_setting_specs(method.name, settings_class)
    return keys | _build_setting_specs("optim", OptimSettings)


def get_dependent_keys() -> set[str]:
    """Return the keys whose default depends on the method, its preset or the data set."""
    keys = {*DATASET_DEPENDENT_KEYS, *get_setting_keys("optim", OptimSettings).values()}
    for method in METHODS.list_classes():
        setting_keys = get_setting_keys(method.name, method.settings_class)
        keys.update(
            setting_keys[name] for preset in method.settings_class.presets.values() for name in preset
        )
        keys.update(get_inherited_keys(method).values())
    return keys


def is_builtin_method(method: type[TTAMethod]) -> bool:
    """Return whether `method` is part of this package and not of a plug-in."""
    return method.__module__.startswith("tta_methods.")


def list_parent_methods(method: type[TTAMethod]) -> list[type[TTAMethod]]:
    """Return the registered methods whose configs the plug-in `method` inherits, nearest first.

    A built-in method inherits none: CMF subclasses ROID to share code, but has its own published settings.
    """
    parents: list[type[TTAMethod]] = []
    child = method
    for base in method.__mro__[1:]:
        if is_builtin_method(child):
            break
        if METHODS.classes.get(vars(base).get("name", "")) is base and issubclass(base, TTAMethod):
            if not issubclass(method.settings_class, base.settings_class):
                break
            parents.append(base)
            child = base
    return parents


def get_inherited_keys(method: type[TTAMethod]) -> dict[str, str]:
    """Map each key of the parents of `method` to its own key, farthest parent first.

    A field whose default `method` changes is not inherited.
    """
    inherited = {}
    for parent in reversed(list_parent_methods(method)):
        changed = get_changed_defaults(method.settings_class, parent.settings_class)
        method_keys = get_setting_keys(method.name, method.settings_class)
        if parent.settings_class.presets and method.settings_class.presets:
            inherited[f"{parent.name}.PRESET".upper()] = f"{method.name}.PRESET".upper()
        for name, key in get_setting_keys(parent.name, parent.settings_class).items():
            if name not in changed:
                inherited[key] = method_keys[name]
    return inherited


def flatten_config(cfg: Config) -> dict[str, Any]:
    """Return the resolved value of each key that `cfg` reads."""
    return {
        key: getattr(getattr(cfg, spec.group) if spec.group else cfg, spec.name)
        for key, spec in get_method_keys(cfg.model.adaptation, cfg.corruption.dataset).items()
    }


def get_result_affecting_keys(cfg: Config) -> dict[str, Any]:
    """Return the keys that can change the result of `cfg`, with their resolved values."""
    values = flatten_config(cfg) | {
        "PLUGINS": tuple(get_absolute_path(name) if name.endswith(".py") else name for name in cfg.plugins),
        "TEST.CLEAN_DIR": get_clean_data_id(cfg.test.clean_dir),
    }
    specs = get_method_keys(cfg.model.adaptation)
    return {key: value for key, value in values.items() if Scope.INCIDENTAL not in specs[key].scope}


def get_clean_data_id(name: str) -> str:
    """Return `name` if it is a downloadable data set, and otherwise its absolute path."""
    return name if name in DOWNLOADABLE_DATASETS else get_absolute_path(name)


def get_storable_values(cfg: Config) -> dict[str, Any]:
    """Return `flatten_config(cfg)` with the home directory as `~`, and without a default CACHE_DIR."""
    specs = get_method_keys(cfg.model.adaptation)
    values: dict[str, Any] = flatten_config(cfg) | {"PLUGINS": tuple(map(abbreviate_home, cfg.plugins))}
    if cfg.cache_dir == specs["CACHE_DIR"].default:  # it depends on the user and the machine
        del values["CACHE_DIR"]
    return {
        key: abbreviate_home(value) if Scope.PATH in specs[key].scope else value
        for key, value in values.items()
    }


def import_plugins(names: Any) -> None:
    """Import the plug-ins in `names`, an unparsed value of PLUGINS or None."""
    for plugin in parse_value("PLUGINS", get_harness_keys()["PLUGINS"], names):
        import_plugin(plugin)


def parse_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` by canonical key, each converted to its key's type.

    `DEPENDENT_DEFAULT` becomes `dataclasses.MISSING`. The plug-ins in `values` must already be imported.
    """
    specs = get_all_keys()
    has_placeholder = any(isinstance(value, str) and value == DEPENDENT_DEFAULT for value in values.values())
    dependent_keys = get_dependent_keys() if has_placeholder else set()
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        key = name
        if key not in specs:
            if value is None and any(known.startswith(f"{name}.") for known in specs):
                continue  # a group whose lines are all commented out
            # An unknown method explains its unknown keys, so it is reported first.
            resolve_choice(str(values.get("MODEL.ADAPTATION", "source")), METHODS.list_names(), "method")
            validate_not_renamed(name, specs)
            key = resolve_choice(name, specs, "config key")
        if key in dependent_keys and value == DEPENDENT_DEFAULT:
            parsed[key] = MISSING
        else:
            parsed[key] = parse_value(key, specs[key], value)
    return parsed


def parse_value(key: str, spec: Key, value: Any) -> Any:
    """Convert `value`, which may be a string as typed, to the type in `spec`. Errors name `key`."""
    if get_origin(spec.annotation) is tuple:
        if isinstance(value, str):
            value = _split_list(value)
        if not value and spec.default:
            raise InputError(f"{key} cannot be empty.")
        value = value or ()
    elif type(None) in get_args(spec.annotation) and str(value).lower() in ("none", "null"):
        value = None
    elif spec.default == "" and (value is None or (value == "None" and key != "DESC")):  # DESC is free text
        value = ""
    return validate_value(key, spec.annotation, value)


def _split_list(text: str) -> list[str]:
    """Split `a,b` or `[a, b]`, with or without the quotes that a shell removes. Quotes protect a comma."""
    if text == "None":
        return []
    with suppress(ValueError, SyntaxError, TypeError):
        items = literal_eval(text.strip())
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            return list(items)
    return [item.strip(" '\"") for item in text.strip("[]() ").split(",") if item.strip()]


def remove_quotes(value: Any) -> Any:
    """Return the string in `value` if `value` is a quoted string literal, as yacs does, otherwise `value`."""
    if isinstance(value, str) and value.startswith(("'", '"')):
        with suppress(ValueError, SyntaxError, TypeError):
            if isinstance(unquoted := literal_eval(value), str):
                return unquoted
    return value
