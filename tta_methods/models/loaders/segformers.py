"""SegFormers by variant name, from the Hugging Face hub, or from a `save_pretrained` directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tta_methods.errors import InputError, require_extra
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.segformer import SegFormer
from tta_methods.models.hub import parse_label_names, read_model_json
from tta_methods.models.loader_registry import ModelSpec, register_loader
from tta_methods.models.metadata import IMAGENET_MEAN, IMAGENET_STD, ModelMetadata
from tta_methods.models.pretrained import PLACEHOLDER_LABEL_PREFIX, PretrainedModelLoader, load_pretrained
from tta_methods.models.processors import parse_normalization, read_processor_config
from tta_methods.models.weight_files import Weights

_WIDE = {"hidden_sizes": [64, 128, 320, 512], "decoder_hidden_size": 768}
VARIANTS: dict[str, dict[str, Any]] = {
    "segformer_b0": {"hidden_sizes": [32, 64, 160, 256], "decoder_hidden_size": 256, "depths": [2, 2, 2, 2]},
    "segformer_b1": _WIDE | {"decoder_hidden_size": 256, "depths": [2, 2, 2, 2]},
    "segformer_b2": _WIDE | {"depths": [3, 4, 6, 3]},
    "segformer_b3": _WIDE | {"depths": [3, 4, 18, 3]},
    "segformer_b4": _WIDE | {"depths": [3, 8, 27, 3]},
    "segformer_b5": _WIDE | {"depths": [3, 6, 40, 3]},
}
ARCHITECTURE_KEYS = (
    "num_encoder_blocks", "depths", "sr_ratios", "hidden_sizes", "patch_sizes", "strides",
    "num_attention_heads", "mlp_ratios", "hidden_act", "decoder_hidden_size",
)  # fmt: skip
DEFAULT_PROCESSOR_CONFIG = {
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": IMAGENET_MEAN,
    "image_std": IMAGENET_STD,
}
ACDC_IMAGE_SIZE = [540, 960]
CITYSCAPES_NUM_CLASSES = 19
TRANSFORMERS_DEFAULT_NUM_LABELS = 2  # a config.json with this many unnamed classes has no id2label


@register_loader("segformer")
class SegFormerLoader(PretrainedModelLoader):
    """Loads the SegFormer segmentation models of `transformers`."""

    priority = 20
    task = "segmentation"

    def list_model_names(self) -> Sequence[str]:
        """Return the variant names, segformer_b0 to segformer_b5."""
        return list(VARIANTS)

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether `name` is a variant, or `config` is that of a SegFormer that is no classifier."""
        is_classifier = "SegformerForImageClassification" in (config.get("architectures") or ())
        return name.lower() in VARIANTS or (config.get("model_type") == "segformer" and not is_classifier)

    def create(self, spec: ModelSpec) -> Any:
        """Return the model for `spec`. With `spec.num_classes`, the head may be newly initialized."""
        name = spec.name
        has_new_head = bool(spec.num_classes)
        if name.lower() in VARIANTS:
            if spec.pretrained and not has_new_head:
                raise InputError(f"{name} has no trained head. Name a hub model, or use `tta-bench fit`.")
            source = f"nvidia/mit-{name.lower()[-2:]}"
            stored_config = VARIANTS[name.lower()]
            processor = {}
            default_num_classes = CITYSCAPES_NUM_CLASSES
        else:
            source = name
            stored_config = read_model_json(name, "config.json")
            processor = read_processor_config(name)
            default_num_classes = TRANSFORMERS_DEFAULT_NUM_LABELS
        labels = parse_label_names(stored_config.get("id2label")) or []
        config = _build_config(stored_config, spec.num_classes or len(labels) or default_num_classes)
        model_class = _import_transformers().SegformerForSemanticSegmentation
        if spec.pretrained:
            model = load_pretrained(model_class, source, config, "decode_head." if has_new_head else None)
        else:
            model = model_class(config)
        metadata = _build_metadata(model, processor, labels)
        if has_new_head:
            metadata = replace(metadata, classes=None, reduce_labels=False)
        return metadata.attach(
            model.eval(),
            architecture="segformer" if Path(name).is_dir() else name,  # a protocol must not contain a path
            image_size=spec.image_size or ACDC_IMAGE_SIZE,
        )

    def infer_metadata(self, model: Any) -> ModelMetadata | None:
        """Return the metadata of a SegFormer `model`, normalized as by its processor, or else None."""
        if not SegFormer.supports_network(model):
            return None
        labels = parse_label_names(model.config.id2label) or []
        return _build_metadata(model, read_processor_config(model.name_or_path), labels)

    def get_backbone_class(self, model: Any) -> type[Backbone] | None:
        """Return `SegFormer` if `model` is one, otherwise None."""
        return SegFormer if SegFormer.supports_network(model) else None

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Raise `InputError`: `spec` and the `weights` from `path` do not determine a SegFormer."""
        raise InputError(f"{path} is a state dict without a config. Pass the directory from save_pretrained.")

    def rebuild_model(self, metadata: ModelMetadata, weights: Weights, path: Path) -> Any:
        """Return the model for the `metadata` and `weights` that `save_model` wrote to `path`."""
        config = _build_config(metadata.config or {}, metadata.num_classes)
        model_class = _import_transformers().SegformerForSemanticSegmentation
        return load_pretrained(model_class, None, config, state_dict=weights)


def _build_metadata(model: Any, processor: Mapping[str, Any], labels: list[str]) -> ModelMetadata:
    has_class_names = labels and not labels[0].startswith(PLACEHOLDER_LABEL_PREFIX)
    return ModelMetadata(
        architecture="segformer",
        num_classes=model.config.num_labels,
        classes=labels if has_class_names else None,
        image_size=ACDC_IMAGE_SIZE,
        **parse_normalization({**DEFAULT_PROCESSOR_CONFIG, **processor}),
        reduce_labels=bool(processor.get("do_reduce_labels") or processor.get("reduce_labels")),
        interpolation="bilinear",
        task="segmentation",
        config={"model_type": "segformer"} | {key: getattr(model.config, key) for key in ARCHITECTURE_KEYS},
    )


def _build_config(stored_config: dict[str, Any], num_classes: int) -> Any:
    options = {key: stored_config[key] for key in ARCHITECTURE_KEYS if key in stored_config}
    return _import_transformers().SegformerConfig(num_labels=num_classes, **options)


def _import_transformers() -> Any:
    require_extra("transformers", "transformers", "SegFormer")
    import transformers

    return transformers
