"""The typed config of `Predictor`, `adapt` and `check`, and its conversion from and to config keys."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, replace
from pathlib import Path
from typing import Any, get_type_hints

from torch import nn

from tta_methods.config.departures import find_method_departures
from tta_methods.config.keys import (
    Key,
    get_harness_keys,
    get_inherited_keys,
    get_method_keys,
    import_plugins,
    parse_values,
)
from tta_methods.config.loader import resolve_class_names
from tta_methods.config.schema import (
    DEFAULT_WORKERS,
    BaseConfig,
    BatchSize,
    IgnoreIndex,
    InputConfig,
    ModelConfig,
    SourceConfig,
    WorkerCount,
)
from tta_methods.data.dataset import DATASETS
from tta_methods.data.segmentation_dataset import DEFAULT_IGNORE_INDEX
from tta_methods.engine.builders import uses_source_data
from tta_methods.errors import InputError
from tta_methods.fallback.wrapper import GuardSettings
from tta_methods.models.checkpoint import get_model_task, is_checkpoint_path
from tta_methods.models.loaders.robustbench_models import is_zoo_name
from tta_methods.models.prompts import PromptSettings
from tta_methods.models.user_models import get_module_task
from tta_methods.registry import METHODS
from tta_methods.settings import (
    NonNegative,
    Scope,
    get_deployment_preset,
    resolve_method_config,
    setting,
    validate_value,
)
from tta_methods.tasks.task import TASKS

DEFAULT_METHOD = "keel"
# The keys of a benchmark's groups that also apply here, each with the top-level field that it sets.
STREAM_KEY_FIELDS = {
    "TEST.BATCH_SIZE": "batch_size",
    "TEST.NUM_WORKERS": "num_workers",
    "TEST.SAVE_EVERY": "save_every",
    "CORRUPTION.IGNORE_INDEX": "ignore_index",
    "CORRUPTION.DATASET": "dataset_name",
}
GROUP_CLASSES = {
    "model": ModelConfig,
    "clip": PromptSettings,
    "input": InputConfig,
    "source": SourceConfig,
    "guard": GuardSettings,
}

# Values by field name of `DeploymentConfig`. The value of a group, such as "model", is a nested mapping.
Overrides = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class DeploymentConfig(BaseConfig):
    """A model, a method and its fallback guard, for a stream of unlabeled images."""

    dataset_name: str = setting("folder", "Data set that selects the task and a RobustBench model's weights.")
    batch_size: BatchSize = setting(8, "Images per update.")
    num_workers: WorkerCount = setting(DEFAULT_WORKERS, "Processes that decode images.")
    save_every: NonNegative = setting(300.0, "Seconds between periodic saves of the state.")
    ignore_index: IgnoreIndex = setting(DEFAULT_IGNORE_INDEX, "Label that source label maps leave out.")


def get_task_name(model: str | nn.Module) -> str:
    """Return the name of the task of `model`, which is a module, a model name or a checkpoint path."""
    if isinstance(model, str):
        return get_model_task(model)
    return get_module_task(model)


def build_deployment_config(
    model: str | nn.Module, task_name: str, method_name: str, *overrides: Overrides
) -> DeploymentConfig:
    """Validate `overrides` and apply them to the deployment defaults.

    Args:
        model: A module, a model name, or the path of a checkpoint file or directory.
        task_name: The model's task, from `get_task_name`.
        method_name: A registered method.
        *overrides: Applied in order, so the last one takes precedence.

    Returns:
        The config. By default the guard, pooled batch norm statistics and fast decoding are enabled.
    """
    task = TASKS[task_name]
    method = METHODS[method_name]
    values: dict[str, Any] = {
        "dataset_name": task.custom_dataset_name,
        "batch_size": task.deployment_batch_size,
        "guarded": True,
        "requested_preset": get_deployment_preset(method.settings_class, task.is_dense),
    }
    groups: dict[str, dict[str, Any]] = {
        "model": {"batch_norm": "pooled", **_locate_model(model, task.custom_dataset_name)},
        "clip": {},
        "input": {"quick": True},
        "source": {},
        "guard": {},
        "settings": {},
    }
    for layer in overrides:
        for name, value in layer.items():
            if name in groups:
                groups[name] |= value
            else:
                values[name] = value
    groups["model"]["adaptation"] = method.name
    if classes := groups["model"].get("classes"):
        groups["model"]["classes"] = resolve_class_names(tuple(classes))
    values["dataset_name"] = DATASETS[values["dataset_name"]].name
    for name, group_class in GROUP_CLASSES.items():
        values[name] = _build_dataclass(group_class, groups[name])
    values["settings"], values["preset"] = resolve_method_config(
        method.settings_class,
        groups["settings"],
        is_segmentation=task.is_dense,
        preset=values["requested_preset"],
    )
    return _build_dataclass(DeploymentConfig, values)


def parse_config_keys(values: Mapping[str, Any], method_name: str) -> Overrides:
    """Convert `values`, by dotted upper-case config key, to overrides for the method `method_name`.

    The keys of other methods and of benchmarks are validated and then omitted.
    """
    import_plugins(values.get("PLUGINS"))
    method = METHODS[method_name]
    parsed = parse_values(values)
    inherited = {
        key: parsed[parent] for parent, key in get_inherited_keys(method).items() if parent in parsed
    }
    specs = _get_deployment_keys(method.name)
    overrides: dict[str, Any] = {}
    for key, value in (inherited | parsed).items():
        if key in specs and value is not MISSING:
            spec = specs[key]
            group = overrides.setdefault(spec.group, {}) if spec.group else overrides
            group[spec.name] = value
    return overrides


def flatten_deployment_config(cfg: DeploymentConfig) -> dict[str, Any]:
    """Return the values of `cfg` by dotted upper-case config key."""
    return {
        key: getattr(getattr(cfg, spec.group) if spec.group else cfg, spec.name)
        for key, spec in _get_deployment_keys(cfg.method.name).items()
    }


def find_deployment_departures(cfg: DeploymentConfig) -> list[str]:
    """Return the departures of `cfg` except the deployment defaults: the guard and pooled batch norms."""
    return find_method_departures(replace(cfg, guarded=False, model=replace(cfg.model, batch_norm="batch")))


def validate_deployment_keys(keys: Iterable[str], cfg: DeploymentConfig) -> None:
    """Raise `InputError` if one of `keys` is for benchmarks, or for source data that `cfg` does not use."""
    reads_source = uses_source_data(cfg)
    is_read = {"CORRUPTION.DATASET": is_zoo_name(cfg.model.arch), "CORRUPTION.IGNORE_INDEX": reads_source}
    benchmark_keys = {key for key, spec in get_harness_keys().items() if Scope.BENCHMARK in spec.scope}
    for key in keys:
        if key in benchmark_keys and not is_read.get(key):
            raise InputError(
                f"{key} has no effect in `adapt` or `check`: it belongs to `tta-bench run`. Leave it out."
            )
        if key.startswith("SOURCE.") and key != "SOURCE.STATISTICS" and not reads_source:
            raise InputError(
                f"{key} has no effect here: {cfg.method.name} gets no source data. Leave it out."
            )


def _locate_model(model: str | nn.Module, dataset_name: str) -> dict[str, str]:
    if not isinstance(model, str):
        return {"arch": DATASETS[dataset_name].default_model}
    return {"arch": "", "ckpt_path": model} if is_checkpoint_path(Path(model)) else {"arch": model}


def _get_deployment_keys(method_name: str) -> dict[str, Key]:
    keys = {}
    for key, spec in get_method_keys(method_name).items():
        if key in STREAM_KEY_FIELDS:
            keys[key] = spec._replace(group=None, name=STREAM_KEY_FIELDS[key])
        elif Scope.BENCHMARK not in spec.scope:
            keys[key] = spec
    return keys


def _build_dataclass(config_class: Any, values: Mapping[str, Any]) -> Any:
    annotations = get_type_hints(config_class, include_extras=True)
    validated = {
        name: value if name in GROUP_CLASSES else validate_value(name, annotations[name], value)
        for name, value in values.items()
    }
    return config_class(**validated)
