"""The backbone for a ViT that is not timm's, such as one of `transformers` under a user's head or PEFT.

Its layers are identified by the shapes in one forward pass. Hooks on them mask and read the tokens.
"""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone, capture_inputs, capture_outputs, is_norm
from tta_methods.models.backbones.blocks import gather_tokens
from tta_methods.models.backbones.outputs import ModuleCall, is_close
from tta_methods.models.backbones.patches import (
    PatchBackbone,
    PatchOutput,
    apply_mask,
    get_token_indices,
    register_output_transform,
)


@dataclass(frozen=True)
class TokenLayout:
    """The layers of a ViT, by their qualified names.

    Attributes:
        projection_name: The convolution that embeds the patches.
        first_norm_name: The first norm. Its input is the embeddings plus the absolute positions.
        mlp_output_name: The output projection of the first block's MLP.
        output_name: The final norm, or the last block if no norm follows it.
        prefix_count: The number of class and register tokens before the patch tokens.
    """

    projection_name: str
    first_norm_name: str
    mlp_output_name: str
    output_name: str
    prefix_count: int


class _ForwardInterrupted(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class GenericViT(PatchBackbone):
    """Wraps a module that contains a ViT.

    Args:
        *args: The arguments of `Backbone`.
        layout: The layers of the ViT.
    """

    def __init__(self, *args: Any, layout: TokenLayout) -> None:
        super().__init__(*args)
        self.layout = layout

    @property
    def projection(self) -> Any:
        """The convolution that embeds the patches."""
        return self.network.get_submodule(self.layout.projection_name)

    @property
    def width(self) -> int:
        """The dimension of a patch token."""
        return self.projection.out_channels

    @property
    def patch_size(self) -> tuple[int, int]:
        """The height and width of a patch, in pixels."""
        return self.projection.stride

    def get_patch_grid(self, images: Tensor) -> tuple[int, int]:
        """Return the patch rows and columns of `images`."""
        return images.shape[2] // self.patch_size[0], images.shape[3] // self.patch_size[1]

    def forward(
        self,
        images: Tensor,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
        *,
        tokens: Tensor | bool = True,
    ) -> PatchOutput:
        """See `PatchBackbone.forward` for `images`, `mask`, `mask_token`, `tokens` and the return value."""
        mask_patches = partial(_mask_feature_map, mask, mask_token)
        with (
            nullcontext() if mask is None else register_output_transform(self.projection, mask_patches),
            capture_outputs([self.network.get_submodule(self.layout.output_name)]) as sequences,
        ):
            output = Backbone.forward(self, images)
        patch_tokens = sequences[-1][:, self.layout.prefix_count :]
        patch_tokens = gather_tokens(patch_tokens, get_token_indices(tokens, images)).float()
        return PatchOutput(output.logits, output.feature, patch_tokens, self.get_patch_grid(images))

    if TYPE_CHECKING:
        __call__ = forward

    def get_position_embeddings(self, images: Tensor) -> Tensor:
        """Return what the network adds to the patch embeddings of `images`, `(1, rows, columns, width)`."""
        with register_output_transform(self.projection, torch.zeros_like):
            return self._embed_patches(images[:1])

    def _embed_patches(self, images: Tensor) -> Tensor:
        """Return the patch tokens that enter the first norm, shape `(batch_size, rows, columns, width)`."""
        norm = self.network.get_submodule(self.layout.first_norm_name)
        with (
            capture_inputs([norm]) as inputs,
            norm.register_forward_pre_hook(_interrupt_forward),
            suppress(_ForwardInterrupted),
        ):
            self.network(self.normalize_images(images))
        return inputs[0][:, self.layout.prefix_count :].unflatten(1, self.get_patch_grid(images))

    def run_self_test(self, images: Tensor) -> Tensor:
        """Return the logits of `images`. Raise `InputError` unless the tokens are the patches, in order."""
        with capture_outputs([self.projection]) as maps:
            actual = self._embed_patches(images)
        if not is_close(actual, maps[0].movedim(1, -1) + self.get_position_embeddings(images)):
            raise InputError("its tokens are not the sum of the patch embeddings and fixed positions")
        return self(images).logits

    def get_first_mlp_output_layer(self) -> nn.Linear:
        """Return the output projection of the first block's MLP."""
        return self.network.get_submodule(self.layout.mlp_output_name)

    def reduce_to_patches(self, values: Tensor, images: Tensor) -> Tensor:
        """Return `values`, shape `(batch_size, num_tokens)`, without prefix tokens. `images` is unused."""
        return values[:, self.layout.prefix_count :]


def _interrupt_forward(_module: nn.Module, _args: tuple) -> None:
    raise _ForwardInterrupted


def _mask_feature_map(mask: Tensor | None, mask_token: Tensor | None, embeddings: Tensor) -> Tensor:
    return apply_mask(mask, mask_token, embeddings.movedim(1, -1)).movedim(-1, 1)


def find_token_layout(calls: Sequence[ModuleCall], batch_shape: Sequence[int]) -> TokenLayout | None:
    """Return the layers of the ViT that made `calls` on images of `batch_shape`, or None if there is none.

    A ViT embeds non-overlapping patches once, and keeps the number and width of its tokens in every block.
    """
    convolutions = [call for call in calls if isinstance(call.module, nn.Conv2d)]
    if not convolutions or [call.module for call in convolutions].count(convolutions[0].module) > 1:
        return None
    projection, layer = convolutions[0], convolutions[0].module
    norms = [call for call in calls if is_norm(call.module) and len(call.input_shape) > 2]
    embeds_patches = layer.kernel_size == layer.stride and layer.padding in ((0, 0), "valid")
    if not (norms and embeds_patches and projection.input_shape == tuple(batch_shape)):
        return None
    batch_size, width, rows, columns = projection.output_shape
    token_shape = norms[0].input_shape
    prefix_count = token_shape[1] - rows * columns
    if token_shape != (batch_size, token_shape[1], width) or prefix_count < 0:
        return None
    if any(call.input_shape[-1] > width and call.input_shape[1] != token_shape[1] for call in norms):
        return None  # a later stage merges patches, as in Swin
    token_calls = [call for call in calls if call.output_shape == token_shape]
    blocks = [call for call in token_calls if _is_transformer_block(call.name, call.module)]
    linear_calls = [
        call
        for call in token_calls
        if blocks and call.name.startswith(f"{blocks[0].name}.") and isinstance(call.module, nn.Linear)
    ]
    if not linear_calls:
        return None
    mlp_output = max(reversed(linear_calls), key=lambda call: call.module.in_features)
    last_index = next(index for index, call in enumerate(token_calls) if call is blocks[-1])
    output = next((call for call in token_calls[last_index + 1 :] if is_norm(call.module)), blocks[-1])
    return TokenLayout(projection.name, norms[0].name, mlp_output.name, output.name, prefix_count)


def _is_transformer_block(name: str, module: nn.Module) -> bool:
    """Return whether `module` is an element of a container, and has an attention layer and a norm."""
    has_attention = any("Attention" in type(child).__name__ for child in module.children())
    return name[-1].isdigit() and has_attention and any(map(is_norm, module.children()))
