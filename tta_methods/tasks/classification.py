"""Image classification: one class per image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tta_methods.data.corruptions.imagenet_c import GENERATED_CORRUPTIONS
from tta_methods.data.labelled import LabelledImages
from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.models.metadata import ModelMetadata
from tta_methods.models.preprocessing import preprocess_image
from tta_methods.ops.augment import random_shift
from tta_methods.runtime.generator import Generator
from tta_methods.tasks.scores import ClassificationScores, Scores
from tta_methods.tasks.task import TASKS, Task

SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


@TASKS.register("classification")
class Classification(Task):
    """Scored by the top-1 error."""

    metric = "error"
    label_description = "class labels"
    custom_dataset_name = "folder"
    benchmark_batch_size = 64
    deployment_batch_size = 8

    @staticmethod
    def preprocess_image(image: Image.Image, metadata: ModelMetadata) -> Image.Image | np.ndarray:
        return preprocess_image(image, metadata)

    @staticmethod
    def create_scores(
        segment_samples: Sequence[SegmentSamples], metadata: ModelMetadata, device: torch.device
    ) -> Scores:
        return ClassificationScores(segment_samples, device, metadata.label_space.num_classes)

    @staticmethod
    def format_csv_cells(mean_error: float, domain_errors: Mapping[str, float]) -> dict[str, Any]:
        # The prefix prevents a user's domain name from colliding with another column or starting a formula.
        natural = {
            f"error_{name}": error
            for name, error in domain_errors.items()
            if name not in GENERATED_CORRUPTIONS
        }
        return (
            {name: domain_errors.get(name) for name in GENERATED_CORRUPTIONS} | natural | {"mean": mean_error}
        )

    @staticmethod
    def load_data(name: str, train: bool, cache_directory: Path, ignore_index: int) -> LabelledImages:
        return LabelledImages.from_name(name, train, cache_directory)

    @staticmethod
    def count_classes(data: LabelledImages) -> int:
        if len(data.classes) < 2:
            raise InputError(
                f"Training requires at least two classes, but the data has only {data.classes[0]!r}."
            )
        if {name.lower() for name in data.classes} <= SPLIT_NAMES:
            raise InputError(
                f"{format_truncated_list(data.classes)} look like splits, not classes. "
                "Pass the directory of the training split."
            )
        return len(data.classes)

    @staticmethod
    def get_targets(data: LabelledImages, indices: Sequence[int], metadata: ModelMetadata) -> Tensor:
        return torch.tensor([data.targets[index] for index in indices])

    @staticmethod
    def augment_batch(
        images: Tensor, targets: Tensor, generator: Generator, shift: float
    ) -> tuple[Tensor, Tensor]:
        return random_shift(images, generator, shift), targets
