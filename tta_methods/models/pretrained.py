"""Load and save weights through the `transformers` library."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from tta_methods.console import logger
from tta_methods.errors import InputError, format_truncated_list, get_first_line
from tta_methods.models.loader_registry import ModelLoader
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.weight_files import WEIGHT_LOAD_ERRORS, Weights

PLACEHOLDER_LABEL_PREFIX = "LABEL_"  # `transformers` generates LABEL_0, LABEL_1, ... for unnamed classes


def load_pretrained(
    model_class: Any, source: str | None, config: Any, new_head_prefix: str | None = None, **options: Any
) -> Any:
    """Return `model_class.from_pretrained(...)` in fp32, rejecting missing, mismatched or NaN tensors.

    Args:
        model_class: A `transformers` model class.
        source: A hub id or directory, or None if `options` has a `state_dict`.
        config: The `transformers` config.
        new_head_prefix: The key prefix of the tensors that may be newly initialized.
        **options: Passed to `from_pretrained`.
    """
    try:
        model, loading_info = model_class.from_pretrained(
            source,
            config=config,
            dtype=torch.float32,  # the default is config.dtype, which would round fp32 weights
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    except WEIGHT_LOAD_ERRORS as error:
        raise InputError(f"Could not load {source or 'the model'}: {get_first_line(error)}") from error
    invalid_keys = [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]
    invalid_keys += [key for key, tensor in model.state_dict().items() if tensor.isnan().any()]
    if new_head_prefix:
        invalid_keys = [key for key in invalid_keys if not key.startswith(new_head_prefix)]
    if invalid_keys:
        raise InputError(
            f"{source or 'The file'} has missing, mismatched or NaN weights for "
            f"{format_truncated_list(sorted(invalid_keys), 3)}. If it has no head, train one with "
            "`tta-bench fit`."
        )
    return model


class PretrainedModelLoader(ModelLoader):
    """Base class of the loaders whose models implement `save_pretrained`."""

    supports_directory_export = True

    def get_state_dict(self, model: Any) -> Weights:
        """Return the tensors of `model` under the hub's keys, which all `transformers` versions read."""
        with tempfile.TemporaryDirectory() as directory:
            model.save_pretrained(directory)
            return safetensors.torch.load(Path(directory, "model.safetensors").read_bytes())

    def save_directory(self, model: Any, metadata: ModelMetadata, directory: Path) -> None:
        """Write `model` to `directory`, with the class names and an image processor from `metadata`."""
        if metadata.classes:
            model.config.id2label = dict(enumerate(metadata.classes))
            model.config.label2id = {name: index for index, name in enumerate(metadata.classes)}
        model.save_pretrained(directory)
        size = dict(zip(("height", "width"), metadata.image_size, strict=True))
        resize_size = {name: int(round(side / metadata.crop_pct, 6)) for name, side in size.items()}
        crop = {"do_center_crop": True, "crop_size": size}
        geometry: dict[str, Any]
        if metadata.task == "segmentation":
            processor_name = "Segformer"
            geometry = {"size": size, "do_reduce_labels": metadata.reduce_labels}
        elif metadata.crop_mode == "squash":
            processor_name = "DeiT"
            geometry = {"size": resize_size, **crop}
        else:
            processor_name = "Bit"
            geometry = {"size": {"shortest_edge": min(resize_size.values())}, **crop}
        processor = geometry | {
            "image_processor_type": f"{processor_name}ImageProcessor",
            "resample": Image.Resampling[metadata.interpolation.upper()].value,
            "image_mean": metadata.mean,
            "image_std": metadata.std,
        }
        if metadata.needs_transform and not metadata.processor:
            logger.warning(
                "The exported image processor only approximates the transform. Keep using the transform."
            )
        processor = metadata.processor or processor
        (directory / "preprocessor_config.json").write_text(json.dumps(processor, indent=2), "utf-8")
