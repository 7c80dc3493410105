"""The backbone for a timm ViT inside a user's module, or with its own `forward` or hooks.

The user's forward pass runs unchanged, with its head. Hooks on the ViT mask, drop and read the tokens.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone, BackboneOutput, capture_inputs, capture_outputs
from tta_methods.models.backbones.blocks import gather_tokens
from tta_methods.models.backbones.outputs import ModuleCall
from tta_methods.models.backbones.patches import PatchOutput, get_token_indices, register_output_transform
from tta_methods.models.backbones.vit import ViT


class WrappedViT(ViT):
    """Wraps a module that calls a timm ViT.

    Args:
        *args: The arguments of `Backbone`.
        encoder_name: The qualified name of the ViT in the network, or "" for the network itself.
        accepts_any_token_count: Whether the head works on a subset of the patches.
    """

    def __init__(self, *args: Any, encoder_name: str, accepts_any_token_count: bool) -> None:
        super().__init__(*args)
        self.encoder_name = encoder_name
        self.accepts_any_token_count = accepts_any_token_count

    @property
    def encoder(self) -> Any:
        """The timm model."""
        return self.network.get_submodule(self.encoder_name)

    @property
    def supports_patch_dropping(self) -> bool:
        """Whether `forward` accepts `keep`."""
        return self.accepts_any_token_count and super().supports_patch_dropping

    def forward(
        self,
        images: Tensor,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
        keep: Tensor | None = None,
        *,
        tokens: Tensor | bool = True,
    ) -> PatchOutput:
        """See `ViT.forward` for `images`, `mask`, `mask_token`, `keep`, `tokens` and the return value."""
        encoder = self.encoder
        with (
            self.modify_patches(mask, mask_token, keep),
            capture_inputs([encoder.patch_embed]) as inputs,
            capture_outputs([encoder.norm]) as sequences,
        ):
            output = Backbone.forward(self, images)
        patch_tokens = sequences[-1][:, encoder.num_prefix_tokens :]
        patch_tokens = gather_tokens(patch_tokens, get_token_indices(tokens, images)).float()
        return PatchOutput(output.logits, output.feature, patch_tokens, self.get_patch_grid(inputs[0]))

    if TYPE_CHECKING:
        __call__ = forward

    def forward_with_prompts(self, images: Tensor, prompts: Tensor) -> tuple[BackboneOutput, list[Tensor]]:
        """See `ViT.forward_with_prompts` for `images`, `prompts` and the return value."""
        encoder = self.encoder
        prompts = prompts.expand(len(images), -1, -1)
        with ExitStack() as hooks:
            hooks.enter_context(encoder.norm_pre.register_forward_pre_hook(partial(_append_prompts, prompts)))
            sequences = hooks.enter_context(capture_outputs(encoder.blocks))
            hooks.enter_context(
                register_output_transform(encoder.blocks[-1], partial(_remove_prompts, prompts))
            )
            output = Backbone.forward(self, images)
        with self.runtime.autocast():
            pairs = zip(self.get_block_output_norms(), sequences, strict=True)
            return output, [norm(sequence[:, 0]).float() for norm, sequence in pairs]

    def run_self_test(self, images: Tensor) -> Tensor:
        """Return the logits of `images`. It raises if `keep` is accepted but the head needs every patch."""
        if self.supports_patch_dropping:
            self(images, keep=images.new_zeros(len(images), 1).long())
        return self(images).logits

    def _can_use_fast_path(self) -> bool:
        return False


def _append_prompts(prompts: Tensor, _module: nn.Module, args: tuple) -> Tensor:
    return torch.cat([args[0], prompts], dim=1)


def _remove_prompts(prompts: Tensor, tokens: Tensor) -> Tensor:
    return tokens[:, : tokens.shape[1] - prompts.shape[1]]


def find_encoder_name(network: nn.Module, calls: Sequence[ModuleCall], batch_shape: Sequence[int]) -> str:
    """Return the name of the one timm ViT that `network` applies to its images.

    Args:
        network: A module that contains a timm ViT.
        calls: The calls of one forward pass.
        batch_shape: The shape of the images in that pass.

    Raises:
        InputError: If the ViT's patches do not correspond one to one to those of the images.
    """
    call_counts = Counter(call.module for call in calls)
    last_calls = {call.module: call for call in calls}
    encoders: dict[str, Any] = dict(network.named_modules())
    encoders = {
        name: module
        for name, module in encoders.items()
        if ViT.supports_network(module) and call_counts[module.patch_embed]
    }
    pass_count = sum(call_counts[encoder.patch_embed] for encoder in encoders.values())
    if pass_count != 1:
        raise InputError(f"its forward pass runs a ViT {pass_count} times, not once")
    ((name, encoder),) = encoders.items()
    shape = last_calls[encoder.patch_embed].input_shape
    if (shape[0], *shape[2:]) != (batch_shape[0], *batch_shape[2:]):
        raise InputError(
            f"its forward pass changes the shape of the images from {tuple(batch_shape)} to {shape} before "
            "the ViT; use the ViT's size as the image size"
        )
    token_shape = last_calls[encoder.blocks[-1]].output_shape if call_counts[encoder.blocks[-1]] else ()
    if call_counts[encoder.norm] != 1 or last_calls[encoder.norm].output_shape != token_shape:
        raise InputError(
            "its forward pass does not apply the ViT's final norm once, to the last block's tokens"
        )
    return name
