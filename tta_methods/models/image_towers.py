"""Convert the image tower of CLIP or SigLIP to a timm ViT, which every method supports."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from tta_methods.models.backbones.outputs import is_close, make_probe_images
from tta_methods.models.timm_conversion import rename_weights
from tta_methods.models.weight_files import Weights
from tta_methods.models.zero_shot import ZeroShotHead

ACTIVATION_NAMES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}  # others equal timm's
TRANSFORMERS_KEY_PATTERNS = {
    "^embeddings.class_embedding": "cls_token",
    "^embeddings.position_embedding.weight": "pos_embed",
    "^embeddings.patch_embedding": "patch_embed.proj",
    "^pre_layrnorm": "norm_pre",
    "^post_layernorm": "norm",
    "^encoder.layers": "blocks",
    "layer_norm": "norm",
    "self_attn.[qkv]_proj": "attn.qkv",
    "self_attn.out_proj": "attn.proj",
    "^head.probe": "attn_pool.latent",
    "^head.attention.out_proj": "attn_pool.proj",
    "^head.layernorm": "attn_pool.norm",
    "^head.mlp": "attn_pool.mlp",
}
OPEN_CLIP_KEY_PATTERNS = {
    "^class_embedding": "cls_token",
    "^positional_embedding": "pos_embed",
    "^conv1": "patch_embed.proj",
    "^ln_pre": "norm_pre",
    "^ln_post": "norm",
    "^transformer.resblocks": "blocks",
    "ln_": "norm",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


def create_vit_tower(options: Mapping[str, Any], weights: Weights) -> Any:
    """Return a timm ViT with a `ZeroShotHead` of the shapes in `weights`. The caller loads `weights`.

    `options` has the arguments that the shapes do not determine: `img_size`, `num_heads`, `eps` and
    `activation`.
    """
    from timm.layers import get_act_layer
    from timm.models import VisionTransformer

    width, _, *patch_size = weights["patch_embed.proj.weight"].shape
    is_clip = "cls_token" in weights
    activation: Any = get_act_layer(options["activation"])
    with torch.random.fork_rng(devices=[]):
        tower: Any = VisionTransformer(
            img_size=options["img_size"],
            patch_size=tuple(patch_size),
            num_classes=0,
            global_pool="token" if is_clip else "map",
            class_token=is_clip,
            pre_norm=is_clip,
            embed_dim=width,
            depth=sum(key.endswith(".norm1.weight") for key in weights),
            num_heads=options["num_heads"],
            mlp_ratio=(len(weights["blocks.0.mlp.fc1.weight"]) + 0.5) / width,  # timm rounds down
            norm_layer=partial(nn.LayerNorm, eps=options["eps"]),
            act_layer=activation,
            weight_init="skip",
        )
    if tower.attn_pool is not None:
        tower.attn_pool.mlp.act = activation()  # older timm does not pass `act_layer` on
    tower.head = create_head(weights)
    return tower.eval()


def create_head(weights: Weights) -> ZeroShotHead:
    """Return an uninitialized head with the layers and shapes that `weights` has under "head"."""

    def create_layer(name: str) -> nn.Module:
        if (weight := weights.get(f"head.{name}.weight")) is None:
            return nn.Identity()
        return nn.utils.skip_init(nn.Linear, *weight.shape[::-1], bias=f"head.{name}.bias" in weights)

    return ZeroShotHead(create_layer("projection"), create_layer("classifier"))


def convert_transformers_tower(model: Any) -> tuple[nn.Module, dict[str, Any]] | None:
    """Return the image tower of `model`, CLIP or SigLIP, and its options, or None if it differs."""
    config = model.config.vision_config
    # They are concatenated in the order query, key, value.
    ordered = sorted(
        model.vision_model.state_dict().items(), key=lambda item: ("q_proj" not in item[0], item[0])
    )
    weights = rename_weights(dict(ordered), TRANSFORMERS_KEY_PATTERNS)[0]
    projection: Any = getattr(model, "visual_projection", nn.Identity())
    weights |= projection.state_dict(prefix="head.projection.")
    for kind in ("weight", "bias"):
        if (packed := weights.pop(f"head.attention.in_proj_{kind}", None)) is not None:
            weights[f"attn_pool.q.{kind}"], weights[f"attn_pool.kv.{kind}"] = packed.tensor_split(
                [config.hidden_size]
            )
    options = {
        "img_size": config.image_size,
        "num_heads": config.num_attention_heads,
        "eps": config.layer_norm_eps,
        "activation": ACTIVATION_NAMES.get(config.hidden_act, config.hidden_act),
    }
    return _build_verified_tower(
        options, weights, lambda images: projection(model.vision_model(images).pooler_output)
    )


def convert_open_clip_tower(visual: Any) -> tuple[nn.Module, dict[str, Any]] | None:
    """Return the `open_clip` tower `visual` as a timm ViT and its options, or None if it is no plain ViT."""
    if not hasattr(visual, "class_embedding"):
        return None
    weights = rename_weights(visual.state_dict(), OPEN_CLIP_KEY_PATTERNS)[0]
    weights["head.projection.weight"] = weights.pop("proj").T.contiguous()
    block = visual.transformer.resblocks[0]
    options = {
        "img_size": list(visual.image_size),
        "num_heads": block.attn.num_heads,
        "eps": block.ln_1.eps,
        "activation": "gelu" if isinstance(block.mlp.gelu, nn.GELU) else "quick_gelu",
    }
    return _build_verified_tower(options, weights, visual)


@torch.no_grad()
def _build_verified_tower(
    options: dict[str, Any], weights: Weights, embed_images: Any
) -> tuple[nn.Module, dict[str, Any]] | None:
    """Return None unless the tower gives the directions of `embed_images` on a probe image."""
    try:
        tower = create_vit_tower(options, weights)
        shapes = {key: tensor.shape for key, tensor in tower.state_dict().items()}
        tower.load_state_dict({key: tensor.view(shapes[key]) for key, tensor in weights.items()}, assign=True)
    except (KeyError, RuntimeError):
        return None
    image = make_probe_images([3, *tower.patch_embed.img_size])[:1]
    return (tower, options) if is_close(tower(image), nn.functional.normalize(embed_images(image))) else None
