"""A fast path for timm's standard transformer block: cached bf16 weights, compilation and token selection.

Any other block, and any block with hooks or a patched `forward`, is called unchanged.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.runtime.bf16_copies import get_bf16_copy, refresh_bf16_copies
from tta_methods.runtime.engine import compilable
from tta_methods.runtime.matmul import Linear, linear

MAX_UNFUSED_ATTENTION_TOKENS = 1024  # unfused attention needs memory quadratic in the token count
_ATTENTION_SUBMODULES = {"qkv", "q_norm", "k_norm", "attn_drop", "norm", "proj", "proj_drop"}
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def embed_patches(patch_embed: Any, images: Tensor) -> Tensor:
    """Return `patch_embed(images)`, as a matrix product if possible: the convolution is far slower."""
    from timm.layers import PatchEmbed

    layer = getattr(patch_embed, "proj", None)
    if (
        type(patch_embed) is not PatchEmbed
        or type(layer) is not nn.Conv2d
        or not _is_tree_unmodified(patch_embed)
    ):
        return patch_embed(images)
    height, width = layer.kernel_size
    if (
        (layer.stride, layer.padding) != ((height, width), (0, 0))
        or images.shape[2] % height
        or images.shape[3] % width
    ):
        return patch_embed(images)
    patches = images.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5).flatten(3)
    embeddings = linear(patches, layer.weight.flatten(1), layer.bias)
    return patch_embed.norm(embeddings.flatten(1, 2) if patch_embed.flatten else embeddings)


def run_blocks(
    blocks: nn.Sequential | list[nn.Module], tokens: Tensor, output_indices: Tensor | None, linear_fn: Linear
) -> Tensor:
    """Apply transformer blocks in order.

    Args:
        blocks: The blocks.
        tokens: Shape `(batch_size, num_tokens, width)`.
        output_indices: The tokens that the last block computes, shape `(batch_size, k)`, or None for all.
        linear_fn: The implementation of `F.linear`.

    Returns:
        The selected output tokens, shape `(batch_size, k, width)`.
    """
    # Each block defers its last residual addition to the next, where a compiler can fuse it with the norm.
    residual = None
    for block in blocks:
        indices = output_indices if block is blocks[-1] else None
        if is_standard_block(block):
            parameters: list[Any] = [(layer.weight, layer.bias) for layer in get_linear_layers(block)]
            refresh_bf16_copies(chain(*parameters))
            weights = [(get_bf16_copy(weight), get_bf16_copy(bias)) for weight, bias in parameters]
            tokens, residual = _run_standard_block(block, weights, tokens, residual, indices, linear_fn)
        else:
            tokens = gather_tokens(block(_add_residual(tokens, residual)), indices)
            residual = None
    return _add_residual(tokens, residual)


def gather_tokens(tokens: Tensor, indices: Tensor | None) -> Tensor:
    """Return the `tokens` at `indices`, shape `(batch_size, k)`, or all of them if `indices` is None."""
    return tokens if indices is None else tokens.gather(1, indices[..., None].expand(-1, -1, tokens.shape[2]))


def get_linear_layers(block: Any) -> list[nn.Linear]:
    """Return the qkv, projection and two MLP layers of the standard `block`."""
    return [block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2]


def is_standard_block(block: Any) -> bool:
    """Return whether `block` is an unmodified timm `Block`, which the fast path reproduces."""
    from timm.models.vision_transformer import Attention, Block, Mlp

    return (
        type(block) is Block
        and (type(block.attn), type(block.mlp)) == (Attention, Mlp)
        and {name for name, child in block.attn._modules.items() if child is not None}
        <= _ATTENTION_SUBMODULES
        and all(type(layer).forward is nn.Linear.forward for layer in get_linear_layers(block))
        and _is_tree_unmodified(block)
    )


def _is_tree_unmodified(module: nn.Module | None) -> bool:
    # Recursing over `_modules` avoids `modules()`, which would take a tenth of a single-image forward pass.
    return module is None or (
        is_unmodified(module) and all(map(_is_tree_unmodified, module._modules.values()))
    )


def is_unmodified(module: nn.Module) -> bool:
    """Return whether `module` has no hooks and no patched `forward`, and is not an active dropout layer."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    is_active_dropout = module.training and "Drop" in type(module).__name__
    return not (has_hooks or is_active_dropout or "forward" in vars(module))


@compilable
def _run_standard_block(
    block: Any,
    weights: list[tuple[Tensor, Tensor]],
    tokens: Tensor,
    residual: Tensor | None,
    indices: Tensor | None,
    linear_fn: Linear,
) -> tuple[Tensor, Tensor]:
    attention, mlp = block.attn, block.mlp
    qkv, projection, fc1, fc2 = weights
    tokens = _add_residual(tokens, residual)
    query, key, value = linear_fn(block.norm1(tokens), *qkv).chunk(3, dim=2)
    query, key, value = (
        tensor.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for tensor in (gather_tokens(query, indices), key, value)
    )
    attended = compute_attention(attention.q_norm(query), attention.k_norm(key), value)
    attended = attended.transpose(1, 2).flatten(2)
    if hasattr(attention, "norm"):  # absent in older timm
        attended = attention.norm(attended)
    tokens = gather_tokens(tokens, indices) + block.ls1(linear_fn(attended, *projection))
    hidden = mlp.norm(mlp.act(linear_fn(block.norm2(tokens), *fc1)))
    return tokens, block.ls2(linear_fn(hidden, *fc2))


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return the attention of `query` over `key` and `value`, each `(batch_size, heads, n, head_width)`."""
    # On a CPU without AMX, torch's fused bf16 kernel takes two to three times as long as the unfused form.
    is_fused_slower = value.device.type == "cpu" and value.dtype == torch.bfloat16 and not _HAS_AMX
    if not is_fused_slower or key.shape[2] > MAX_UNFUSED_ATTENTION_TOKENS:
        return F.scaled_dot_product_attention(query, key, value)
    return (query * query.shape[3] ** -0.5 @ key.mT).softmax(3) @ value


def _add_residual(tokens: Tensor, residual: Tensor | None) -> Tensor:
    return tokens if residual is None else tokens + residual
