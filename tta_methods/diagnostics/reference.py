"""Images from the conditions of training: their sample, labels and source statistics."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tta_methods.diagnostics.cache_keys import hash_frames
from tta_methods.diagnostics.check_result import ReferencePredictions
from tta_methods.diagnostics.labels import Labels, read_labels
from tta_methods.diagnostics.prediction_cache import Features, PredictionCache
from tta_methods.diagnostics.recording import SourceOutput, build_source_cache
from tta_methods.errors import InputError
from tta_methods.inference.calibration import calibrate_predictor
from tta_methods.inference.frames import DirectoryFrames
from tta_methods.inference.predictor import Predictor
from tta_methods.io.files import hash_to_int64, hash_values
from tta_methods.label_space import LabelSpace
from tta_methods.models.backbones.backbone import BackboneOutput
from tta_methods.models.source_statistics import SourceStatistics

MIN_REFERENCE_IMAGES = 20
MAX_REFERENCE_IMAGES = 500
STATISTICS_IMAGES_PER_CLASS = 20
MIN_IMBALANCE_RATIO = 3  # of the largest class to the smallest


class Reference:
    """A directory of reference images, of which a fixed random sample is read.

    Args:
        path: The directory.
        option: The option that named it, for error messages.
    """

    def __init__(self, path: Path, option: str) -> None:
        if not path.is_dir():
            raise InputError(f"There is no directory of reference images at {path}.")
        self._frames = DirectoryFrames(path)
        if (image_count := self._frames.frame_count) < MIN_REFERENCE_IMAGES:
            raise InputError(
                f"{option} requires at least {MIN_REFERENCE_IMAGES} images; {path} has {image_count}."
            )
        self._names = sorted(self._frames.names, key=hash_to_int64)
        directory_count = len({name.partition("/")[0] for name in self._names if "/" in name})
        self._statistics_image_count = max(
            MAX_REFERENCE_IMAGES, STATISTICS_IMAGES_PER_CLASS * directory_count
        )

    def get_frames(self, image_count: int = MAX_REFERENCE_IMAGES) -> DirectoryFrames:
        """Return a sample of at most `image_count` images."""
        frames = copy(self._frames)
        frames.set_names(self._names[:image_count])
        return frames

    @cached_property
    def content_hash(self) -> str:
        """The hash of all names, and of the content of the images that are read."""
        return hash_values(self._names, hash_frames(self.get_frames(self._statistics_image_count)))

    def read_labels(self, label_space: LabelSpace) -> Labels:
        """Return each image's class in `label_space`, or raise `InputError` if its directory names none."""
        return read_labels(self._frames.path, self._frames, label_space, None)

    def compute_statistics(
        self, source: Predictor, labels: Labels
    ) -> tuple[SourceStatistics, PredictionCache | None]:
        """Run the `source` predictor on the sample, once for both results.

        Returns:
            The statistics, with the class prior of all `labels`; and the outputs for the images of
            `get_frames`, or `None` for a segmenter, whose statistics need no forward pass.
        """
        frames = self.get_frames()
        outputs: dict[str, SourceOutput] = {}

        def record_outputs(names: Sequence[str], images: Tensor, output: BackboneOutput) -> None:
            if rows := [row for row, name in enumerate(names) if name in frames]:
                logits, features = SourceOutput.from_forward(images, output)
                for row in rows:
                    row_features = Features(*(array[[row]] for array in features))
                    outputs[names[row]] = SourceOutput(logits[[row]], row_features)

        names = self._names[: self._statistics_image_count]
        statistics = calibrate_predictor(
            source, self._frames.path, reference_names=names, on_forward=record_outputs
        )
        if statistics.class_prior is not None and (classes := [x for x in labels.values() if x >= 0]):
            counts = torch.tensor(classes).bincount(minlength=len(statistics.class_prior))
            statistics = replace(statistics, class_prior=counts / counts.sum())
        ordered_outputs = {name: outputs[name] for name in frames.names if name in outputs}
        return statistics, build_source_cache(source, ordered_outputs) if ordered_outputs else None


def is_imbalanced(labels: Labels) -> bool:
    """Return whether a class of `labels` has at least `MIN_IMBALANCE_RATIO` times the images of another."""
    counts = Counter(labels.values()).values()
    return bool(counts) and max(counts) >= MIN_IMBALANCE_RATIO * min(counts)


def select_labeled_predictions(
    cache: PredictionCache, labels: Labels, is_held_out: bool
) -> ReferencePredictions | None:
    """Return Source's predictions in `cache` that have a class in `labels`, marked with `is_held_out`."""
    classes = np.array([labels.get(name, -1) for name in cache.names])
    if not (has_class := classes >= 0).any():
        return None
    return ReferencePredictions(cache.predictions[0, has_class], classes[has_class], is_held_out)
