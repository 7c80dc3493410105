"""Load a PEFT adapter directory, merged into its base model."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from tta_methods.errors import InputError, get_first_line, require_extra
from tta_methods.models.hub import parse_label_names, read_model_json
from tta_methods.models.loader_registry import create_model, get_model_metadata
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.processors import apply_processor
from tta_methods.models.weight_files import WEIGHT_LOAD_ERRORS, Weights, read_weights

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
HEAD_NAMES = ("classifier", "head", "fc")


def is_adapter_directory(path: Path) -> bool:
    """Return whether `path` is a directory from PEFT's `save_pretrained`."""
    return (path / ADAPTER_CONFIG_FILE).is_file()


def load_adapter_model(directory: Path, architecture: str, image_size: list[int] | None) -> nn.Module:
    """Return the pretrained base model with the adapter in `directory` merged into it.

    Args:
        directory: The adapter's directory. An image processor or class names in it replace the base model's.
        architecture: The base model's name, for an adapter that records none, as one for a timm model.
        image_size: The input height and width, or None for the model's default.
    """
    try:
        config = json.loads((directory / ADAPTER_CONFIG_FILE).read_bytes())
    except ValueError as error:
        raise InputError(f"{directory / ADAPTER_CONFIG_FILE} is not valid JSON: {error}.") from error
    base_name = config.get("base_model_name_or_path") or architecture
    if not base_name:
        raise InputError(
            f"The adapter in {directory} does not name its base model. State it with MODEL.ARCH, or with "
            "architecture= in Python."
        )
    num_classes = _count_head_outputs(_read_adapter_weights(directory))
    base_model = create_model(base_name, image_size, pretrained=True, num_classes=num_classes)
    metadata = _override_from_directory(get_model_metadata(base_model), directory)
    return metadata.attach(merge_adapter(base_model, directory))


def merge_adapter(base_model: Any, directory: Path) -> nn.Module:
    """Merge the adapter in `directory` into `base_model`, rejecting missing or unused tensors."""
    require_extra("peft", "peft", "A PEFT adapter")
    import peft

    weights = _read_adapter_weights(directory)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(base_model, str(directory), torch_device="cpu")
        loaded_count = len(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
        if loaded_count < len(weights):
            raise ValueError(f"the base model uses only {loaded_count} of its {len(weights)} tensors")
        return model.merge_and_unload().eval()
    except (*WEIGHT_LOAD_ERRORS, AttributeError, TypeError, UserWarning) as error:
        raise InputError(f"Cannot merge the adapter in {directory}: {get_first_line(error)}") from error


def _read_adapter_weights(directory: Path) -> Weights:
    paths = [directory / name for name in ADAPTER_WEIGHT_FILES]
    return read_weights(next(filter(Path.is_file, paths), paths[0]))[0]


def _count_head_outputs(weights: Weights) -> int | None:
    """Return the width of the head that the adapter stores in full, or None if it stores none."""
    for key, tensor in sorted(weights.items(), reverse=True):
        *layers, tensor_name = key.removeprefix("base_model.model.").split(".")
        is_head = layers and layers[0] in HEAD_NAMES and "lora_" not in key
        if is_head and tensor_name == "weight" and tensor.ndim > 1:
            return len(tensor)
    return None


def _override_from_directory(metadata: ModelMetadata, directory: Path) -> ModelMetadata:
    class_names = parse_label_names(read_model_json(str(directory), "config.json").get("id2label"))
    if class_names and len(class_names) == metadata.num_classes:
        metadata = replace(metadata, classes=class_names)
    return apply_processor(metadata, str(directory)) if metadata.task == "classification" else metadata
