"""torchvision's classifiers, with the preprocessing of their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tta_methods.errors import InputError, get_first_line, resolve_choice
from tta_methods.models.loader_registry import (
    ModelLoader,
    ModelSpec,
    register_loader,
    validate_input_size,
    wrap_load_errors,
)
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.timm_conversion import convert_to_timm_vit
from tta_methods.models.weight_files import (
    WEIGHT_LOAD_ERRORS,
    Weights,
    count_classes,
    diagnose_weight_file,
    force_weights_only_load,
    load_state_dict_strict,
)

DEFAULT_WEIGHTS = "IMAGENET1K_V1"  # as in the papers; torchvision's DEFAULT is often a later recipe
INCEPTION_NAMES = ("inception_v3", "googlenet")
TIMM_KEY_PATTERNS = {
    "^class_token": "cls_token",
    "^conv_proj": "patch_embed.proj",
    "^encoder.pos_embedding": "pos_embed",
    "^encoder.layers.encoder_layer_": "blocks.",
    "^encoder.ln": "norm",
    "^heads.head": "head",
    "ln_": "norm",
    "self_attention.in_proj_": "attn.qkv.",
    "self_attention.out_proj": "attn.proj",
    "mlp.0": "mlp.fc1",
    "mlp.3": "mlp.fc2",
}


@register_loader("torchvision")
class TorchvisionLoader(ModelLoader):
    """Loads torchvision classifiers, named "architecture" or "architecture.WEIGHTS"."""

    priority = 90

    def list_model_names(self) -> Sequence[str]:
        """Return the names of torchvision's classifiers."""
        from torchvision import models

        return models.list_models(models)

    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether `name` has no `config`, and is unknown to timm or has a torchvision weights tag."""
        import timm

        architecture, _, tag = name.lower().partition(".")
        is_torchvision_only = architecture in self.list_model_names() and not timm.is_model(architecture)
        return not config and (is_torchvision_only or tag.startswith(("imagenet1k_", "default")))

    def create(self, spec: ModelSpec, **options: Any) -> Any:
        """Return the model for `spec`. `options` are passed to its constructor."""
        from torchvision import models

        name, _, tag = spec.name.partition(".")
        name = resolve_choice(name, self.list_model_names(), "torchvision model")
        weights_enum = models.get_model_weights(name)
        tag = resolve_choice(tag or DEFAULT_WEIGHTS, weights_enum.__members__, f"weights for {name}")
        weights = weights_enum[tag]
        transform = weights.transforms()
        pretrained_num_classes = len(weights.meta["categories"])
        num_classes = spec.num_classes or pretrained_num_classes
        image_size = spec.image_size or transform.crop_size * 2
        if name.startswith("vit_"):
            options["image_size"] = image_size[0]
        if name in INCEPTION_NAMES:  # torchvision sets both only when it loads the pretrained weights itself
            options |= {"transform_input": True, "init_weights": False}
        if spec.task != self.task:
            raise InputError(f"{name} cannot segment. Use a plain timm ViT or segformer_b0 to segformer_b5.")
        with wrap_load_errors(name, spec.image_size):
            if spec.pretrained:
                model = _load_pretrained(name, weights, options)
                if num_classes != pretrained_num_classes:
                    _reset_head(model, num_classes)
            else:
                model = models.get_model(name, num_classes=num_classes, **options)
            if spec.image_size:
                validate_input_size(model, image_size)
        metadata = ModelMetadata(
            architecture=f"{name}.{weights.name}",
            num_classes=num_classes,
            classes=None,
            image_size=image_size,
            mean=list(transform.mean),
            std=list(transform.std),
            interpolation=transform.interpolation.value,
            crop_mode="center",
            crop_pct=transform.crop_size[0] / transform.resize_size[0],
        )
        return metadata.attach(model.eval())

    def convert_to_timm(self, model: Any) -> nn.Module | None:
        """Return the equivalent timm ViT if `model` is a torchvision ViT, otherwise None."""
        from torchvision.models import VisionTransformer

        if not isinstance(model, VisionTransformer):
            return None
        return convert_to_timm_vit(
            model,
            TIMM_KEY_PATTERNS,
            model.encoder.layers[0].num_heads,
            [model.image_size] * 2,
            norm_layer=partial(nn.LayerNorm, eps=model.encoder.ln.eps),
        )

    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Return the model for `spec` with the `weights` from `path`."""
        # RegNet computes its widths with tensors, so it cannot be built on the meta device.
        with torch.device("cpu" if spec.name.lower().startswith("regnet") else "meta"):
            head_name = _get_head_name(self.create(ModelSpec(spec.name)))
        options = {}
        if spec.name.lower().startswith(INCEPTION_NAMES):
            options["aux_logits"] = any(key.lower().startswith("aux") for key in weights)
        num_classes = count_classes(weights, head_name, spec.name, path)
        model = self.create(replace(spec, num_classes=num_classes), **options)
        load_state_dict_strict(model, weights, path, spec.name)
        return model


def _reset_head(model: Any, num_classes: int) -> None:
    head_name = _get_head_name(model)
    head = model.get_submodule(head_name)
    if not isinstance(head, nn.Linear) or hasattr(model, "aux_logits"):
        raise InputError(
            f"The head of torchvision's {type(model).__name__} cannot be replaced. Use a timm name."
        )
    model.set_submodule(head_name, nn.Linear(head.in_features, num_classes))


def _get_head_name(model: nn.Module) -> str:
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]


def _load_pretrained(name: str, weights: Any, options: dict[str, Any]) -> Any:
    from torchvision import models

    try:
        with force_weights_only_load():
            return models.get_model(name, weights=weights, **options)
    except WEIGHT_LOAD_ERRORS as error:  # torch deletes a download whose hash does not match
        cached_path = Path(torch.hub.get_dir()) / "checkpoints" / weights.url.rpartition("/")[2]
        reason = get_first_line(error)
        if cached_path.exists() and not isinstance(error, ValueError):
            reason = f"{cached_path} does not load: {diagnose_weight_file(cached_path)}. Delete it."
        raise InputError(f"Could not load {name}.{weights.name}. {reason}") from error
