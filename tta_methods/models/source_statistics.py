"""Statistics of a model's training images, and their file format.

The statistics hold no image and no single image's features, so they can be distributed with a model.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional as F

from tta_methods.data.classes import IMAGENET_FILES, is_imagenet
from tta_methods.errors import InputError, validate_format_version
from tta_methods.io.files import hash_values
from tta_methods.io.ownership import OutputKind, write_output
from tta_methods.io.tensor_files import read_metadata, read_tensors, write_tensors
from tta_methods.models.backbones.backbone import Backbone, has_grayscale_input
from tta_methods.models.loader_registry import find_model_metadata

FORMAT_VERSION = 1
STATISTICS_KEY = "source_statistics"
STATISTICS_ATTRIBUTE = "tta_source_statistics"  # A model that has this attribute carries its own statistics.
# A checkpoint that embeds statistics has more metadata keys, and is never replaced by `save`.
STATISTICS_FILE = OutputKind(
    "a source statistics file", lambda path: read_metadata(path).keys() == {STATISTICS_KEY}
)
NATURAL_PHOTO_STATISTICS_PATH = IMAGENET_FILES / "natural_photo_statistics.safetensors"
_OPTIONAL_TENSORS = (
    "feature_mean",
    "feature_std",
    "centroids",
    "class_logit_means",
    "class_prior",
    "class_indices",
)
_TENSOR_GROUPS = ("layer_moments", "extras")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputStatistics:
    """Moments of `ops.input_alignment.compute_image_descriptors` over the training images.

    Attributes:
        mean: Shape `(DESCRIPTOR_ROWS, channels)`.
        covariance: Covariance of the flattened descriptors, shape `(mean.numel(), mean.numel())`.
        band_count: `count_bands` of the smallest training image.
        quantile_range: The 16th and 84th percentiles of the images' intensity quantiles, shape `(2, 3)`.
    """

    mean: Tensor
    covariance: Tensor
    band_count: int
    quantile_range: Tensor


@dataclass(frozen=True, kw_only=True)
class SourceStatistics:
    """Statistics of the training images, as fp32 tensors on the CPU. A segmenter has only `input`.

    Attributes:
        input: Color and spectrum statistics, for input alignment.
        image_count: Number of images that the statistics describe.
        model_fingerprint: `compute_model_fingerprint` of the model, or `None` if they suit any model.
        layer_moments: By layer name, the mean and variance of a shallow layer's input, shape `(2, channels)`.
        feature_mean: Mean of the classifier's input, shape `(width,)`.
        feature_std: Its standard deviation, shape `(width,)`.
        centroids: Unit k-means centroids of the features, shape `(centroid_count, width)`.
        class_logit_means: Mean logits of each class, shape `(num_classes, num_classes)`. Images without a
            label count toward their predicted class.
        class_prior: Class frequencies, shape `(num_classes,)`, or `None` without labels.
        class_indices: The outputs to which the model was restricted, if any.
        extras: Tensors of each `StatisticsCollector`, by name.
    """

    input: InputStatistics
    image_count: int
    model_fingerprint: str | None = None
    layer_moments: Mapping[str, Tensor] = field(default_factory=dict)
    feature_mean: Tensor | None = None
    feature_std: Tensor | None = None
    centroids: Tensor | None = None
    class_logit_means: Tensor | None = None
    class_prior: Tensor | None = None
    class_indices: Tensor | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def validate_model(self, model: Backbone) -> None:
        """Raise `InputError` if these statistics were computed with another model than `model`."""
        if self.model_fingerprint and self.model_fingerprint != (
            fingerprint := compute_model_fingerprint(model)
        ):
            raise InputError(
                f"The source statistics are of another model: their fingerprint is {self.model_fingerprint}, "
                f"the model's is {fingerprint}. Run `tta-bench calibrate` with this model."
            )

    def select_classes(self, class_indices: Tensor | None) -> Self:
        """Return the statistics of the model restricted to the outputs `class_indices`; None is all."""
        indices = None if class_indices is None else class_indices.cpu()
        if self.class_indices is not None:
            if indices is None or not torch.equal(self.class_indices, indices):
                raise InputError(
                    "The source statistics were computed with the model restricted to other classes. "
                    "Run `tta-bench calibrate` with the present classes."
                )
            return self
        if indices is None:
            return self
        means, prior = self.class_logit_means, self.class_prior
        return replace(
            self,
            class_indices=indices,
            class_logit_means=None if means is None else means[indices][:, indices],
            class_prior=None if prior is None else F.normalize(prior[indices], p=1, dim=0),
        )

    def drop_model_statistics(self) -> Self:
        """Return the input statistics and the class prior, which remain valid when the weights change."""
        return type(self)(
            input=self.input,
            image_count=self.image_count,
            class_prior=self.class_prior,
            class_indices=self.class_indices,
        )

    def compute_hash(self) -> str:
        """Return a hash of the tensors, which is the same in every file that holds these statistics."""
        tensors = self.to_tensors()[0]
        return hash_values(
            {name: hashlib.sha256(value.numpy().data).hexdigest() for name, value in tensors.items()}
        )

    def to_tensors(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return safetensors tensors and metadata. All keys start with `STATISTICS_KEY`."""
        tensors = {
            "input.mean": self.input.mean,
            "input.covariance": self.input.covariance,
            "input.quantile_range": self.input.quantile_range,
        }
        tensors |= {name: value for name in _OPTIONAL_TENSORS if (value := getattr(self, name)) is not None}
        for group in _TENSOR_GROUPS:
            tensors |= {f"{group}.{name}": value for name, value in getattr(self, group).items()}
        header = {
            "format_version": FORMAT_VERSION,
            "image_count": self.image_count,
            "band_count": self.input.band_count,
            "model_fingerprint": self.model_fingerprint,
        }
        prefixed = {f"{STATISTICS_KEY}.{name}": value.contiguous() for name, value in tensors.items()}
        return prefixed, {STATISTICS_KEY: json.dumps(header)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], path: object) -> Self:
        """Invert `to_tensors`, ignoring other keys of `tensors` and `metadata`. Errors name `path`."""
        if STATISTICS_KEY not in metadata:
            raise InputError(f"{path} holds no source statistics. Create them with `tta-bench calibrate`.")
        header = json.loads(metadata[STATISTICS_KEY])
        validate_format_version(header["format_version"], FORMAT_VERSION, path)
        tensors = _select_prefix(tensors, STATISTICS_KEY)
        fields: dict[str, Any] = {name: tensors.get(name) for name in _OPTIONAL_TENSORS}
        fields |= {group: _select_prefix(tensors, group) for group in _TENSOR_GROUPS}
        return cls(
            input=InputStatistics(
                tensors["input.mean"],
                tensors["input.covariance"],
                header["band_count"],
                tensors["input.quantile_range"],
            ),
            image_count=header["image_count"],
            model_fingerprint=header["model_fingerprint"],
            **fields,
        )

    def save(self, path: str | Path) -> None:
        """Write the statistics atomically to the safetensors file `path`."""
        with write_output(Path(path), STATISTICS_FILE) as temporary:
            write_tensors(temporary, *self.to_tensors())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the statistics from `path`: a file from `save`, or a checkpoint that embeds them."""
        try:
            return cls.from_tensors(*read_tensors(Path(path)), path)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"Cannot read source statistics from {path}: {error}") from error


# "auto" selects the result of `find_source_statistics`.
StatisticsChoice = SourceStatistics | Literal["auto", "none"]


def resolve_statistics_choice(value: SourceStatistics | str | os.PathLike | None) -> StatisticsChoice:
    """Return `value`, or the statistics in the file that it names. None means "auto"."""
    if isinstance(value, SourceStatistics):
        return value
    if not isinstance(value, str | os.PathLike | None):
        raise InputError(
            f'source_statistics must be statistics, a path, "auto" or "none", got {type(value).__name__}.'
        )
    if value is None or value == "auto":
        return "auto"
    return "none" if value == "none" else SourceStatistics.load(Path(value).expanduser())


def _select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(f"{prefix}."): v for k, v in tensors.items() if k.startswith(f"{prefix}.")}


def compute_model_fingerprint(model: Backbone) -> str:
    """Return a checksum of the parameters and the input normalization of `model`.

    It ignores the names, order and shapes of the parameters, so it survives a conversion between libraries.
    A network without torch parameters, such as an ONNX session, provides an attribute `fingerprint`.
    """
    checksum = torch.zeros(2, dtype=torch.int64)
    for tensor in (*model.parameters(), model.mean.unique(), model.std.unique()):
        bits = tensor.detach().float().contiguous().view(torch.int32)
        checksum += torch.stack([bits.sum(), (bits ^ (bits >> 13)).sum()]).cpu()
    return hash_values(checksum.tolist(), getattr(model.network, "fingerprint", None))


def find_source_statistics(model: Backbone) -> SourceStatistics | None:
    """Return the statistics that `model` carries, or else natural photos' for an ImageNet or CLIP model."""
    if statistics := getattr(model.network, STATISTICS_ATTRIBUTE, None):
        # A segmenter has only input statistics, and its weights change with its image size.
        if model.segments or statistics.model_fingerprint in (None, compute_model_fingerprint(model)):
            return statistics
        logger.warning(
            "The model has changed since its source statistics were computed, so they are not used."
        )
    metadata = find_model_metadata(model.network)
    if (
        metadata
        and (is_imagenet(metadata.label_space) or metadata.is_zero_shot)
        and len(metadata.mean) == 3
        and not has_grayscale_input(model.network)
    ):
        return SourceStatistics.load(NATURAL_PHOTO_STATISTICS_PATH)
    return None
