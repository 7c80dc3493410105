"""A timm ViT with a lightweight decode head for semantic segmentation, and its backbone."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tta_methods.models.backbones.segmenter import Segmenter, resize_maps
from tta_methods.models.backbones.vit import ViT

HEAD_WIDTH = 64
UPSAMPLING_FACTOR = 4  # of the decode head, relative to the patch grid


class SegmentingViT(nn.Module):
    """Maps normalized images of any size to logits of the same size.

    Args:
        encoder: A timm ViT with `dynamic_img_size` and `dynamic_img_pad`.
        num_classes: The number of classes.
    """

    def __init__(self, encoder: Any, num_classes: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.num_classes = num_classes
        self.pretrained_cfg = encoder.pretrained_cfg
        self.decode_head = nn.Sequential(
            nn.ConvTranspose2d(encoder.embed_dim, HEAD_WIDTH, UPSAMPLING_FACTOR, UPSAMPLING_FACTOR),
            nn.GELU(),
            nn.Conv2d(HEAD_WIDTH, num_classes, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, shape `(batch_size, num_classes, height, width)`."""
        return self.decode_tokens(self.encoder.forward_features(images), images.shape[2:])

    def decode_tokens(self, sequence: Tensor, size: Sequence[int]) -> Tensor:
        """Return logits of height and width `size` from `sequence`, shape `(batch_size, n, width)`."""
        patch_embed = self.encoder.patch_embed
        grid = patch_embed.dynamic_feat_size(tuple(size))
        logits = self.decode_head(sequence[:, self.encoder.num_prefix_tokens :].mT.unflatten(2, grid))
        padded_size = [count * side for count, side in zip(grid, patch_embed.patch_size, strict=True)]
        return resize_maps(logits.contiguous(), padded_size)[..., : size[0], : size[1]]


class ViTSegmenter(Segmenter, ViT):
    """Wraps a `SegmentingViT`."""

    @staticmethod
    def can_bypass_forward(network: nn.Module) -> bool:
        """Return True: `probe_model` compares the logits of `network`, which has no other path."""
        return True

    @property
    def supports_patch_dropping(self) -> bool:
        """False: the decode head needs every patch."""
        return False

    @property
    def encoder(self) -> Any:
        """The timm model."""
        return self.network.encoder

    def _forward_head(self, sequence: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.decode_tokens(sequence, images.shape[2:]), sequence.mean(1)

    def _has_class_token_pooling(self) -> bool:
        return False
