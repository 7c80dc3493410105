"""Convert the state dicts of other projects to timm's keys."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tta_methods.errors import InputError, format_truncated_list
from tta_methods.models.weight_files import Weights

MERGED_ADAPTERS = "merged_adapters"  # a layer attribute: the (down, up) pairs that are merged into its weight
VIDA_WEIGHT_SUFFIX = ".linear_vida.weight"


def merge_vida_adapters(
    weights: Weights, path: Path
) -> tuple[Weights, dict[str, list[tuple[Tensor, Tensor]]]]:
    """Merge the ViDA adapters in `weights`, read from `path`, into their linear layers.

    Returns:
        The equivalent weights without adapters, and the (down, up) matrices by layer name.
    """
    weights = dict(weights)
    adapters = {}
    layers = [key.removesuffix(VIDA_WEIGHT_SUFFIX) for key in weights if key.endswith(VIDA_WEIGHT_SUFFIX)]
    for layer in layers:
        try:
            adapters[layer] = [
                (
                    weights.pop(f"{layer}.vida_down{suffix}.weight").float(),
                    weights.pop(f"{layer}.vida_up{suffix}.weight").float(),
                )
                for suffix in ("", "2")
            ]
            delta = sum(up @ down for down, up in adapters[layer])
            weights[f"{layer}.weight"] = weights.pop(layer + VIDA_WEIGHT_SUFFIX) + delta
        except (KeyError, RuntimeError) as error:
            raise InputError(f"{path} has incomplete ViDA adapters on {layer}: {error}") from error
        if f"{layer}.linear_vida.bias" in weights:
            weights[f"{layer}.bias"] = weights.pop(f"{layer}.linear_vida.bias")
    return weights, adapters


def find_jax_head_bias(weights: Weights) -> Tensor | None:
    """Return the classifier bias if `weights` are from one of Google's JAX ViTs, otherwise None."""
    return next((tensor for key, tensor in weights.items() if key.endswith("head/bias")), None)


@torch.no_grad()
def load_jax_weights(model: Any, weights: Weights, path: Path) -> None:
    """Load the JAX file `path`, whose arrays are `weights`, into the timm ViT `model` strictly.

    timm skips mismatched arrays and resizes position embeddings, so this verifies that it did neither.
    """
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    try:
        model.load_pretrained(str(path))
    except (AttributeError, AssertionError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} does not match this {type(model).__name__}: {error}") from error
    if missing := [name for name, parameter in model.named_parameters() if parameter.isnan().any()]:
        raise InputError(
            f"{path} does not match this model. Tensors missing: {format_truncated_list(missing, 3)}."
        )
    stored_count = sum(tensor.numel() for tensor in weights.values())
    expected_count = sum(parameter.numel() for parameter in model.parameters())
    if stored_count != expected_count:
        raise InputError(
            f"{path} has {stored_count:,} weights, but this model has {expected_count:,} at this image size."
        )
