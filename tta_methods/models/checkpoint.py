"""Load models from files, and save checkpoints that include their metadata."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tta_methods.errors import InputError, validate_format_version
from tta_methods.io.migrations import migrate_checkpoint_metadata, serialize_checkpoint_metadata
from tta_methods.io.ownership import OutputKind, write_output
from tta_methods.io.tensor_files import hash_tensors, read_metadata, write_tensors
from tta_methods.models.backbones.outputs import is_close, make_probe_images
from tta_methods.models.hub import parse_label_names
from tta_methods.models.input_correction import (
    CORRECTION_PREFIX,
    NormalizedCorrection,
    find_input_correction,
    pop_input_correction,
)
from tta_methods.models.loader_registry import (
    ModelLoader,
    ModelSpec,
    create_model,
    get_loader,
    get_model_metadata,
    list_loaders,
    override_metadata,
)
from tta_methods.models.loaders.onnx_models import (
    OnnxModel,
    is_onnx_path,
    load_onnx_model,
    read_onnx_signature,
)
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.model_copy import copy_model, unwrap_model
from tta_methods.models.peft_adapters import is_adapter_directory, load_adapter_model, merge_adapter
from tta_methods.models.preprocessing import apply_transform
from tta_methods.models.processors import rebuild_processor
from tta_methods.models.prompts import PromptSettings
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE, STATISTICS_KEY, SourceStatistics
from tta_methods.models.transforms import ImageTransform, Transform
from tta_methods.models.user_models import (
    attach_user_metadata,
    build_user_model,
    get_builder_file,
    get_builder_task,
)
from tta_methods.models.weight_files import (
    METADATA_KEY,
    WEIGHT_LOAD_ERRORS,
    Weights,
    load_module_weights,
    read_checkpoint_metadata,
    read_weights,
    select_model_weights,
)
from tta_methods.models.wrapping import build_backbone
from tta_methods.models.zero_shot import build_zero_shot_head, needs_class_names
from tta_methods.runtime.device import Runtime
from tta_methods.settings import ImageSize, parse_image_size, validate_value

STATISTICS_FORMAT_VERSION = 4  # it added embedded source statistics
FORMAT_VERSION = 5
WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth")
ARCHITECTURE_ADVICE = (
    "State the architecture's timm or torchvision name, or my_model.py:build_model: with MODEL.ARCH on the "
    "command line, or architecture= in Python."
)
CHECKPOINT = OutputKind("a checkpoint from tta_methods", lambda path: METADATA_KEY in read_metadata(path))


def load_model(
    path: str | Path,
    architecture: str | nn.Module = "",
    image_size: int | str = 0,
    *,
    classes: Sequence[str] = (),
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    transform: Transform | None = None,
) -> nn.Module:
    """Load a checkpoint strictly.

    Args:
        path: A file from `tta-bench fit` or an export, an ONNX file, a state dict file, a Lightning
            checkpoint, or a directory from `save_pretrained`, timm's `save_for_hf` or PEFT.
        architecture: The model name, a builder such as "my_model.py:build_model", or a module whose copy
            receives the weights. Required for a file without metadata, and for an export of a user's module.
        image_size: The input side, or "WIDTHxHEIGHT". 0 uses the model's default.
        classes: Names for all outputs, or a subset of the model's names to restrict it to.
        mean: The normalization mean, as 1 or 3 values. By default it is the model's.
        std: The normalization standard deviation. Required together with `mean`.
        transform: The evaluation transform, which replaces the model's preprocessing.

    Returns:
        The model in evaluation mode, with its metadata attached.
    """
    size = parse_image_size(validate_value("image_size", ImageSize, image_size))
    mean, std = np.ravel(mean).tolist(), np.ravel(std).tolist()
    if isinstance(architecture, nn.Module):
        model = _load_user_checkpoint(
            Path(path), copy_model(unwrap_model(architecture)), transform, size, mean
        )
    elif get_builder_file(architecture):
        module, built_transform = build_user_model(architecture)
        model = _load_user_checkpoint(Path(path), module, transform or built_transform, size, mean)
    else:
        model = load_with_transform(partial(_load_checkpoint, Path(path), architecture), transform, size)
    if classes and needs_class_names(model):
        model, classes = build_zero_shot_head(model, classes, PromptSettings()), ()
    return override_metadata(get_model_metadata(model), classes, mean, std).attach(model)


def load_with_transform(
    load: Callable[[list[int] | None], nn.Module], transform: Transform | None, image_size: list[int] | None
) -> nn.Module:
    """Return `load(size)`, where `size` is that of `transform`, which is attached, or else `image_size`."""
    if transform is None:
        return load(image_size)
    image_transform = ImageTransform(transform, image_size)
    model = load(image_transform.image_size)
    return apply_transform(get_model_metadata(model), image_transform).attach(model)


def is_checkpoint_path(path: Path) -> bool:
    """Return whether `path` is meant for `load_model`, as opposed to a model name or a builder."""
    is_directory = (path / "config.json").is_file() or is_adapter_directory(path)
    return not get_builder_file(str(path)) and (
        path.suffix in WEIGHT_SUFFIXES or path.is_file() or is_directory
    )


def _load_checkpoint(path: Path, architecture: str, image_size: list[int] | None) -> nn.Module:
    if is_onnx_path(path):
        return load_onnx_model(path, image_size)
    if is_adapter_directory(path):
        return load_adapter_model(path, architecture, image_size)
    if (path / "config.json").is_file():
        return create_model(str(path), image_size, pretrained=True)
    weights, metadata, attachments = _read_checkpoint(path, image_size)
    if metadata:
        if metadata.is_user_module:
            raise InputError(
                f"{path} holds the weights of your own {metadata.architecture}, but never code. Name the "
                "function that builds it: MODEL.ARCH my_model.py:build_model on the command line, or "
                "architecture= in Python, where load_model also takes the module."
            )
        model = get_loader_for_metadata(metadata).rebuild_model(metadata, weights, path).eval()
        return metadata.attach(attachments.attach(model))
    loader = next((loader for loader in list_loaders() if loader.supports_state_dict(weights)), None)
    if not loader:
        if not architecture:
            raise InputError(f"{path} has no architecture metadata. {ARCHITECTURE_ADVICE}")
        loader, weights = get_loader(architecture), select_model_weights(weights, path)
    return attachments.attach(loader.load_weights(ModelSpec(architecture, image_size), weights, path).eval())


def _load_user_checkpoint(
    path: Path,
    module: nn.Module,
    transform: Transform | None,
    image_size: list[int] | None,
    mean: Sequence[float],
) -> nn.Module:
    if is_adapter_directory(path):
        return attach_user_metadata(merge_adapter(module, path), transform, image_size, mean)
    weights, metadata, attachments = _read_checkpoint(path, image_size)
    pop_input_correction(module)
    if metadata and not metadata.is_user_module and weights.keys() != module.state_dict().keys():
        weights = get_loader_for_metadata(metadata).rebuild_model(metadata, weights, path).state_dict()
    load_module_weights(module, weights, path)
    attachments.attach(module)
    if metadata:
        metadata.attach(module)
        if transform is not None:  # a transform that does not resize has the stored size
            image_size = metadata.image_size
    return attach_user_metadata(module.eval(), transform, image_size, mean)


class _Attachments(NamedTuple):
    """The tensors of a checkpoint that are not the architecture's."""

    statistics: SourceStatistics | None
    correction: NormalizedCorrection | None

    def attach(self, model: nn.Module) -> nn.Module:
        if self.statistics:
            setattr(model, STATISTICS_ATTRIBUTE, self.statistics)
        if self.correction is not None:
            self.correction.embed_in(model)
        return model


def _read_checkpoint(
    path: Path, image_size: list[int] | None
) -> tuple[Weights, ModelMetadata | None, _Attachments]:
    tensors, stored_metadata = read_weights(path)
    metadata = _parse_metadata(stored_metadata, path, image_size) if stored_metadata else None
    statistics = None
    if metadata and any(name.startswith(STATISTICS_KEY) for name in tensors):
        statistics = SourceStatistics.from_tensors(tensors, read_metadata(path), path)
    prefixes = (STATISTICS_KEY, CORRECTION_PREFIX)
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
    return weights, metadata, _Attachments(statistics, NormalizedCorrection.from_tensors(tensors))


def _parse_metadata(stored: dict[str, Any], path: Path, image_size: list[int] | None) -> ModelMetadata:
    validate_format_version(stored["format_version"], FORMAT_VERSION, path)
    metadata = ModelMetadata(**migrate_checkpoint_metadata(stored))
    if image_size and image_size != metadata.image_size and metadata.task != "segmentation":
        raise InputError(f"{path} was trained on images of {metadata.image_size} pixels, not {image_size}.")
    return replace(
        metadata,
        image_size=image_size or metadata.image_size,
        classes=parse_label_names(metadata.classes),
        transform=rebuild_processor(metadata.processor) if metadata.processor else None,
    )


def get_model_task(name_or_path: str) -> str:
    """Return the task of the model `name_or_path`. Only a builder's model is loaded.

    An unreadable file counts as "classification": loading it reports the error.
    """
    if get_builder_file(name_or_path):
        return get_builder_task(name_or_path)
    path = Path(name_or_path).expanduser()
    if is_onnx_path(path):
        return read_onnx_signature(path).task
    if not (path.is_file() or path.suffix in WEIGHT_SUFFIXES):
        return get_loader(str(path) if path.is_dir() else name_or_path).task
    with suppress(*WEIGHT_LOAD_ERRORS):
        return migrate_checkpoint_metadata(read_checkpoint_metadata(path) or {})["task"]
    return "classification"


def save_model(model: nn.Module, path: Path) -> None:
    """Write the weights, metadata, source statistics and input correction of `model` to the file `path`."""
    metadata = replace(get_model_metadata(model), transform=None)
    if (correction := find_input_correction(model)) is not None:
        model = copy_model(model)
        pop_input_correction(model)
    if metadata.is_user_module and _can_rebuild_model(model, metadata, path):
        metadata = replace(metadata, is_user_module=False)
    defaults = {field.name: field.default for field in fields(metadata)}
    values = {name: value for name, value in asdict(metadata).items() if value != defaults[name]}
    stored = serialize_checkpoint_metadata(values)
    tensors: Weights = model.state_dict()
    if not metadata.is_user_module:
        tensors = get_loader_for_metadata(metadata).get_state_dict(model)
    header: dict[str, str] = {}
    if statistics := getattr(model, STATISTICS_ATTRIBUTE, None):
        statistics_tensors, header = statistics.to_tensors()
        version = max(stored["format_version"], STATISTICS_FORMAT_VERSION)
        stored, tensors = stored | {"format_version": version}, {**tensors, **statistics_tensors}
    if correction is not None:
        stored, tensors = stored | {"format_version": FORMAT_VERSION}, {**tensors, **correction.to_tensors()}
    with write_output(path, CHECKPOINT) as temporary_path:
        write_tensors(temporary_path, tensors, header | {METADATA_KEY: json.dumps(stored)})


@torch.no_grad()
def _can_rebuild_model(model: nn.Module, metadata: ModelMetadata, path: Path) -> bool:
    """Return whether a loader builds, from `metadata` alone, a model with the logits of `model`."""
    try:
        with torch.random.fork_rng(devices=[]):
            loader = get_loader_for_metadata(metadata)
            rebuilt = loader.rebuild_model(metadata, loader.get_state_dict(model), path)
    except InputError:
        return False
    images = make_probe_images([3, *metadata.image_size])
    runtime = Runtime.resolve("cpu", "fp32", "plain")
    expected, actual = (
        build_backbone(network, runtime, 0.5, 0.25).logits(images) for network in (model, rebuilt)
    )
    return is_close(actual, expected)


def hash_weights(model: nn.Module) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `model`'s state dict, in key order."""
    return hash_tensors(model.state_dict(), model.fingerprint if isinstance(model, OnnxModel) else "")


def get_loader_for_metadata(metadata: ModelMetadata) -> ModelLoader:
    """Return the loader of the model that `metadata` describes, without accessing the hub."""
    return get_loader(metadata.architecture, metadata.config or {})
