"""A user's own module: built by `my_model.py:build_model` or passed as an object."""

import copy
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from tta_methods.data.images import FULL_FRAME_CROP
from tta_methods.errors import InputError, resolve_choice
from tta_methods.models.loader_registry import list_loaders
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.model_copy import unwrap_model
from tta_methods.models.preprocessing import apply_transform
from tta_methods.models.probe import get_backbone_class, probe_model
from tta_methods.models.transforms import ImageTransform, Transform
from tta_methods.models.wrapping import find_observed_metadata
from tta_methods.plugins import import_plugin, wrap_user_errors

BUILDER_PATTERN = re.compile(r"(?P<file>.+\.py)(:(?P<function>\w*))?")

# A command needs the task before it has a config. This holds that model until it is loaded.
_prebuilt_models: dict[str, tuple[nn.Module, Transform | None]] = {}


def get_builder_file(name: str) -> Path | None:
    """Return the Python file if the model `name` has the form "my_model.py:build_model", otherwise None."""
    match = BUILDER_PATTERN.fullmatch(name)
    return Path(match["file"]).expanduser() if match else None


def get_module_task(module: nn.Module) -> str:
    """Return the name of the task of `module`."""
    return "segmentation" if get_backbone_class(module).segments else "classification"


def get_builder_task(name: str) -> str:
    """Return the task of the model of the builder `name`. The next `build_user_model` reuses that model."""
    _prebuilt_models.clear()
    _prebuilt_models[name] = build_user_model(name)
    return get_module_task(_prebuilt_models[name][0])


def build_user_model(name: str) -> tuple[nn.Module, Transform | None]:
    """Run the builder `name`, and return its module and its transform, or None.

    `name` must come from the user: a name that a checkpoint stores never runs code.
    """
    if name in _prebuilt_models:
        return _prebuilt_models.pop(name)
    function = _import_builder(name)
    with wrap_user_errors(f"{name} failed"):
        result = function()
    module, transform = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{name} must return a torch.nn.Module, or (module, transform); got {type(module).__name__}."
        )
    return unwrap_model(module), transform


def _import_builder(name: str) -> Any:
    match: Any = BUILDER_PATTERN.fullmatch(name)
    path = Path(match["file"]).expanduser()
    if not match["function"]:
        raise InputError(f"Name the function that builds the model, as in {path}:build_model.")
    # As for a script, its sibling modules are importable, also later and in worker processes.
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, directory)
    module = import_plugin(str(path), "model file")
    cloudpickle.register_pickle_by_value(module)  # a spawned worker cannot import it by its name
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if match["function"] in functions:
        return functions[match["function"]]
    defined_names = [
        key for key, value in functions.items() if getattr(value, "__module__", "") == module.__name__
    ]
    return functions[resolve_choice(match["function"], defined_names, f"function of {path}")]


def attach_user_metadata(
    module: nn.Module, transform: Transform | None, image_size: list[int] | None, mean: Sequence[float]
) -> nn.Module:
    """Return a shallow copy of `module` with metadata.

    Args:
        module: The user's module. It is not modified.
        transform: Its evaluation transform. It takes precedence over the module's own metadata.
        image_size: The input height and width, if the user stated them.
        mean: The normalization mean, if the user stated one. The caller applies it.
    """
    module = unwrap_model(module)
    classifiers = (loader.extract_classifier(module) for loader in list_loaders())
    module = copy.copy(next(filter(None, classifiers), module))
    name = type(module).__name__
    image_transform = None if transform is None else ImageTransform(transform, image_size)
    image_size = image_transform.image_size if image_transform else image_size
    if metadata := find_observed_metadata(module):
        # timm's pretrained_cfg keeps the weights' input size even if the model was created for another.
        fixed_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
        if fixed_size and not getattr(module, "dynamic_img_size", False):
            image_size = image_size or list(fixed_size)
        metadata = replace(metadata, image_size=image_size or metadata.image_size)
    elif image_size and (mean or image_transform):
        num_classes = probe_model(module, image_size).outputs.num_outputs
        metadata = ModelMetadata(name, num_classes, None, image_size, [], [], "bilinear", **FULL_FRAME_CROP)
    else:
        raise InputError(
            f"{name} has no preprocessing metadata. Pass image_size, mean and std (in a config, "
            "MODEL.IMAGE_SIZE, MODEL.MEAN and MODEL.STD), or its transform: as transform=, or by returning "
            "(module, transform) from its builder."
        )
    if image_transform:
        metadata = apply_transform(metadata, image_transform)
    return metadata.attach(module, is_user_module=True)
