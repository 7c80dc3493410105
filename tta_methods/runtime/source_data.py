"""Labelled source images, for the methods that use them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tta_methods.errors import InputError
from tta_methods.label_space import IGNORE_LABEL
from tta_methods.runtime.generator import Generator


@dataclass(frozen=True)
class SourceData:
    """The argument of `TTAMethod.learn_from_source`.

    Attributes:
        pairs: A sequence or map-style data set of (CHW image in [0, 1], label or label map).
        classes: The number of the model's outputs.
        batch_size: The size of the batches.
        seed: The seed of the shuffle.
        device: The device of the batches.
        segments: Whether the labels are label maps.
    """

    pairs: Any
    classes: int
    batch_size: int
    seed: int
    device: torch.device
    segments: bool = False

    def __post_init__(self) -> None:
        if not (hasattr(self.pairs, "__getitem__") and hasattr(self.pairs, "__len__") and len(self.pairs)):
            raise InputError("source must be a list or a data set of (image, label) pairs, and not be empty.")

    def __len__(self) -> int:
        return len(self.pairs)

    def batches(self, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `(images, labels)` batches from one shuffled pass over at most `limit` images."""
        order = Generator(self.seed).uniform(len(self)).argsort(stable=True)[:limit].tolist()
        for start in range(0, len(order), self.batch_size):
            pairs = [self.pairs[index] for index in order[start : start + self.batch_size]]
            images = torch.stack([pair[0] for pair in pairs]).float()
            if images.ndim != 4 or not ((images >= 0) & (images <= 1)).all():
                raise InputError("Each source image must be a channels × height × width tensor in [0, 1].")
            labels = torch.stack([torch.as_tensor(pair[1]).long().squeeze() for pair in pairs])
            if labels.shape[1:] != (images.shape[2:] if self.segments else ()):
                raise InputError("A source label must be a number or, to segment, a map of its image's size.")
            if not ((labels >= 0) & (labels < self.classes) | (labels == IGNORE_LABEL) & self.segments).all():
                raise InputError(f"Source labels must be the model's outputs, from 0 to {self.classes - 1}.")
            yield images.to(self.device), labels.to(self.device)
