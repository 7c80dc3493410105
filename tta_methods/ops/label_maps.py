"""Conversion of a map of logits to a label map of another size."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tta_methods.models.backbones.segmenter import resize_maps

# A strip of rows fits the CPU cache. Resizing 150 classes to a 12-megapixel image at once would take 7 GB.
VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}


def compute_label_map(logits: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Resize `logits`, shape `(C, h, w)`, to `size` and take each pixel's maximum.

    Returns:
        The top probabilities (NaN where a logit is not finite) and their classes, each of shape `size`.
    """
    (height, width) = size
    num_classes = len(logits)
    confidences = logits.new_empty(height, width)
    classes = logits.new_empty(height, width, dtype=torch.long)
    class_indices = torch.arange(num_classes, device=logits.device, dtype=logits.dtype)[:, None]
    rows_per_strip = max(1, VALUES_AT_ONCE[logits.device.type] // (num_classes * width))
    for start in range(0, height, rows_per_strip):
        rows = slice(start, min(height, start + rows_per_strip))
        strip = _resize_rows(logits, size, rows)
        strip -= strip.amax(1, keepdim=True)
        # Adding `num_classes` to all but the maximum makes `amin` an argmax; `argmax` itself is far slower.
        classes[rows] = torch.sub(class_indices, strip.sign(), alpha=num_classes).amin(1)
        confidences[rows] = 1 / strip.mul_(math.log2(math.e)).exp2_().sum(1)
    return confidences, classes


def _resize_rows(maps: Tensor, size: Sequence[int], rows: slice) -> Tensor:
    """Return `rows` of the result of `resize_maps`, shape `(rows, C, W)`."""
    width = size[1]
    input_height = maps.shape[1]
    scale = maps.shape[1] / size[0]
    start = max(0, int(rows.start * scale) - 1)
    end = min(input_height, int(rows.stop * scale) + 2)
    widened = resize_maps(maps[None, :, start:end], (end - start, width))[0].transpose(0, 1)
    centers = torch.arange(rows.start, rows.stop, device=maps.device, dtype=torch.float64) + 0.5
    positions = (centers * scale - 0.5).clamp(0, input_height - 1) - start
    above, below = (
        widened.index_select(0, indices.long()) for indices in (positions.floor(), positions.ceil())
    )
    return above.lerp_(below, positions.frac().to(maps.dtype)[:, None, None])
