"""RobustBench's corruption models, through the optional `robustbench` package."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib import import_module, resources
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock
from torch import nn

from tta_methods.errors import InputError, get_first_line, require_extra, resolve_choice
from tta_methods.models.loader_registry import ModelLoader, ModelSpec, register_loader
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.weight_files import Weights, diagnose_weight_file, force_weights_only_load

NUM_CLASSES_AND_IMAGE_SIDE = {"cifar10": (10, 32), "cifar100": (100, 32), "imagenet": (1000, 224)}


@register_loader("robustbench")
class RobustBenchLoader(ModelLoader):
    """Loads models from RobustBench's corruption zoo."""

    priority = 10
    is_imagenet_only = False

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether `name` has the form of a zoo name, and has no `config`."""
        return not config and is_zoo_name(name)

    def create(self, spec: ModelSpec) -> Any:
        """Return the pretrained model for `spec.name` and `spec.dataset`."""
        return load_zoo_model(spec.name, spec.dataset.removesuffix("_c"), spec.checkpoint_directory)

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Raise `InputError`: the model `spec` cannot take the `weights` from `path`."""
        raise InputError(f"{spec.name} is a RobustBench model, whose weights come from its zoo, not {path}.")


def is_zoo_name(name: str) -> bool:
    """Return whether `name` is of the form `Hendrycks2020AugMix`. Lower-case `alexnet` is torchvision's."""
    return re.fullmatch(r"(?i:standard(_r50)?|[a-z]+20\d\d[^/:]*)|AlexNet", name) is not None


def load_zoo_model(name: str, dataset: str, directory: Path) -> nn.Module:
    """Return the model `name` for `dataset`. It is cached in `directory`, in RobustBench's layout."""
    if dataset not in NUM_CLASSES_AND_IMAGE_SIDE:
        raise InputError(f"The RobustBench model {name} runs only on cifar10_c, cifar100_c or imagenet_c.")
    utils = _import_utils(name)
    zoo = utils.all_models[utils.BenchmarkDataset(dataset)][utils.ThreatModel.corruptions]
    name = resolve_choice(name, zoo, f"RobustBench model for {dataset}")
    path = directory / dataset / "corruptions" / f"{name}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")) if not path.exists() else nullcontext():
        model = _load_or_download(lambda: utils.load_model(name, directory, dataset, "corruptions"), path)
    num_classes, side = NUM_CLASSES_AND_IMAGE_SIDE[dataset]
    # These models normalize their input internally.
    metadata = ModelMetadata(
        name, num_classes, None, [side, side], mean=[0.0] * 3, std=[1.0] * 3, interpolation="bilinear"
    )
    return metadata.attach(model)


def _load_or_download(load: Callable[[], Any], path: Path) -> Any:
    was_cached = path.exists()
    try:
        with force_weights_only_load():
            return load()
    except Exception as error:  # RobustBench's downloader raises its own exception types
        reason = diagnose_weight_file(path) if path.exists() else get_first_line(error)
        if was_cached:
            raise InputError(f"{path} does not load: {reason}. Delete it to download it again.") from error
        path.unlink(missing_ok=True)
        raise InputError(f"Could not download {path}: {reason}") from error


def _import_utils(model_name: str) -> Any:
    require_extra("robustbench", "robustbench", f"The RobustBench model {model_name}")
    # Release 1.1.1 imports two modules that it does not install. Only its attacks need `autoattack`.
    missing_modules = [module for module in ("autoattack", "pkg_resources") if not find_spec(module)]
    if "autoattack" in missing_modules:
        missing_modules.append("autoattack.state")
    placeholder: Any = ModuleType("placeholder")
    placeholder.AutoAttack = placeholder.EvaluationState = placeholder.state = None
    placeholder.resource_filename = lambda module, path: resources.files(module.partition(".")[0]) / path
    sys.modules.update(dict.fromkeys(missing_modules, placeholder))
    try:
        return import_module("robustbench.utils")
    finally:
        for module in missing_modules:
            del sys.modules[module]
