"""Convert another library's ViT to timm's, which provides patch tokens, masking and the fast blocks."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tta_methods.models.loader_registry import find_model_metadata
from tta_methods.models.model_copy import copy_model
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE

CONVERSION_SOURCE_ATTRIBUTE = "tta_conversion_source"
RELATIVE_TOLERANCE = 1e-3  # of the largest absolute logit


@dataclass(frozen=True)
class ConversionSource:
    """The original `model` of a converted ViT. `key_map` gives the original keys that each timm key joins."""

    model: nn.Module
    key_map: dict[str, list[str]]

    def __deepcopy__(self, memo: object) -> "ConversionSource":
        return self  # shared by teachers and anchors


def rename_weights(
    original_weights: Mapping[str, torch.Tensor], key_patterns: Mapping[str, str]
) -> tuple[dict[str, torch.Tensor], dict[str, list[str]]]:
    """Return fp32 CPU copies of `original_weights` under timm's keys, and the original keys of each.

    `key_patterns` is as for `convert_to_timm_vit`.
    """
    key_map = defaultdict(list)
    for original_key in original_weights:
        key = original_key
        for pattern, replacement in key_patterns.items():
            key = re.sub(pattern, replacement, key)
        key_map[key].append(original_key)
    weights = {
        key: torch.cat([original_weights[original_key] for original_key in original_keys]).float().cpu()
        for key, original_keys in key_map.items()
    }
    return weights, dict(key_map)


@torch.no_grad()
def convert_to_timm_vit(
    model: Any, key_patterns: Mapping[str, str], num_heads: int, image_size: Sequence[int], **options: Any
) -> Any:
    """Return a timm ViT with the weights of `model`, or None if its logits would differ.

    Args:
        model: A ViT of another library.
        key_patterns: Regular expressions and their replacements, applied in order to give timm's keys.
            Tensors that get the same key are concatenated.
        num_heads: The number of attention heads.
        image_size: The input height and width.
        **options: Passed to timm's `VisionTransformer`.
    """
    from timm.models import VisionTransformer

    weights, key_map = rename_weights(model.state_dict(), key_patterns)
    try:
        width, num_channels, *patch_size = weights["patch_embed.proj.weight"].shape
        with torch.random.fork_rng(devices=[]):
            converted = VisionTransformer(
                img_size=tuple(image_size),
                patch_size=tuple(patch_size),
                in_chans=num_channels,
                num_classes=len(weights["head.weight"]),
                embed_dim=width,
                depth=sum(key.endswith(".norm1.weight") for key in weights),
                num_heads=num_heads,
                mlp_ratio=(len(weights["blocks.0.mlp.fc1.weight"]) + 0.5) / width,  # timm rounds down
                qkv_bias="blocks.0.attn.qkv.bias" in weights,
                weight_init="skip",
                **options,
            ).eval()
            converted.load_state_dict(weights)
            probe = torch.randn(1, num_channels, *image_size)
    except (KeyError, RuntimeError):
        return None
    output = copy_model(model).float().cpu().eval()(probe)
    expected = getattr(output, "logits", output)
    if (converted(probe) - expected).abs().max() > RELATIVE_TOLERANCE * expected.abs().max():
        return None
    setattr(converted, CONVERSION_SOURCE_ATTRIBUTE, ConversionSource(model, key_map))
    setattr(converted, STATISTICS_ATTRIBUTE, getattr(model, STATISTICS_ATTRIBUTE, None))
    metadata = find_model_metadata(model)
    return metadata.attach(converted) if metadata else converted


def convert_from_timm_vit(network: nn.Module) -> nn.Module:
    """Return a copy of the original model with `network`'s weights, or `network` if it was not converted."""
    source = getattr(network, CONVERSION_SOURCE_ATTRIBUTE, None)
    if source is None:
        return network
    weights = network.state_dict()
    original_weights: dict[str, torch.Tensor] = {}
    for key, original_keys in source.key_map.items():
        original_weights.update(zip(original_keys, weights[key].chunk(len(original_keys)), strict=True))
    model = copy_model(source.model).float().cpu().eval()
    model.load_state_dict(original_weights)
    return model.requires_grad_(False)
