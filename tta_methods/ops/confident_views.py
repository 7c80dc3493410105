"""Random crops of one image, ranked by the entropy of their predictions."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tta_methods.models.backbones.backbone import Backbone, BackboneOutput
from tta_methods.ops.losses import entropy
from tta_methods.runtime.generator import Generator
from tta_methods.settings import Count, Settings, setting

MIN_CROP_AREA = 0.08
MAX_CROP_ASPECT = 4 / 3
CROP_ATTEMPT_COUNT = 10
SelectionFraction = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class ViewSettings(Settings):
    """Settings of the methods that predict from an image's most confident views."""

    views: Count = setting(64, "Number of views per image, the image itself included.")
    selection_p: SelectionFraction = setting(0.1, "Fraction of the views to keep, lowest entropy first.")

    @property
    def confident_view_count(self) -> int:
        """The number of views that `selection_p` selects; at least 1."""
        return max(1, int(self.views * self.selection_p))

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"selection_p": min(1, self.selection_p * factor)}


def sample_views(image: Tensor, generator: Generator, view_count: int) -> Tensor:
    """Return `image`, shape `(C, H, W)`, and `view_count - 1` random resized crops, half of them flipped.

    As in torchvision's `RandomResizedCrop`, a crop takes the first of ten sizes that fits. `generator`
    draws them.
    """
    crop_count = view_count - 1
    if not crop_count:
        return image[None]
    area_samples, aspect_samples = generator.uniform(2, crop_count, CROP_ATTEMPT_COUNT)
    areas = MIN_CROP_AREA + (1 - MIN_CROP_AREA) * area_samples
    aspects = MAX_CROP_ASPECT ** (2 * aspect_samples - 1)
    candidates = torch.stack([areas * aspects, areas / aspects], dim=2).sqrt()
    first_fit = (candidates <= 1).all(2).byte().argmax(1)
    sizes = candidates.take_along_dim(first_fit.view(-1, 1, 1), dim=1)[:, 0].clamp(max=1)
    offsets = generator.uniform(crop_count, 2, low=-1) * (1 - sizes)
    sizes[:, 0] *= generator.uniform(crop_count, low=-1).sign()
    matrices = torch.cat([sizes.diag_embed(), offsets[..., None]], dim=2)
    images = image.expand(crop_count, -1, -1, -1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return torch.cat([image[None], F.grid_sample(images, grid, padding_mode="border", align_corners=False)])


@torch.no_grad()
def forward_random_crops(
    model: Backbone, image: Tensor, generator: Generator, view_count: int
) -> BackboneOutput:
    """Return the output of `model` for `sample_views(image, generator, view_count)`."""
    return model(sample_views(image, generator, view_count), tokens=False)


def rank_by_entropy(logits: Tensor) -> Tensor:
    """Return the row indices of `logits`, shape `(N, C)`, in ascending order of entropy."""
    return entropy(logits).argsort(stable=True)


def compute_ranked_logits(model: Backbone, image: Tensor, generator: Generator, view_count: int) -> Tensor:
    """Return the logits of `forward_random_crops(model, image, generator, view_count)`, by entropy."""
    logits = forward_random_crops(model, image, generator, view_count).logits
    return logits[rank_by_entropy(logits)]
