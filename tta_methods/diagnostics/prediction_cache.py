"""The predictions of Source and the candidates on a stream, cached so that labels can be added later."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tta_methods.data.classes import get_display_names
from tta_methods.diagnostics.candidates import Candidate
from tta_methods.diagnostics.output_files import OUTPUT_KINDS
from tta_methods.errors import InputError
from tta_methods.io.migrations import migrate_label_space
from tta_methods.io.ownership import write_output
from tta_methods.io.results import read_arrays
from tta_methods.label_space import LabelSpace

FORMAT_VERSION = 2
NO_OVERLAY = -1  # in place of a candidate's index, in the key of a thumbnail

# The names on disk, by field.
_METADATA_NAMES = {
    "architecture": "architecture",
    "is_shuffled": "is_mixed",
    "unreadable_count": "unreadable",
    "source_prediction_counts": "from_source",
    "names": "names",
    "source_data_flags": "uses_source_data",
    "training_prior": "training_prior",
}
_CANDIDATE_FIELDS = ("candidates", "skipped_candidates")
_ARRAY_NAMES = {"sampling_keys": "draws", "predictions": "answers", "confidences": "confidences"}
_FEATURE_NAMES = ("content", "look")
_METADATA_ARRAY = "facts"
_THUMBNAIL_PREFIX = "picture "


class Features(NamedTuple):
    """The source model's `embeddings` before its head, and `pixel_statistics`, with one row per image."""

    embeddings: np.ndarray
    pixel_statistics: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Features":
        """Return the features among the `arrays` of a cache."""
        return cls(*(arrays[name] for name in _FEATURE_NAMES))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their names in a cache."""
        return dict(zip(_FEATURE_NAMES, self, strict=True))


@dataclass(frozen=True)
class PredictionCache:
    """The outputs of M candidates on N images.

    Attributes:
        candidates: The candidates, starting with Source.
        label_space: The model's outputs.
        architecture: The model's architecture.
        is_shuffled: Whether class directories were interleaved.
        unreadable_count: Images that could not be decoded.
        source_prediction_counts: Per candidate, the images that the source model predicted.
        names: The readable images, in stream order.
        sampling_keys: Uniform random numbers, `(N,)`. The lowest of any subset are a random sample of it.
        predictions: Logit indices, `(M, N, P)`. P is 1 for classification, or a segmentation grid's size.
        confidences: Maximum probabilities, `(M, N)`.
        features: The inputs of drift detection.
        thumbnails: JPEG files, by image index and by the index of the candidate whose overlay they show.
        source_data_flags: Per candidate, whether it used source images or their statistics.
        skipped_candidates: The deferred candidates that have not run.
        training_prior: The class frequencies of the training images; empty if they are unknown.
    """

    candidates: list[Candidate]
    label_space: LabelSpace
    architecture: str
    is_shuffled: bool
    unreadable_count: int
    source_prediction_counts: list[int]
    names: list[str]
    sampling_keys: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray
    features: Features
    thumbnails: dict[tuple[int, int], bytes]
    source_data_flags: list[bool] = field(default_factory=list)
    skipped_candidates: list[Candidate] = field(default_factory=list)
    training_prior: list[float] = field(default_factory=list)

    @property
    def class_names(self) -> list[str]:
        """The name of each logit."""
        return get_display_names(self.label_space)

    @property
    def is_dense(self) -> bool:
        """Whether the predictions are segmentations."""
        return self.predictions.shape[2] > 1

    def get_shuffled_indices(self, mask: np.ndarray) -> list[int]:
        """Return the indices at which the boolean `mask`, `(N,)`, is true, in a fixed random order."""
        order = np.argsort(self.sampling_keys)
        return order[mask[order]].tolist()

    def get_disagreement_mask(self) -> np.ndarray:
        """Return whether a candidate differs from Source on each image, `(N,)`.

        Only the first pass counts, so that the sample does not depend on the labels.
        """
        rows = [candidate.is_in_first_pass for candidate in self.candidates]
        return (self.predictions[rows] != self.predictions[0]).any((0, 2))

    def add_candidates(self, other: "PredictionCache") -> "PredictionCache":
        """Return a copy that also holds the candidates after Source of `other`, a pass on the same images."""
        return replace(
            self,
            candidates=self.candidates + other.candidates[1:],
            skipped_candidates=[x for x in self.skipped_candidates if x in other.skipped_candidates],
            source_prediction_counts=self.source_prediction_counts + other.source_prediction_counts[1:],
            source_data_flags=self.source_data_flags + other.source_data_flags[1:],
            predictions=np.concatenate([self.predictions, other.predictions[1:]]),
            confidences=np.concatenate([self.confidences, other.confidences[1:]]),
        )

    def save(self, path: Path, key: str) -> None:
        """Write the cache to `path`, with the hash of its inputs as `key`."""
        metadata = {stored: getattr(self, name) for name, stored in _METADATA_NAMES.items()}
        metadata |= {name: list(map(asdict, getattr(self, name))) for name in _CANDIDATE_FIELDS}
        metadata["outputs"] = asdict(self.label_space)
        arrays: dict[str, Any] = {stored: getattr(self, name) for name, stored in _ARRAY_NAMES.items()}
        arrays[_METADATA_ARRAY] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        for (image_index, overlay_index), jpeg in self.thumbnails.items():
            arrays[f"{_THUMBNAIL_PREFIX}{image_index} {overlay_index}"] = np.frombuffer(jpeg, np.uint8)
        arrays |= self.features.to_arrays()
        with write_output(path, OUTPUT_KINDS[path.name]) as temporary:
            np.savez(temporary, format_version=FORMAT_VERSION, key=key, **arrays)

    @classmethod
    def load(cls, path: Path, key: str) -> "PredictionCache | None":
        """Return the cache at `path` if it is intact and was saved with `key`, and otherwise `None`."""
        try:
            arrays = read_arrays(path)
        except (InputError, FileNotFoundError):
            return None
        if arrays.get("key") != key or arrays.get("format_version") != FORMAT_VERSION:
            return None
        metadata = json.loads(arrays[_METADATA_ARRAY].tobytes())
        metadata = {"skipped_candidates": [], "training_prior": [], **metadata}  # optional in format 2
        thumbnails = {}
        for name, array in arrays.items():
            if name.startswith(_THUMBNAIL_PREFIX):
                image_index, overlay_index = map(int, name.split()[1:])
                thumbnails[image_index, overlay_index] = array.tobytes()
        fields = {name: metadata[stored] for name, stored in _METADATA_NAMES.items()}
        fields |= {name: arrays[stored] for name, stored in _ARRAY_NAMES.items()}
        fields |= {name: [Candidate(**values) for values in metadata[name]] for name in _CANDIDATE_FIELDS}
        return cls(
            label_space=LabelSpace(**migrate_label_space(metadata["outputs"])),
            features=Features.from_arrays(arrays),
            thumbnails=thumbnails,
            **fields,
        )
