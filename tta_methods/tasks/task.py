"""The interface of a task, and the registry of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tta_methods.data.labelled import LabelledData
from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.errors import InputError
from tta_methods.models.metadata import ModelMetadata
from tta_methods.plugins import Registry
from tta_methods.runtime.generator import Generator
from tta_methods.tasks.scores import Scores


class Task(ABC):
    """Base class for a prediction task. Tasks have no state, and are used as classes.

    Attributes:
        name: The name in the registry, in results and in a model's metadata.
        metric: The name of the main metric.
        higher_is_better: Whether `metric` is 100 − error. Results are always ranked by error.
        is_dense: Whether each pixel has a label. Then images are not cropped, and have no single class.
        label_description: The kind of labels, as a noun phrase for error messages.
        custom_dataset_name: The data set that reads a user's files.
        benchmark_batch_size: The default batch size of `tta-bench run`.
        deployment_batch_size: The default batch size of `tta-bench adapt`.
    """

    name: ClassVar[str]
    metric: ClassVar[str]
    higher_is_better: ClassVar[bool] = False
    is_dense: ClassVar[bool] = False
    label_description: ClassVar[str]
    custom_dataset_name: ClassVar[str]
    benchmark_batch_size: ClassVar[int]
    deployment_batch_size: ClassVar[int]

    @classmethod
    def get_metric_title(cls) -> str:
        """Return `metric`, capitalized for a column title."""
        return cls.metric.capitalize() if cls.metric.islower() else cls.metric

    @classmethod
    def convert_to_score(cls, error: Any) -> Any:
        """Return the value of `metric` that corresponds to `error`, a number or an array in percent."""
        return 100 - error if cls.higher_is_better else error

    @staticmethod
    @abstractmethod
    def preprocess_image(image: Image.Image, metadata: ModelMetadata) -> Image.Image | np.ndarray:
        """Return the clean `image` at the input size that the model's `metadata` specifies."""

    @staticmethod
    @abstractmethod
    def create_scores(
        segment_samples: Sequence[SegmentSamples], metadata: ModelMetadata, device: torch.device
    ) -> Scores:
        """Return an empty accumulator on `device` for `segment_samples`, given the model's `metadata`."""

    @staticmethod
    @abstractmethod
    def format_csv_cells(mean_error: float, domain_errors: Mapping[str, float]) -> dict[str, Any]:
        """Return the CSV cells of `domain_errors` and, last, of `mean_error`, by column name."""

    @staticmethod
    def get_protocol_fields(metadata: ModelMetadata) -> dict[str, Any]:
        """Return the fields that this task adds to a result's protocol, given the model's `metadata`."""
        return {}

    @staticmethod
    @abstractmethod
    def load_data(name: str, train: bool, cache_directory: Path, ignore_index: int) -> LabelledData | None:
        """Return clean labeled images, or None if `name` does not have this task's layout.

        Args:
            name: A directory, or the name of a published data set.
            train: Whether to load the training split of a published data set.
            cache_directory: Where downloads are stored.
            ignore_index: The value of unlabeled pixels in label maps.
        """

    @staticmethod
    @abstractmethod
    def count_classes(data: Any) -> int:
        """Return the number of classes in `data`. Raise `InputError` if a model cannot be fitted on it."""

    @staticmethod
    @abstractmethod
    def get_targets(data: Any, indices: Sequence[int], metadata: ModelMetadata) -> Tensor:
        """Return the labels of `data` at `indices`: shape (B,), or (B, H, W) at `metadata.image_size`."""

    @staticmethod
    @abstractmethod
    def augment_batch(
        images: Tensor, targets: Tensor, generator: Generator, shift: float
    ) -> tuple[Tensor, Tensor]:
        """Return a randomly augmented training batch, as images and targets.

        Args:
            images: Shape (B, 3, H, W).
            targets: As `get_targets` returns them.
            generator: The source of randomness.
            shift: The largest translation, as a fraction of the image size.
        """


TASKS: Registry[Task] = Registry("task", "tta_methods.tasks", "tta_methods.tasks")


def load_labelled_data(
    name: str, train: bool, cache_directory: Path, ignore_index: int, white_level: float | None
) -> tuple[type[Task], LabelledData]:
    """Load clean labeled images with the first task that recognizes their layout.

    `name`, `train`, `cache_directory` and `ignore_index` are passed to `Task.load_data`. `white_level` is the
    pixel value that maps to white in images of more than 8 bits.

    Returns:
        The task and the data.
    """
    # Classification comes last, because any directory of directories matches its layout.
    for task in sorted(TASKS.list_classes(), key=lambda task: not task.is_dense):
        if data := task.load_data(name, train, cache_directory, ignore_index):
            return task, data.with_white_level(white_level)
    raise InputError(f"{name} holds no labelled images.")
