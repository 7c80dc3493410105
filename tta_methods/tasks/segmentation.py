"""Semantic segmentation: one class per pixel."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tta_methods.data.classes import get_display_names
from tta_methods.data.images import stretch_image
from tta_methods.data.segment_samples import SegmentSamples
from tta_methods.data.segmentation_dataset import (
    MAX_CLASSES,
    SegmentationDataset,
    resize_label_map,
    validate_not_binary_masks,
)
from tta_methods.data.segmentation_layouts import load_clean_split
from tta_methods.errors import InputError
from tta_methods.models.metadata import ModelMetadata
from tta_methods.ops.augment import augment_segmentation_batch
from tta_methods.runtime.generator import Generator
from tta_methods.tasks.scores import Scores
from tta_methods.tasks.segmentation_scores import SegmentationScores
from tta_methods.tasks.task import TASKS, Task


@TASKS.register("segmentation")
class Segmentation(Task):
    """Scored by the mean intersection over union."""

    metric = "mIoU"
    higher_is_better = True
    is_dense = True
    label_description = "label maps"
    custom_dataset_name = "label_maps"
    benchmark_batch_size = 1
    deployment_batch_size = 1

    @staticmethod
    def preprocess_image(image: Image.Image, metadata: ModelMetadata) -> Image.Image | np.ndarray:
        return metadata.transform(image) if metadata.transform else stretch_image(image, metadata.image_size)

    @staticmethod
    def create_scores(
        segment_samples: Sequence[SegmentSamples], metadata: ModelMetadata, device: torch.device
    ) -> Scores:
        return SegmentationScores(
            segment_samples, device, metadata.label_space.num_classes, metadata.image_size
        )

    @staticmethod
    def format_csv_cells(mean_error: float, domain_errors: Mapping[str, float]) -> dict[str, Any]:
        # The prefix prevents a user's domain name from colliding with another column or starting a formula.
        return {f"miou_{name}": 100 - error for name, error in domain_errors.items()} | {
            "miou": 100 - mean_error
        }

    @staticmethod
    def get_protocol_fields(metadata: ModelMetadata) -> dict[str, Any]:
        return {"classes": get_display_names(metadata.label_space)}

    @staticmethod
    def load_data(
        name: str, train: bool, cache_directory: Path, ignore_index: int
    ) -> SegmentationDataset | None:
        if dataset := load_clean_split(Path(name), "train" if train else "val", ignore_index):
            validate_not_binary_masks([dataset])
        return dataset

    @staticmethod
    def count_classes(data: SegmentationDataset) -> int:
        count = data.count_classes()
        if not 2 <= count <= MAX_CLASSES:
            raise InputError(
                f"Training takes 2 to {MAX_CLASSES} classes, numbered from 0, but these label maps have "
                f"{count} once the label {data.ignore_index} is ignored."
            )
        return count

    @staticmethod
    def get_targets(data: SegmentationDataset, indices: Sequence[int], metadata: ModelMetadata) -> Tensor:
        return torch.from_numpy(
            np.stack([resize_label_map(data.read_map(i), metadata.image_size) for i in indices])
        ).long()

    @staticmethod
    def augment_batch(
        images: Tensor, targets: Tensor, generator: Generator, shift: float
    ) -> tuple[Tensor, Tensor]:
        return augment_segmentation_batch(images, targets, generator, shift)
