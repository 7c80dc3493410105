"""The backbone for timm's vision transformers, with patch tokens and masking.

The forward pass is timm's `forward_features` and `forward_head`, except that a standard ViT takes the fast
path in `blocks`. Masking modifies the patch embeddings, so it supports absolute, relative and rotary
position encodings.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import (
    LOWER_LAYER_FRACTION,
    BackboneOutput,
    capture_inputs,
    get_token_layers,
)
from tta_methods.models.backbones.blocks import (
    embed_patches,
    gather_tokens,
    get_linear_layers,
    is_standard_block,
    is_unmodified,
    run_blocks,
)
from tta_methods.models.backbones.patches import (
    PatchBackbone,
    PatchOutput,
    apply_mask,
    get_token_indices,
    register_output_transform,
)
from tta_methods.runtime.engine import is_reference_engine

MLP_OUTPUT_NAMES = ("mlp.fc2", "mlp.w2", "mlp_out_proj")


class ViT(PatchBackbone):
    """Wraps a timm ViT, DeiT, BEiT or EVA."""

    @staticmethod
    def supports_network(network: nn.Module) -> bool:
        """Return whether `network` is one of the supported timm classes."""
        from timm.models import Beit, Eva, VisionTransformer, VisionTransformerRelPos

        return isinstance(network, VisionTransformer | VisionTransformerRelPos | Beit | Eva)

    @staticmethod
    def can_bypass_forward(network: nn.Module) -> bool:
        """Return whether `network` has timm's own forward pass, without hooks around it."""
        methods = (getattr(network, name) for name in ("forward", "forward_features", "forward_head"))
        is_timm_code = all(getattr(method, "__module__", "").startswith("timm.") for method in methods)
        return is_timm_code and not (network._forward_hooks or network._forward_pre_hooks)

    @staticmethod
    def has_absolute_positions(network: nn.Module) -> bool:
        """Return whether `network` has absolute position embeddings, and no others."""
        from timm.models import VisionTransformer

        return isinstance(network, VisionTransformer)

    @classmethod
    def has_class_attention(cls, network: Any) -> bool:
        """Return whether `network` has a class token, absolute positions and a standard last block."""
        from timm.models.vision_transformer import Block

        is_standard = cls.has_absolute_positions(network) and isinstance(network.blocks[-1], Block)
        return is_standard and network.cls_token is not None

    @property
    def encoder(self) -> Any:
        """The timm model."""
        return self.network

    @property
    def supports_patch_dropping(self) -> bool:
        """Whether `forward` accepts `keep`."""
        return self.has_absolute_positions(self.encoder)

    @property
    def width(self) -> int:
        """The dimension of a patch token."""
        return self.encoder.embed_dim

    @property
    def patch_size(self) -> tuple[int, int]:
        """The height and width of a patch, in pixels."""
        return self.encoder.patch_embed.feat_ratio(as_scalar=False)

    def get_patch_grid(self, images: Tensor) -> tuple[int, int]:
        """Return the patch rows and columns of `images`. An unsupported size raises `InputError`."""
        patch_embed = self.encoder.patch_embed
        size = (images.shape[2], images.shape[3])
        if getattr(self.encoder, "dynamic_img_size", False):
            return patch_embed.dynamic_feat_size(size)
        if size != tuple(patch_embed.img_size):
            raise InputError(
                f"The model takes images of {tuple(patch_embed.img_size)} pixels, not {size}. Resize them, "
                "or create the model with timm's img_size=... or dynamic_img_size=True."
            )
        return patch_embed.grid_size

    def forward(
        self,
        images: Tensor,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
        keep: Tensor | None = None,
        *,
        tokens: Tensor | bool = True,
    ) -> PatchOutput:
        """See `PatchBackbone.forward` for `images`, `mask`, `mask_token`, `tokens` and the return value.

        Args:
            keep: Patch indices of shape `(batch_size, k)`. Others are dropped after positions are added.
        """
        encoder = self.encoder
        grid = self.get_patch_grid(images)
        prefix_count = encoder.num_prefix_tokens
        token_indices = get_token_indices(tokens, images)
        uses_fast_path = self._can_use_fast_path()
        output_indices = None
        if uses_fast_path and token_indices is not None and self._has_class_token_pooling():
            # The head reads no patch token, so the last block computes only the requested ones.
            prefix_indices = torch.arange(prefix_count, device=images.device).expand(len(images), -1)
            output_indices = torch.cat([prefix_indices, token_indices + prefix_count], dim=1)
            token_indices = None
        with self.runtime.autocast():
            if uses_fast_path:
                sequence = embed_patches(encoder.patch_embed, self.normalize_images(images))
                sequence = encoder._pos_embed(apply_mask(mask, mask_token, sequence))
                sequence = _drop_patches(keep, prefix_count, encoder.norm_pre(encoder.patch_drop(sequence)))
                sequence = run_blocks(encoder.blocks, sequence, output_indices, self.runtime.linear)
                sequence = encoder.norm(sequence).float()
            else:
                with self.modify_patches(mask, mask_token, keep):
                    sequence = encoder.forward_features(self.normalize_images(images)).float()
        # The head runs in fp32: it is cheap, and bf16 logits would have ties.
        logits, feature = self._forward_head(sequence, images)
        return PatchOutput(logits, feature, gather_tokens(sequence[:, prefix_count:], token_indices), grid)

    if TYPE_CHECKING:
        __call__ = forward

    @contextmanager
    def modify_patches(
        self, mask: Tensor | None, mask_token: Tensor | None, keep: Tensor | None
    ) -> Iterator[None]:
        """Apply `forward`'s `mask`, `mask_token` and `keep` to the encoder's own forward pass, by hooks."""
        encoder = self.encoder
        with ExitStack() as hooks:
            if mask is not None:
                mask_patches = partial(apply_mask, mask, mask_token)
                hooks.enter_context(register_output_transform(encoder.patch_embed, mask_patches))
            if keep is not None:
                drop_patches = partial(_drop_patches, keep, encoder.num_prefix_tokens)
                hooks.enter_context(register_output_transform(encoder.norm_pre, drop_patches))
            yield

    def get_position_embeddings(self, images: Tensor) -> Tensor:
        """Return the absolute position embeddings for `images`, shaped as the patch embeddings, or 0."""
        encoder = self.encoder
        rows, columns = self.get_patch_grid(images)
        if not self.has_absolute_positions(encoder):
            return super().get_position_embeddings(images)
        shape = (
            (1, rows, columns, self.width) if encoder.dynamic_img_size else (1, rows * columns, self.width)
        )
        return encoder._pos_embed(images.new_zeros(shape))[:, encoder.num_prefix_tokens :].reshape(shape)

    def _forward_head(self, sequence: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the pooled feature."""
        output = self.compute_output(self.encoder.forward_head, sequence)
        return output.logits, output.feature

    def _can_use_fast_path(self) -> bool:
        from timm.models import VisionTransformer

        forward_features = getattr(self.encoder.forward_features, "__func__", None)
        return (
            not is_reference_engine()
            and forward_features is VisionTransformer.forward_features
            and is_unmodified(self.encoder.blocks)
        )

    def _has_class_token_pooling(self) -> bool:
        encoder = self.encoder
        has_timm_head = encoder.forward_head.__module__.startswith("timm.")
        return has_timm_head and encoder.global_pool == "token" and encoder.attn_pool is None

    def get_body_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the transformer blocks."""
        return list(self.encoder.blocks.parameters())

    def get_cacheable_weights(self) -> list[nn.Parameter]:
        """Return the linear weights and biases of the blocks that take the fast path."""
        blocks = filter(is_standard_block, self.encoder.blocks) if self._can_use_fast_path() else ()
        return [
            parameter
            for block in blocks
            for layer in get_linear_layers(block)
            for parameter in layer.parameters(recurse=False)
        ]

    def forward_with_class_attention(self, images: Tensor) -> tuple[PatchOutput, Tensor]:
        """Run the network on `images`, without returning patch tokens.

        Returns:
            The output, and the class token's attention to each patch in the last block, averaged over heads,
            shape `(batch_size, num_patches)`.
        """
        attention = self.encoder.blocks[-1].attn
        with capture_inputs([attention]) as inputs:
            output = self(images, tokens=False)
        # timm's fused attention does not return its weights, so the class token's row is recomputed.
        with torch.no_grad(), self.runtime.autocast():
            qkv = attention.qkv(inputs[0]).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
            query = attention.q_norm(qkv[0, :, :, :1])
            keys = attention.k_norm(qkv[1])
        weights = (attention.scale * query.float() @ keys.float().mT).softmax(3)
        return output, weights.mean((1, 2))[:, self.encoder.num_prefix_tokens :]

    def forward_with_prompts(self, images: Tensor, prompts: Tensor) -> tuple[BackboneOutput, list[Tensor]]:
        """Run the network on `images` with `prompts`, shape `(num_prompts, width)`, which have no positions.

        Returns:
            The output, and the normalized class token after each block, shape `(batch_size, width)`.
        """
        encoder = self.encoder
        self.get_patch_grid(images)  # validates the image size
        class_tokens = []
        with self.runtime.autocast():
            sequence = encoder._pos_embed(embed_patches(encoder.patch_embed, self.normalize_images(images)))
            token_count = sequence.shape[1]
            sequence = encoder.norm_pre(torch.cat([sequence, prompts.expand(len(images), -1, -1)], dim=1))
            for block, norm in zip(encoder.blocks, self.get_block_output_norms(), strict=True):
                if is_reference_engine():
                    sequence = block(sequence)
                else:
                    sequence = run_blocks([block], sequence, None, self.runtime.linear)
                class_tokens.append(norm(sequence[:, 0]).float())
            sequence = encoder.norm(sequence[:, :token_count]).float()
        return BackboneOutput(*self._forward_head(sequence, images)), class_tokens

    def get_block_output_norms(self) -> list[nn.Module]:
        """Return, for each block, the norm that is applied to its output."""
        return [*(block.norm1 for block in self.encoder.blocks[1:]), self.encoder.norm]

    def create_initial_prompts(self, count: int) -> Tensor:
        """Return `count` prompts from the patch embedding's Xavier range, as in visual prompt tuning."""
        bound = math.sqrt(6 / (3 * math.prod(self.patch_size) + self.width))
        return torch.empty(count, self.width).uniform_(-bound, bound)

    def get_first_mlp_output_layer(self) -> nn.Linear:
        """Return the output projection of the first block's MLP."""
        layers = get_token_layers(self.encoder.blocks[0])
        if layer := next((layer for name, layer in layers if name.endswith(MLP_OUTPUT_NAMES)), None):
            return layer
        # In a custom MLP, or under an adapter, it is the widest projection back to the token width.
        projections = [layer for _, layer in layers if layer.out_features == self.width]
        return max(reversed(projections), key=lambda layer: layer.in_features)

    def reduce_to_patches(self, values: Tensor, images: Tensor) -> Tensor:
        """Return `values`, shape `(batch_size, num_tokens)`, without prefix tokens. `images` is unused."""
        return values[:, self.encoder.num_prefix_tokens :]

    def _get_top_layers(self) -> nn.Module:
        encoder = self.encoder
        lower_block_count = max(1, int(len(encoder.blocks) * LOWER_LAYER_FRACTION))
        final_layers = [
            module for name, module in encoder.named_children() if name in ("norm", "fc_norm", "attn_pool")
        ]
        return nn.ModuleList([*encoder.blocks[lower_block_count:], *final_layers])


def _drop_patches(keep: Tensor | None, prefix_count: int, tokens: Tensor) -> Tensor:
    if keep is None:
        return tokens
    return torch.cat([tokens[:, :prefix_count], gather_tokens(tokens[:, prefix_count:], keep)], dim=1)
