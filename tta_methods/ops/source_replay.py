"""A replay buffer of labeled source images."""

import torch
from torch import Tensor

from tta_methods.runtime.generator import Generator
from tta_methods.runtime.source_data import SourceData


class SourceReplayBuffer:
    """Source images as uint8 on the device. It is constant, so it is no part of a method's state.

    Args:
        source: The labeled source images.
        max_images: The number of images to store, from the start of their shuffled order.
    """

    def __init__(self, source: SourceData, max_images: int) -> None:
        batches = [((255 * images).round().byte(), labels) for images, labels in source.batches(max_images)]
        self.pixels, self.labels = map(torch.cat, zip(*batches, strict=True))

    def sample_batch(self, batch_size: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return `batch_size` images in [0, 1] and their labels, drawn with replacement by `generator`."""
        indices = (generator.uniform(batch_size).double() * len(self.labels)).long()
        return self.pixels[indices] / 255, self.labels[indices]
