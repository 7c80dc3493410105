"""Multi-scale and flipped inference for segmentation models."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.backbones.segmenter import resize_maps

PUBLISHED_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)
NEAR_SCALES = (0.75, 1.0, 1.25)
WINDOW_SIZE = 1024
WINDOW_STRIDE = 768


@torch.no_grad()
def forward_multi_scale(
    model: Backbone,
    images: Tensor,
    scales: Sequence[float],
    transform: Callable[[Tensor], Tensor] = lambda view: view,
) -> Tensor:
    """Return the logits at each scale, unflipped and flipped, aligned with the input's pixels.

    Args:
        model: A segmentation model.
        images: Shape `(B, 3, H, W)`.
        scales: The scale factors. Scale 1 is always included, and comes first.
        transform: Applied to each resized batch before it is flipped.

    Returns:
        Shape `(views, B, C, H, W)`.
    """
    size = images.shape[2:]
    outputs = []
    for scale in dict.fromkeys((1, *scales)):
        view = transform(resize_maps(images, [max(1, round(scale * side)) for side in size]))
        unflipped, flipped = resize_maps(
            forward_sliding_windows(model, torch.cat([view, view.flip(3)])), size
        ).chunk(2)
        outputs += [unflipped, flipped.flip(3)]
    return torch.stack(outputs)


def average_view_probabilities(views: Tensor) -> Tensor:
    """Return the log of the mean probabilities of `views`, logits of shape `(views, B, C, H, W)`."""
    return views.softmax(2).mean(0).clamp(min=torch.finfo(views.dtype).tiny).log()


def forward_sliding_windows(model: Backbone, images: Tensor) -> Tensor:
    """Return `model`'s logits for `images`, averaged over windows if a side exceeds `WINDOW_SIZE`."""
    windows = list(product(*map(_list_window_slices, images.shape[2:])))
    if len(windows) == 1:
        return model.logits(images)
    total = images.new_zeros(len(images), model.num_classes, *images.shape[2:])
    count = images.new_zeros(images.shape[2:])
    for rows, columns in windows:
        total[..., rows, columns] += model.logits(images[..., rows, columns])
        count[rows, columns] += 1
    return total / count


def _list_window_slices(side: int) -> list[slice]:
    """The last window is shifted back to end at the border."""
    last_start = max(side - WINDOW_SIZE, 0)
    starts = [
        min(index * WINDOW_STRIDE, last_start) for index in range(math.ceil(last_start / WINDOW_STRIDE) + 1)
    ]
    return [slice(start, start + WINDOW_SIZE) for start in starts]
