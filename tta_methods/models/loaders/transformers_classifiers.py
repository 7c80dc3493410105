"""The image classifiers of `transformers`, with their image processor's preprocessing and label names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from tta_methods.errors import InputError, require_extra
from tta_methods.io.files import normalize_json
from tta_methods.models.hub import (
    parse_label_names,
    read_model_card_metadata,
    read_model_json,
    strip_hub_prefix,
)
from tta_methods.models.loader_registry import (
    ModelSpec,
    register_loader,
    validate_input_size,
    wrap_load_errors,
)
from tta_methods.models.loaders.segformers import SegFormerLoader
from tta_methods.models.loaders.timm_models import PREPROCESSING_KEYS
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.pretrained import PLACEHOLDER_LABEL_PREFIX, PretrainedModelLoader, load_pretrained
from tta_methods.models.processors import apply_processor, read_processor_config
from tta_methods.models.timm_conversion import convert_to_timm_vit
from tta_methods.models.validation import validate_single_label
from tta_methods.models.weight_files import Weights

TIMM_KEY_PATTERNS = {
    "^vit.embeddings.cls_token": "cls_token",
    "^vit.embeddings.position_embeddings": "pos_embed",
    "^vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "^vit.layers": "blocks",
    "^vit.layernorm": "norm",
    "^classifier": "head",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.[qkv]_proj": "attn.qkv",
    "attention.o_proj": "attn.proj",
}
DEFAULT_IMAGE_SIDE = 224


@register_loader("transformers")
class TransformersLoader(PretrainedModelLoader):
    """Loads `transformers` image classifiers from the hub or from a `save_pretrained` directory."""

    priority = 30

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether `config` is a `transformers` config. `name` is unused."""
        return "model_type" in config and "architecture" not in config  # only timm writes "architecture"

    def create(self, spec: ModelSpec) -> Any:
        """Return the model for `spec`. With `spec.num_classes`, the head may be newly initialized."""
        source = spec.name if Path(spec.name).is_dir() else strip_hub_prefix(spec.name)
        stored_config = read_model_json(source, "config.json")
        if spec.task != self.task:
            if stored_config["model_type"] == "segformer":  # a classifier's encoder, such as nvidia/mit-b0
                return SegFormerLoader().create(spec)
            raise InputError(
                f"{source} cannot segment. Use a plain timm ViT or segformer_b0 to segformer_b5."
            )
        if not spec.num_classes:
            validate_single_label(source, stored_config, read_model_card_metadata(source))
        model_class, config = _resolve_class_and_config(stored_config, spec.num_classes)
        with wrap_load_errors(source, spec.image_size):
            if spec.pretrained:
                model = load_pretrained(
                    model_class, source, config, "classifier" if spec.num_classes else None
                )
            else:
                model = model_class(config)
            metadata = _build_metadata(model, source)
            if spec.image_size and spec.image_size != metadata.image_size:
                validate_input_size(model, spec.image_size)
        return metadata.attach(model.eval(), image_size=spec.image_size or metadata.image_size)

    def infer_metadata(self, model: Any) -> ModelMetadata | None:
        """Return the metadata if `model` is a `transformers` image classifier, otherwise None."""
        if not has_transformers_class(model, r"\w+ForImageClassification\w*"):
            return None
        return _build_metadata(model, model.name_or_path)

    def convert_to_timm(self, model: Any) -> nn.Module | None:
        """Return the equivalent timm ViT if `model` is a `ViTForImageClassification`, otherwise None."""
        if not has_transformers_class(model, "ViTForImageClassification"):
            return None
        config = model.config
        return convert_to_timm_vit(
            model,
            TIMM_KEY_PATTERNS,
            config.num_attention_heads,
            np.resize(config.image_size, 2).tolist(),
            norm_layer=partial(nn.LayerNorm, eps=config.layer_norm_eps),
            act_layer=partial(nn.GELU, approximate="none" if config.hidden_act == "gelu" else "tanh"),
        )

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Return the model with the config of `spec.name` and the `weights` from `path`."""
        head_keys = [key for key in weights if re.fullmatch(r"classifier(\.\d+)?\.weight", key)]
        num_classes = len(weights[head_keys[-1]]) if head_keys else None
        model_class, config = _resolve_class_and_config(
            read_model_json(spec.name, "config.json"), num_classes
        )
        model = load_pretrained(model_class, None, config, state_dict=weights)
        return _build_metadata(model, spec.name).attach(model)

    def rebuild_model(self, metadata: ModelMetadata, weights: Weights, path: Path) -> Any:
        """Return the model for the `metadata` and `weights` that `save_model` wrote to `path`."""
        model_class, config = _resolve_class_and_config(metadata.config or {}, None)
        return load_pretrained(model_class, None, config, state_dict=weights)


def has_transformers_class(model: Any, name_pattern: str) -> bool:
    """Return whether a `transformers` class of `model` matches `name_pattern`, without importing it."""
    return any(
        cls.__module__.startswith("transformers.") and re.fullmatch(name_pattern, cls.__name__)
        for cls in type(model).__mro__
    )


def _resolve_class_and_config(stored_config: Mapping[str, Any], num_classes: int | None) -> tuple[Any, Any]:
    """A different `num_classes` discards the stored label names. Remote code is never executed."""
    model_type = stored_config["model_type"]
    require_extra("transformers", "transformers", f"A {model_type} model in this format")
    import transformers

    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(stored_config))
        mapped: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    except KeyError:
        raise InputError(f"transformers has no image classifier of the type {model_type}.") from None
    if num_classes and num_classes != config.num_labels:
        config.num_labels = num_classes
        config.problem_type = None
    model_classes = mapped if isinstance(mapped, tuple) else [mapped]
    named_classes = (cls for cls in model_classes if cls.__name__ in (config.architectures or ()))
    return next(named_classes, model_classes[0]), config


def _build_metadata(model: Any, source: str) -> ModelMetadata:
    """Without an image processor, `mean` and `std` are empty and the user must provide them."""
    config = model.config
    class_names = parse_label_names(config.id2label)
    config_values = normalize_json(config.to_dict())
    config_values.pop("_name_or_path", None)
    config_values["architectures"] = [type(model).__name__]
    metadata = ModelMetadata(
        # A protocol must not contain a path.
        architecture=config.model_type if not source or Path(source).is_dir() else source,
        num_classes=config.num_labels,
        classes=None if class_names and class_names[0].startswith(PLACEHOLDER_LABEL_PREFIX) else class_names,
        image_size=np.resize(getattr(config, "image_size", DEFAULT_IMAGE_SIDE), 2).tolist(),
        mean=[],
        std=[],
        interpolation="bicubic",
        config=config_values,
    )
    if config.model_type == "timm_wrapper" and not read_processor_config(source):
        cfg = model.timm_model.pretrained_cfg | config_values.get("pretrained_cfg", {})
        preprocessing = {key: cfg[key] for key in PREPROCESSING_KEYS if cfg.get(key)}
        return replace(metadata, image_size=list(cfg["input_size"][1:]), **preprocessing)
    return apply_processor(metadata, source)
