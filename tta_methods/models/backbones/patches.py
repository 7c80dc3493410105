"""`PatchBackbone`: the interface of a backbone that supports patch masking and returns patch tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tta_methods.models.backbones.backbone import Backbone, BackboneOutput
from tta_methods.runtime.engine import is_reference_engine


@dataclass(frozen=True)
class View:
    """A batch of `images`, and an optional boolean patch `mask` of shape `(batch_size, num_patches)`."""

    images: Tensor
    mask: Tensor | None = None


@dataclass(frozen=True)
class PatchOutput(BackboneOutput):
    """A `BackboneOutput` with patch tokens.

    Attributes:
        tokens: The requested patch tokens after the final norm, shape `(batch_size, k, width)`. If all are
            requested, they are in row-major order.
        grid: The number of patch rows and columns.
    """

    tokens: Tensor
    grid: tuple[int, int]


class PatchBackbone(Backbone, ABC):
    """Base class of the backbones that represent an image as a grid of patch tokens."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The dimension of a patch token."""

    @property
    def mask_width(self) -> int:
        """The dimension of the embeddings that a mask token replaces."""
        return self.width

    @property
    @abstractmethod
    def patch_size(self) -> tuple[int, int]:
        """The height and width of a patch, in pixels."""

    @abstractmethod
    def get_patch_grid(self, images: Tensor) -> tuple[int, int]:
        """Return the patch rows and columns of `images`. An unsupported size raises `InputError`."""

    @abstractmethod
    def forward(
        self,
        images: Tensor,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
        *,
        tokens: Tensor | bool = True,
    ) -> PatchOutput:
        """Run the network.

        Args:
            images: Shape `(batch_size, channels, height, width)`, in [0, 1].
            mask: The patches to mask, as booleans of shape `(batch_size, num_patches)`.
            mask_token: Replaces masked embeddings before positions are added, shape `(mask_width,)`.
            tokens: The patch tokens to return: all, none, or indices of shape `(batch_size, k)`.

        Returns:
            The logits, the pooled feature and the requested tokens.
        """

    if TYPE_CHECKING:
        __call__ = forward

    def get_position_embeddings(self, images: Tensor) -> Tensor:
        """Return the absolute position embeddings for `images`, shaped as the patch embeddings, or 0."""
        return images.new_zeros(())

    @abstractmethod
    def get_first_mlp_output_layer(self) -> nn.Linear:
        """Return the output projection of the first block's MLP."""

    @abstractmethod
    def reduce_to_patches(self, values: Tensor, images: Tensor) -> Tensor:
        """Reduce `values`, one per token of the first block for `images`, to `(batch_size, num_patches)`."""

    def forward_views(
        self, views: Mapping[str, View], mask_token: Tensor, tokens: Tensor | bool = True
    ) -> dict[str, PatchOutput]:
        """Return each output of `views`, run as one batch with `forward`'s `mask_token` and `tokens`."""
        if is_reference_engine():
            return {
                name: self(view.images, view.mask, mask_token, tokens=tokens) for name, view in views.items()
            }
        images = torch.cat([view.images for view in views.values()])
        rows, columns = self.get_patch_grid(images)
        empty_mask = images.new_zeros(len(images) // len(views), rows * columns, dtype=torch.bool)
        mask = torch.cat([empty_mask if view.mask is None else view.mask for view in views.values()])
        tokens = tokens.repeat(len(views), 1) if isinstance(tokens, Tensor) else tokens
        output = self(images, mask, mask_token, tokens=tokens)
        return {name: output.get_chunk(index, len(views)) for index, name in enumerate(views)}


def get_token_indices(tokens: Tensor | bool, images: Tensor) -> Tensor | None:
    """Convert the `tokens` argument for `images` to indices of shape `(batch_size, k)`, or None for all."""
    if isinstance(tokens, Tensor):
        return tokens
    # `len(images)` would make the batch size static in an ONNX export.
    return None if tokens else images.new_zeros(images.shape[0], 0).long()


def register_output_transform(module: nn.Module, transform: Callable[[Any], Any]) -> RemovableHandle:
    """Apply `transform` to the output of `module` until the returned handle is removed."""
    return module.register_forward_hook(lambda _module, _inputs, output: transform(output))


def apply_mask(mask: Tensor | None, mask_token: Any, embeddings: Tensor) -> Tensor:
    """Return `embeddings`, shape `(batch_size, ..., width)`, with `mask_token` where `mask` is true."""
    if mask is None:
        return embeddings
    return torch.where(mask.reshape(*embeddings.shape[:-1], 1), mask_token, embeddings)
