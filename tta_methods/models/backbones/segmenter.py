"""`Segmenter`: the base class of semantic segmentation backbones."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from tta_methods.models.backbones.patches import PatchBackbone


class Segmenter(PatchBackbone):
    """A backbone whose logits have shape `(batch_size, num_classes, height, width)`."""

    segments = True

    def use_batch_statistics(self) -> None:
        """Do nothing: every published segmentation recipe uses the source statistics."""


def resize_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Return `maps`, shape `(batch_size, channels, height, width)`, resized bilinearly to `size`."""
    return maps if tuple(maps.shape[2:]) == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")
