"""Images with one class label per pixel."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tta_methods.data.classes import match_classes
from tta_methods.data.decoding import open_image
from tta_methods.data.images import ImageFiles
from tta_methods.errors import InputError
from tta_methods.io.files import hash_values
from tta_methods.label_space import IGNORE_LABEL, LabelSpace

DEFAULT_IGNORE_INDEX = 255
MAX_CLASSES = 1024
UNKNOWN_LABEL = -1
NUM_LABEL_VALUES = 2**16


@dataclass(frozen=True)
class SegmentationDataset:
    """A sequence of lazily decoded images with label maps.

    Attributes:
        images: The image files.
        maps: The label map of each image.
        classes: The class names, or `None` if the classes are only numbered.
        ignore_index: The label of pixels that are not scored.
        raw_ids: If set, each class's value in a label map. All other values are ignored.
        outputs: For each class, the model's output index. `match_label_space` sets it.
    """

    images: ImageFiles
    maps: ImageFiles
    classes: Sequence[str] | None
    ignore_index: int = DEFAULT_IGNORE_INDEX
    raw_ids: Sequence[int] | None = None
    outputs: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.images.names)

    def read(self, index: int) -> Image.Image:
        """Return the RGB image at `index`."""
        return self.images.read(index)

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        """Return a cheap hash of the images and label maps at `indices`, or of all of them."""
        indices = None if indices is None else list(indices)
        return hash_values(
            self.images.compute_fingerprint(indices),
            self.maps.compute_fingerprint(indices),
            self.ignore_index,
        )

    def select_range(self, skip: int, count: int) -> "SegmentationDataset":
        """Return at most `count` samples after the first `skip`. A `count` of -1 selects all of them."""
        return replace(
            self, images=self.images.select_range(skip, count), maps=self.maps.select_range(skip, count)
        )

    def list_files(self) -> set[Path]:
        """Return the image files and the label map files."""
        return self.images.list_files() | self.maps.list_files()

    def with_white_level(self, white_level: float | None) -> "SegmentationDataset":
        """Return a copy that decodes images of more than 8 bits per channel with `white_level`."""
        return replace(self, images=replace(self.images, white_level=white_level))

    def match_label_space(self, label_space: LabelSpace) -> "SegmentationDataset":
        """Return a copy whose `outputs` map the classes to `label_space`, by index if they have no names."""
        names = list(self.classes or ())
        ignore_index = self.ignore_index
        if not names:
            outputs = list(range(label_space.num_classes))
            if label_space.reduce_labels:
                outputs.insert(0, IGNORE_LABEL)
        elif (
            label_space.class_names
            and ignore_index < len(names)
            and names[ignore_index] not in label_space.class_names
        ):
            # The model needs no output for the ignored class, such as "void".
            outputs = match_classes(names[:ignore_index] + names[ignore_index + 1 :], label_space)
            outputs.insert(ignore_index, IGNORE_LABEL)
        else:
            outputs = match_classes(names, label_space, ordered=True)
        dataset = replace(self, outputs=outputs)
        dataset.read_map(0)  # fails early if `ignore_index` is wrong
        return dataset

    @property
    def targets(self) -> list[int]:
        """The class mapping, which represents the labels in a hash."""
        return list(self.outputs)

    @property
    def unscored_outputs(self) -> list[int]:
        """The model's output index for the ignored label, as a list of zero or one elements."""
        return [output for output in self.outputs[self.ignore_index : self.ignore_index + 1] if output >= 0]

    def count_classes(self) -> int:
        """Return the number of classes. Without class names, this reads every label map."""
        if self.classes:
            return len(self.classes)
        return 1 + max(max(values - {self.ignore_index}, default=0) for values in self.read_unique_values())

    def read_unique_values(self) -> Iterator[set[int]]:
        """Yield the set of stored values of each label map."""
        for index in range(len(self)):
            yield set(np.unique(self._read_raw_map(index)).tolist())

    def read_map(self, index: int) -> np.ndarray:
        """Return the label map at `index`, shape `(height, width)`, as output indices or `IGNORE_LABEL`."""
        values = self._read_raw_map(index)
        lookup_table = np.full(NUM_LABEL_VALUES, IGNORE_LABEL if self.raw_ids else UNKNOWN_LABEL, np.int16)
        lookup_table[list(self.raw_ids or range(len(self.outputs)))] = self.outputs
        lookup_table[self.ignore_index] = IGNORE_LABEL
        labels = lookup_table[values]
        unknown_values = values[labels == UNKNOWN_LABEL]
        if unknown_values.size:
            raise InputError(
                f"{self._get_map_path(index)} holds the label {unknown_values[0]}, but the classes end at "
                f"{len(self.outputs) - 1}. If it marks unlabeled pixels, set it as the ignore index "
                "(CORRUPTION.IGNORE_INDEX, or --ignore-index)."
            )
        return labels

    def _read_raw_map(self, index: int) -> np.ndarray:
        path = self._get_map_path(index)
        with open_image(path) as file:
            values = np.asarray(ImageOps.exif_transpose(file))
            is_color_band = [band != "A" for band in file.getbands()]
        if values.ndim == 3:  # image editors save grayscale as RGB
            if (values[..., is_color_band] != values[..., :1]).any():
                raise InputError(f"{path} is in color. A label map must store each pixel's class index.")
            values = values[..., 0]
        integers = values.astype(np.uint16)
        if not np.array_equal(integers, values):
            raise InputError(f"{path} contains values that are not integers from 0 to 65,535.")
        return integers

    def _get_map_path(self, index: int) -> Path:
        return self.maps.root / self.maps.names[index]


def validate_not_binary_masks(datasets: Sequence[SegmentationDataset]) -> None:
    """Raise `InputError` if the label maps of `datasets` contain only 0 and the ignore index.

    Binary masks of 0 and 255 would lose their foreground class. Other data usually passes at its first map.
    """
    ignore_index = datasets[0].ignore_index
    all_values: set[int] = set()
    for dataset in datasets:
        for values in dataset.read_unique_values():
            all_values |= values
            if all_values - {0, ignore_index}:
                return
    if len(all_values) == 2:
        raise InputError(
            f"The maps in {datasets[0].maps.root} hold only 0 and {ignore_index}, and {ignore_index} is the "
            "ignore index. If it marks the second class, convert the maps to 0 and 1."
        )


def resize_label_map(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return the 2D `labels` at `size` (height, width), by nearest-neighbor interpolation."""
    image = Image.fromarray(labels.astype(np.int32))
    return np.array(image.resize((size[1], size[0]), Image.Resampling.NEAREST))
