"""The backbone for SegFormer (Xie et al., 2021), as implemented in `transformers`.

A patch is one position of the third stage, which has the most blocks and a stride of 16 pixels. Its token is
that stage's output. Masking a patch replaces the 4 × 4 first-stage embeddings that it covers.
"""

import math
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import capture_outputs, expand_binary_logits
from tta_methods.models.backbones.blocks import gather_tokens
from tta_methods.models.backbones.outputs import get_output_tensor
from tta_methods.models.backbones.patches import (
    PatchOutput,
    apply_mask,
    get_token_indices,
    register_output_transform,
)
from tta_methods.models.backbones.segmenter import Segmenter, resize_maps
from tta_methods.runtime.engine import is_reference_engine

TOKEN_STAGE = 2


class SegFormer(Segmenter):
    """Wraps a `SegformerForSemanticSegmentation`.

    Args:
        *args: The arguments of `Backbone`.
        calls_network: Whether to call the network's own `forward` instead of the fast decode head.
    """

    def __init__(self, *args: Any, calls_network: bool = False) -> None:
        super().__init__(*args)
        self.calls_network = calls_network

    @staticmethod
    def supports_network(network: nn.Module) -> bool:
        """Return whether `network` is a SegFormer, without importing `transformers`."""
        return any(cls.__name__ == "SegformerForSemanticSegmentation" for cls in type(network).__mro__)

    @property
    def width(self) -> int:
        """The hidden size of the token stage."""
        return self.network.config.hidden_sizes[TOKEN_STAGE]

    @property
    def mask_width(self) -> int:
        """The hidden size of the first stage."""
        return self.network.config.hidden_sizes[0]

    @property
    def patch_size(self) -> tuple[int, int]:
        """The vertical and horizontal stride of the token stage, in pixels."""
        return self._strides[TOKEN_STAGE], self._strides[TOKEN_STAGE]

    def get_patch_grid(self, images: Tensor) -> tuple[int, int]:
        """Return the patch rows and columns of `images`. Too small a size raises `InputError`."""
        min_side = max(map(mul, self._strides, self.network.config.sr_ratios))
        if min(images.shape[2:]) < min_side:
            raise InputError(
                f"This SegFormer needs at least {min_side} pixels per side, at every scale, but got "
                f"{images.shape[3]}x{images.shape[2]}."
            )
        return self._get_stage_grid(images, TOKEN_STAGE)

    def forward(
        self,
        images: Tensor,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
        *,
        tokens: Tensor | bool = True,
    ) -> PatchOutput:
        """See `PatchBackbone.forward` for `images`, `mask`, `mask_token`, `tokens` and the return value."""
        grid = self.get_patch_grid(images)
        stages = self.network.segformer.stages
        features = self.normalize_images(images)
        transform = partial(self._mask_embeddings, mask, mask_token, grid)
        with (
            nullcontext()
            if mask is None
            else register_output_transform(stages[0].patch_embeddings, transform),
            self.runtime.autocast(),
            capture_outputs(stages) as maps,
        ):
            if self.calls_network or is_reference_engine():
                logits = get_output_tensor(self.network(features))
            else:
                for stage in stages:
                    features = stage(features)
                logits = self._decode_maps(maps)
        patch_tokens = gather_tokens(maps[TOKEN_STAGE].flatten(2).mT, get_token_indices(tokens, images))
        logits = resize_maps(expand_binary_logits(logits.float()).contiguous(), images.shape[2:])
        return PatchOutput(logits, maps[-1].float().mean((2, 3)), patch_tokens.float(), grid)

    if TYPE_CHECKING:
        __call__ = forward

    def _decode_maps(self, maps: list[Tensor]) -> Tensor:
        """The head projects, upsamples, concatenates and fuses. All are linear, so upsampling can be last."""
        head = self.network.decode_head
        fused = torch.zeros((), device=maps[0].device)
        fuse_weights = head.linear_fuse.weight.flatten(1).chunk(len(maps), dim=1)[::-1]
        for features, projection, fuse_weight in zip(
            maps, head.linear_projections, fuse_weights, strict=True
        ):
            weight = fuse_weight @ projection.proj.weight
            bias = fuse_weight @ projection.proj.bias
            projected = F.linear(features.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
            fused = fused + resize_maps(projected, maps[0].shape[2:])
        return head.classifier(head.dropout(head.activation(head.batch_norm(fused))))

    def _mask_embeddings(
        self, mask: Any, mask_token: Tensor | None, grid: tuple[int, int], output: tuple
    ) -> tuple:
        embeddings, height, width = output
        ratio = self._stride_ratio
        mask = mask.view(-1, grid[0], 1, grid[1], 1).expand(-1, -1, ratio, -1, ratio).flatten(3).flatten(1, 2)
        return apply_mask(mask[:, :height, :width], mask_token, embeddings), height, width

    def get_first_mlp_output_layer(self) -> nn.Linear:
        """Return the output projection of the first block's MLP."""
        return self.network.segformer.stages[0].blocks[0].mlp.fc2

    def reduce_to_patches(self, values: Tensor, images: Tensor) -> Tensor:
        """Average the first-stage `values` for `images` over each patch, to `(batch_size, num_patches)`."""
        values = values.unflatten(1, self._get_stage_grid(images, 0))
        return F.avg_pool2d(values, self._stride_ratio, ceil_mode=True).flatten(1)

    @property
    def _strides(self) -> list[int]:
        """The cumulative stride of each stage, in pixels."""
        return list(accumulate(self.network.config.strides, mul))

    @property
    def _stride_ratio(self) -> int:
        """The number of first-stage positions along one side of a patch."""
        return self._strides[TOKEN_STAGE] // self._strides[0]

    def _get_stage_grid(self, images: Tensor, stage_index: int) -> tuple[int, int]:
        stride = self._strides[stage_index]
        return math.ceil(images.shape[2] / stride), math.ceil(images.shape[3] / stride)
