"""CLIP and SigLIP, from `transformers` or `open_clip`, as zero-shot classifiers."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tta_methods.errors import InputError, require_extra, resolve_choice
from tta_methods.models.hub import OPEN_CLIP_PREFIX, is_open_clip_name, read_model_json, strip_hub_prefix
from tta_methods.models.image_towers import (
    convert_open_clip_tower,
    convert_transformers_tower,
    create_head,
    create_vit_tower,
)
from tta_methods.models.loader_registry import (
    ModelLoader,
    ModelSpec,
    get_model_metadata,
    register_loader,
    wrap_load_errors,
)
from tta_methods.models.loaders.transformers_classifiers import TransformersLoader, has_transformers_class
from tta_methods.models.metadata import ZERO_SHOT_MODEL_TYPE, ModelMetadata
from tta_methods.models.model_copy import copy_model
from tta_methods.models.preprocessing import apply_transform
from tta_methods.models.pretrained import load_pretrained
from tta_methods.models.processors import apply_image_processor, apply_processor
from tta_methods.models.text_encoders import OpenClipTextEncoder, TextEncoder, TransformersTextEncoder
from tta_methods.models.transforms import ImageTransform
from tta_methods.models.weight_files import Weights, load_state_dict_strict
from tta_methods.models.zero_shot import TEXT_TOWER_ATTRIBUTE, TextTower

TRANSFORMERS_CLASS_NAMES = {"clip": "CLIPModel", "siglip": "SiglipModel"}


@register_loader("clip")
class ClipLoader(ModelLoader):
    """Loads an image tower and a text tower. `build_zero_shot_head` then computes the head."""

    priority = 5
    is_imagenet_only = False

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether `config` is that of both towers or of an export, or `name` is `open_clip`'s."""
        if not config:
            return is_open_clip_name(name)
        class_name = TRANSFORMERS_CLASS_NAMES.get(config.get("model_type", ""))
        has_both_towers = class_name is not None and class_name in (
            config.get("architectures") or [class_name]
        )
        return has_both_towers or config.get("model_type") == ZERO_SHOT_MODEL_TYPE

    def create(self, spec: ModelSpec) -> Any:
        """Return the model for `spec`. With `spec.num_classes`, it is a classifier for `fit` to train."""
        source = spec.name if Path(spec.name).is_dir() else strip_hub_prefix(spec.name)
        config = read_model_json(source, "config.json")
        if spec.num_classes or spec.task != self.task:
            if not config:
                raise InputError(
                    f"{spec.name} is only for zero-shot classification. Fit a timm model instead."
                )
            return TransformersLoader().create(spec)
        with wrap_load_errors(source, None):
            model = _load_transformers_model(source, config) if config else _load_open_clip_model(source)
        if spec.image_size and spec.image_size != (size := get_model_metadata(model).image_size):
            raise InputError(f"{source} takes images of {size} pixels, not {spec.image_size}.")
        return model

    def extract_classifier(self, model: Any) -> nn.Module | None:
        """Return the zero-shot model of `model` if it is a `CLIPModel` or `SiglipModel`, otherwise None."""
        return convert_transformers_model(model) if is_transformers_clip(model) else None

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Return the classifier that `transformers` builds for `spec` with the `weights` from `path`."""
        if not read_model_json(spec.name, "config.json"):
            raise InputError(f"open_clip reads its own weight files: set MODEL.WEIGHTS to {path} instead.")
        return TransformersLoader().load_weights(spec, weights, path)

    def rebuild_model(self, metadata: ModelMetadata, weights: Weights, path: Path) -> Any:
        """Return the export at `path` from its `metadata` and `weights`. It has no text tower."""
        config = metadata.config or {}
        if "vit" in config:
            model = create_vit_tower(config["vit"], weights)
        else:
            with torch.random.fork_rng(devices=[]):
                visual = _import_open_clip().create_model(config["open_clip"], load_weights=False).visual
            model = _append_head(visual, weights)
        load_state_dict_strict(model, weights, path, metadata.architecture)
        return model


def is_transformers_clip(model: Any) -> bool:
    """Return whether `model` is a `CLIPModel` or a `SiglipModel`."""
    return has_transformers_class(model, "|".join(TRANSFORMERS_CLASS_NAMES.values()))


def convert_transformers_model(model: Any, processor: Any = None) -> nn.Module:
    """Return the zero-shot model, still without classes, of a copy of a `CLIPModel` or `SiglipModel`.

    Args:
        model: The user's model.
        processor: Its tokenizer and image processor. By default they are loaded from `model.name_or_path`.
    """
    if processor is None and not model.name_or_path:
        raise InputError(
            f"This {type(model).__name__} was not loaded by name, so its tokenizer is unknown. Pass it to "
            "create_zero_shot_classifier with processor=..."
        )
    with wrap_load_errors(f"the processor of {model.name_or_path}", None):
        return _split_transformers_model(
            copy_model(model).float().cpu().eval(), model.name_or_path, processor
        )


def _load_transformers_model(source: str, config: Mapping[str, Any]) -> nn.Module:
    require_extra("transformers", "transformers", f"A {config['model_type']} model in this format")
    import transformers

    model_class = getattr(transformers, TRANSFORMERS_CLASS_NAMES[config["model_type"]])
    model = load_pretrained(model_class, source, model_class.config_class.from_dict(dict(config)))
    return _split_transformers_model(model.eval(), source, None)


def _split_transformers_model(model: Any, source: str, processor: Any) -> nn.Module:
    from transformers import AutoTokenizer

    tokenizer = (
        processor.tokenizer if processor else AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    )
    # Without tokenizer files, `transformers` builds a tokenizer that maps every word to one token.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{source} has no tokenizer files. Save the processor there with save_pretrained.")
    converted = convert_transformers_tower(model)
    if converted is None:
        raise InputError(
            f"The image tower of this {type(model).__name__} is not a standard ViT. Merge its adapters, and "
            "remove its hooks."
        )
    tower, options = converted
    # A protocol must not contain a path.
    name = model.config.model_type if not source or Path(source).is_dir() else source
    metadata = _build_metadata(name, {"vit": options}, options["img_size"])
    if processor:
        metadata = apply_image_processor(metadata, processor.image_processor, name)
    else:
        metadata = apply_processor(metadata, source)
    return _attach_text_tower(metadata.attach(tower), model, TransformersTextEncoder(model, tokenizer))


def _load_open_clip_model(name: str) -> nn.Module:
    """`name` is "ARCHITECTURE.TAG", where the tag may be a file, or a name with a schema of `open_clip`."""
    open_clip = _import_open_clip()
    architecture, tag = name.removeprefix(OPEN_CLIP_PREFIX), None
    if ":" not in architecture:
        architecture, _, tag = architecture.partition(".")
        architecture = resolve_choice(architecture, open_clip.list_models(), "open_clip model")
        if not Path(tag).is_file():
            tags = open_clip.list_pretrained_tags_by_model(architecture)
            tag = resolve_choice(tag, tags, f"MODEL.WEIGHTS of {architecture}")
    # OpenAI's weights were trained with QuickGELU. Without it, open_clip only warns.
    uses_quick_gelu = bool(tag and open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu"))
    with torch.random.fork_rng(devices=[]):
        model, _, transform = open_clip.create_model_and_transforms(
            architecture, tag, force_quick_gelu=uses_quick_gelu
        )
    visual = model.eval().visual
    model.visual = None
    config: dict[str, Any]
    if converted := convert_open_clip_tower(visual):
        tower, config = converted[0], {"vit": converted[1]}
    else:
        is_variant = uses_quick_gelu and f"{architecture}-quickgelu" in open_clip.list_models()
        tower = _append_head(visual, {})
        config = {"open_clip": f"{architecture}-quickgelu" if is_variant else architecture}
    public_name = architecture if tag is None or Path(tag).is_file() else f"{architecture}.{tag}"
    metadata = _build_metadata(
        "open_clip" if public_name.startswith("local-dir:") else public_name, config, 0
    )
    metadata = apply_transform(metadata, ImageTransform(transform))
    if not metadata.needs_transform:
        metadata = replace(metadata, transform=None)
    encoder = OpenClipTextEncoder(model, open_clip.get_tokenizer(architecture))
    return _attach_text_tower(metadata.attach(tower), model, encoder)


def _import_open_clip() -> Any:
    require_extra("open_clip", "open-clip", "A model of open_clip")
    import open_clip

    return open_clip


def _append_head(visual: nn.Module, weights: Weights) -> nn.Module:
    return nn.Sequential(OrderedDict(visual=visual, head=create_head(weights))).eval()


def _build_metadata(name: str, config: Mapping[str, Any], side: int) -> ModelMetadata:
    return ModelMetadata(
        name, 0, None, [side, side], [], [], "bicubic", config={"model_type": ZERO_SHOT_MODEL_TYPE, **config}
    )


def _attach_text_tower(tower: nn.Module, model: Any, encoder: TextEncoder) -> nn.Module:
    bias = getattr(model, "logit_bias", None)
    encoder.eval().requires_grad_(False)
    text_tower = TextTower(encoder, model.logit_scale.exp().item(), 0.0 if bias is None else bias.item())
    setattr(tower, TEXT_TOWER_ATTRIBUTE, text_tower)
    return tower
