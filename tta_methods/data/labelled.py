"""Images with one class label each."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from tta_methods.data.class_directories import encode_labels, label_images, list_images
from tta_methods.data.classes import match_classes
from tta_methods.data.images import ImageArray, ImageFiles, get_subset_slice
from tta_methods.data.segmentation_dataset import SegmentationDataset
from tta_methods.errors import InputError
from tta_methods.io.files import hash_values
from tta_methods.label_space import LabelSpace

DOWNLOADABLE_DATASETS = ("cifar10", "cifar100")


@dataclass(frozen=True)
class LabelledImages:
    """A sequence of lazily decoded images with class labels.

    Attributes:
        images: An implementation of `Images`.
        classes: The class names.
        labels: For each image, an index into `classes`.
        ordered: Whether `classes` are in the order of a model's outputs, as opposed to sorted by name.
        outputs: For each class, the model's output index. `match_label_space` sets it.
        class_aliases: Maps a class without images to the class as which its predictions are scored.
    """

    images: Any
    classes: Sequence[str]
    labels: Sequence[int]
    ordered: bool = False
    outputs: Sequence[int] = ()
    class_aliases: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_directory(cls, root: Path) -> "LabelledImages":
        """Return the images `root/<class>/<image>`, in a fixed shuffled order."""
        names = list_images(root)
        return cls(ImageFiles(root, names), *label_images(names))

    @classmethod
    def of_files(cls, root: Path, names: Sequence[str], classes: Sequence[str]) -> "LabelledImages":
        """Return the images at the paths `names` under `root`, in that order, labeled with `classes`."""
        if not names or len(names) != len(classes):
            raise InputError(
                f"A domain needs a class for each image, but has {len(classes)} for {len(names)}."
            )
        return cls(ImageFiles(root, list(map(str, names))), *encode_labels(list(map(str, classes))))

    @classmethod
    def from_name(cls, name: str, train: bool, cache_directory: Path) -> "LabelledImages":
        """Load class directories, or one of `DOWNLOADABLE_DATASETS` through torchvision.

        Args:
            name: The path of a directory, or the name of a data set.
            train: Whether to load the training split of a named data set, or else its test split.
            cache_directory: The directory to which a named data set is downloaded.

        Returns:
            The labeled images.
        """
        if name not in DOWNLOADABLE_DATASETS or Path(name).exists():
            return cls.from_directory(Path(name))
        from torchvision import datasets

        try:
            with FileLock(cache_directory / f"{name}.lock"):
                split = getattr(datasets, name.upper())(cache_directory, train=train, download=True)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Could not download {name} to {cache_directory}: {error}") from error
        return cls(ImageArray(split.data), split.classes, split.targets)

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> Image.Image:
        """Return the RGB image at `index`."""
        return self.images.read(index)

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        """Return a cheap hash of the images at `indices`, or of all images."""
        return self.images.compute_fingerprint(indices)

    def select_range(self, skip: int, count: int) -> "LabelledImages":
        """Return at most `count` images after the first `skip`. A `count` of -1 selects all of them."""
        labels = self.labels[get_subset_slice(skip, count, len(self))]
        return replace(self, images=self.images.select_range(skip, count), labels=labels)

    def select_shuffled_range(self, skip: int, count: int) -> "LabelledImages":
        """Return the images that `skip` and `count` select from a fixed shuffle, in their original order.

        Use it for files that are sorted by class, of which a contiguous range would cover few classes.
        """
        names = self.images.names
        shuffled = sorted(range(len(self)), key=lambda index: hash_values(names[index]))
        indices = sorted(shuffled[get_subset_slice(skip, count, len(self))])
        images = replace(self.images, names=[names[index] for index in indices])
        return replace(self, images=images, labels=[self.labels[index] for index in indices])

    def drop_classes(self, classes: Collection[str]) -> "LabelledImages":
        """Return the image files that are not in one of `classes`, in their original order."""
        indices = [index for index, label in enumerate(self.labels) if self.classes[label] not in classes]
        if not indices:
            raise InputError(f"{self.images.root} has no image of a class that the model predicts.")
        images = replace(self.images, names=[self.images.names[index] for index in indices])
        return LabelledImages(images, *encode_labels([self.classes[self.labels[index]] for index in indices]))

    def list_files(self) -> set[Path]:
        """Return the files that contain the images."""
        return self.images.list_files()

    def with_white_level(self, white_level: float | None) -> "LabelledImages":
        """Return a copy that decodes files of more than 8 bits per channel with `white_level`."""
        if not isinstance(self.images, ImageFiles):
            return self
        return replace(self, images=replace(self.images, white_level=white_level))

    def match_label_space(self, label_space: LabelSpace) -> "LabelledImages":
        """Return a copy whose `outputs` map the classes to the model's `label_space`."""
        return replace(self, outputs=match_classes(self.classes, label_space, self.ordered))

    def get_output_aliases(self) -> dict[int, int]:
        """Return `class_aliases` as output indices of the model."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return {
            self.outputs[indices[alias]]: self.outputs[indices[name]]
            for alias, name in self.class_aliases.items()
        }

    @cached_property
    def targets(self) -> list[int]:
        """Each image's label, as an output index of the model."""
        return np.array(self.outputs)[np.asarray(self.labels)].tolist()


LabelledData = LabelledImages | SegmentationDataset
