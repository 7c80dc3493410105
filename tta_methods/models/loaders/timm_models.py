"""timm's models, by name, from the Hugging Face hub or from a directory."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tta_methods.errors import InputError, get_first_line, resolve_choice
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.vit import ViT
from tta_methods.models.backbones.vit_segmenter import SegmentingViT, ViTSegmenter
from tta_methods.models.hub import (
    HUB_PREFIX,
    parse_label_names,
    read_model_card_metadata,
    read_model_json,
    strip_hub_prefix,
)
from tta_methods.models.key_conversion import (
    MERGED_ADAPTERS,
    find_jax_head_bias,
    load_jax_weights,
    merge_vida_adapters,
)
from tta_methods.models.loader_registry import (
    ModelLoader,
    ModelSpec,
    get_model_metadata,
    list_loaders,
    register_loader,
    validate_input_size,
    wrap_load_errors,
)
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.pretrained import PLACEHOLDER_LABEL_PREFIX
from tta_methods.models.validation import get_timm_model_name, validate_single_label
from tta_methods.models.weight_files import (
    Weights,
    count_classes,
    load_state_dict_strict,
    read_weights,
    select_model_weights,
)

DIRECTORY_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
PREPROCESSING_KEYS = ("mean", "std", "interpolation", "crop_mode", "crop_pct")
FILE_ARGUMENTS = ("checkpoint_path", "pretrained", "cache_dir")


@register_loader("timm")
class TimmLoader(ModelLoader):
    """Loads timm models. It is the fallback for every name that no other loader supports."""

    priority = 100

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return True for any `name` and `config`."""
        return True

    def create(self, spec: ModelSpec, **options: Any) -> Any:
        """Return the model for `spec`. `options` are passed to `timm.create_model`."""
        if spec.task == "segmentation":
            return self._create_segmenter(spec)
        if Path(spec.name, "config.json").is_file():
            return self._create_from_directory(spec)
        import timm

        name, cfg = _resolve_model_name(spec.name)
        image_size = spec.image_size
        if image_size and cfg.get("fixed_input_size"):  # other models, such as CNNs, reject the argument
            options["img_size"] = tuple(image_size)
        if spec.num_classes is not None:
            options["num_classes"] = spec.num_classes
        with wrap_load_errors(name, image_size):
            model = timm.create_model(name, pretrained=spec.pretrained, **options).eval()
            if image_size and image_size != list(cfg.get("input_size", ())[1:]):
                validate_input_size(model, image_size)
        if name.startswith(HUB_PREFIX):
            model.pretrained_cfg.update(architecture=name, tag=None)
        if image_size:
            model.pretrained_cfg["input_size"] = (3, *image_size)
        return model

    def infer_metadata(self, model: Any) -> ModelMetadata | None:
        """Return the metadata in `model.pretrained_cfg`, or None if that has no normalization."""
        cfg = getattr(model, "pretrained_cfg", {})
        if not {"mean", "std"} <= cfg.keys():
            return None
        is_segmenter = isinstance(model, SegmentingViT)
        return ModelMetadata(
            architecture=get_timm_model_name(model),
            num_classes=getattr(model, "num_classes", 0),
            classes=parse_label_names(cfg.get("label_names")),
            image_size=list(cfg.get("input_size", ())[1:]),
            mean=list(cfg["mean"]),
            std=list(cfg["std"]),
            interpolation=cfg.get("interpolation", "bicubic"),
            task="segmentation" if is_segmenter else "classification",
            **{key: cfg[key] for key in ("crop_mode", "crop_pct") if cfg.get(key) and not is_segmenter},
        )

    def get_backbone_class(self, model: Any) -> type[Backbone] | None:
        """Return `ViTSegmenter` or `ViT` if one of them supports `model`, otherwise None."""
        if isinstance(model, SegmentingViT):
            return ViTSegmenter
        return ViT if ViT.supports_network(model) else None

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Return the model for `spec` with the `weights` from `path`, in timm's, ViDA's or JAX format."""
        if (head_bias := find_jax_head_bias(weights)) is not None:
            model = self.create(replace(spec, num_classes=len(head_bias)))
            load_jax_weights(model, weights, path)
            return model
        _, cfg = _resolve_model_name(spec.name)
        weights, adapters = merge_vida_adapters(weights, path)
        head_name = _get_layer_name(cfg, "classifier")
        num_classes = spec.num_classes or count_classes(weights, head_name, spec.name, path)
        model = self.create(replace(spec, num_classes=num_classes), **_get_stem_options(weights, cfg))
        load_state_dict_strict(model, weights, path, spec.name)
        for layer_name, pairs in adapters.items():
            setattr(model.get_submodule(layer_name), MERGED_ADAPTERS, pairs)
        model.pretrained_cfg.pop("hf_hub_id", None)  # the weights are no longer the hub's
        return model

    def rebuild_model(self, metadata: ModelMetadata, weights: Weights, path: Path) -> Any:
        """Return the model for the `metadata` and `weights` that `save_model` wrote to `path`."""
        if "model_type" in (metadata.config or {}):
            raise InputError(f"{path} is from a TimmWrapper module, so it requires that module.")
        if not metadata.config:
            return super().rebuild_model(metadata, weights, path)
        model = self._create_from_config(metadata.config, metadata.image_size, metadata.num_classes)
        load_state_dict_strict(model, weights, path, metadata.architecture)
        return model

    def _create_from_directory(self, spec: ModelSpec) -> Any:
        """Return the model that timm's `save_for_hf` or a `TimmWrapper`'s `save_pretrained` wrote."""
        config = read_model_json(spec.name, "config.json")
        if "architecture" not in config:
            raise InputError(f"The config.json of {spec.name} is from neither timm nor transformers.")
        cfg = config.get("pretrained_cfg") or config  # older files are flat
        validate_single_label(spec.name, config, read_model_card_metadata(spec.name))
        paths = [Path(spec.name, name) for name in DIRECTORY_WEIGHT_FILES]
        path = next(filter(Path.is_file, paths), paths[0])
        weights = select_model_weights(read_weights(path)[0], path)
        model_args = dict(config.get("model_args") or {})
        if isinstance(config.get("global_pool"), str):
            model_args.setdefault("global_pool", config["global_pool"])
        model_args |= _get_stem_options(weights, cfg)
        build_config = {"architecture": config["architecture"], "model_args": model_args}
        stated_size = model_args.get("img_size") or list(cfg.get("input_size", ())[1:])
        image_size = spec.image_size or (np.resize(stated_size, 2).tolist() if stated_size else None)
        head_weight = weights.get(f"{_get_layer_name(cfg, 'classifier')}.weight")
        num_classes = config.get("num_classes", 0) if head_weight is None else len(head_weight)
        model = self._create_from_config(build_config, image_size, num_classes)
        load_state_dict_strict(model, weights, path, config["architecture"])
        model.pretrained_cfg.update({key: cfg[key] for key in PREPROCESSING_KEYS if cfg.get(key)}, tag=None)
        class_names = parse_label_names(config.get("label_names") or config.get("id2label"))
        if class_names and class_names[0].startswith(PLACEHOLDER_LABEL_PREFIX):
            class_names = None
        if spec.num_classes and spec.num_classes != num_classes:
            model.reset_classifier(spec.num_classes)
            class_names = None
        return get_model_metadata(model).attach(model, classes=class_names, config=build_config)

    def _create_from_config(
        self, config: Mapping[str, Any], image_size: list[int] | None, num_classes: int
    ) -> Any:
        # A file must not make timm read other files.
        options = {
            key: value for key, value in config["model_args"].items() if not key.startswith(FILE_ARGUMENTS)
        }
        try:
            model = self.create(
                ModelSpec(config["architecture"], image_size, num_classes=num_classes), **options
            )
        except TypeError as error:
            raise InputError(f"timm cannot build {config['architecture']} with {options}: {error}") from error
        model.pretrained_cfg.pop("hf_hub_id", None)  # the weights are not the hub's
        return model

    def _create_segmenter(self, spec: ModelSpec) -> Any:
        """Return a ViT with a new decode head. It accepts any size, with `spec.image_size` as the default."""
        from timm.models import VisionTransformer

        with torch.random.fork_rng(devices=[]):  # older timm cannot build on the meta device
            if not isinstance(self.create(ModelSpec(spec.name)), VisionTransformer):
                raise InputError(
                    f"To segment, use a plain timm ViT or segformer_b0 to segformer_b5, not {spec.name}."
                )
        options = {"global_pool": "", "fc_norm": False, "dynamic_img_size": True, "dynamic_img_pad": True}
        encoder = self.create(ModelSpec(spec.name, pretrained=spec.pretrained, num_classes=0), **options)
        encoder.pretrained_cfg["interpolation"] = "bilinear"
        if spec.image_size:
            encoder.pretrained_cfg["input_size"] = (3, *spec.image_size)
        return SegmentingViT(encoder, spec.num_classes or 0).eval()


def _get_stem_options(weights: Weights, cfg: Mapping[str, Any]) -> dict[str, int]:
    stem_weight = weights.get(f"{_get_layer_name(cfg, 'first_conv')}.weight")
    return {"in_chans": 1} if stem_weight is not None and stem_weight.shape[1] == 1 else {}


def _get_layer_name(cfg: Mapping[str, Any], key: str) -> str:
    """Return `cfg[key]`, or its first element if it lists several layers."""
    names: Any = cfg.get(key)
    return names[0] if isinstance(names, tuple | list) else names


def _resolve_model_name(name: str) -> tuple[str, dict[str, Any]]:
    """Return timm's canonical name, with its tag, and its pretrained config."""
    import timm

    name = strip_hub_prefix(name)
    if "/" in name:
        try:
            cfg = timm.models.load_model_config_from_hf(name)[0]
        except Exception as error:  # the hub client's exceptions have no common base class
            reason = f"its config has no {error}" if isinstance(error, KeyError) else get_first_line(error)
            raise InputError(f"{name} is not a timm model on the Hugging Face hub ({reason}).") from error
        validate_single_label(name, cfg, read_model_json(name, "config.json"), read_model_card_metadata(name))
        return HUB_PREFIX + name, cfg
    architecture, _, tag = name.partition(".")
    # Listing all models takes longer than creating a small one, so an exact match is tried first.
    if architecture not in timm.list_models(architecture):
        other_names = [other_name for loader in list_loaders() for other_name in loader.list_model_names()]
        architecture = resolve_choice(architecture, [*other_names, *timm.list_models()], "model")
    if tag:
        tagged_names = timm.list_models(f"{architecture}.*", include_tags=True)
        architecture = resolve_choice(f"{architecture}.{tag}", tagged_names, "timm weights")
    cfg = timm.models.get_pretrained_cfg(architecture) or timm.models.PretrainedCfg(architecture=architecture)
    return ".".join(filter(None, [cfg.architecture, cfg.tag])), cfg.to_dict()
