"""The registry of model loaders. Each loader handles one source of models, such as timm or torchvision."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from tta_methods.data.classes import apply_class_names
from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone, has_grayscale_input
from tta_methods.models.hub import read_model_json
from tta_methods.models.metadata import METADATA_ATTRIBUTE, ModelMetadata
from tta_methods.models.weight_files import Weights
from tta_methods.plugins import Registry


@dataclass(frozen=True)
class ModelSpec:
    """A request for a model.

    Attributes:
        name: An architecture name, a hub id or a directory.
        image_size: The input height and width, or None for the model's default.
        pretrained: Whether to load the published weights.
        num_classes: The number of outputs. If it differs from the pretrained head's, the head is replaced.
        task: "classification" or "segmentation".
        dataset: The data set, for a model zoo in which one name has different weights for each.
        checkpoint_directory: The download directory of such a zoo.
    """

    name: str
    image_size: list[int] | None = None
    pretrained: bool = False
    num_classes: int | None = None
    task: str = "classification"
    dataset: str = ""
    checkpoint_directory: Path = Path("ckpt")


class ModelLoader(ABC):
    """Base class of the model loaders. Register a subclass with `register_loader`.

    Attributes:
        name: The name under which it is registered.
        priority: Loaders are tried in ascending order of priority.
        task: The task of the models that it creates by name.
        is_imagenet_only: Whether its pretrained models, apart from hub ids, are all trained on ImageNet.
        supports_directory_export: Whether it implements `save_directory`.
    """

    name: ClassVar[str]
    priority: ClassVar[int] = 50
    task: ClassVar[str] = "classification"
    is_imagenet_only: ClassVar[bool] = True
    supports_directory_export: ClassVar[bool] = False

    @abstractmethod
    def supports_model_name(self, name: str, config: Mapping[str, Any]) -> bool:
        """Return whether it handles `name`. `config` is the model's config.json, or empty if it has none."""

    @abstractmethod
    def create(self, spec: ModelSpec) -> Any:
        """Return the module for `spec`. It has metadata attached, or `infer_metadata` supports it."""

    def list_model_names(self) -> Sequence[str]:
        """Return the names to suggest for a misspelled model name."""
        return ()

    def infer_metadata(self, model: Any) -> ModelMetadata | None:
        """Return the metadata of a user-created `model`, or None if this loader cannot infer it."""
        return None

    def get_backbone_class(self, model: Any) -> type[Backbone] | None:
        """Return the `Backbone` subclass for `model`, or None if this loader has no specialized one."""
        return None

    def convert_to_timm(self, model: Any) -> nn.Module | None:
        """Return a timm ViT equivalent to `model`, or None if this loader cannot convert it."""
        return None

    def extract_classifier(self, model: Any) -> nn.Module | None:
        """Return the image classifier in the multimodal `model`, or None if this loader finds none."""
        return None

    def supports_state_dict(self, weights: Weights) -> bool:
        """Return whether `weights` belong to this loader, regardless of the architecture name."""
        return False

    @abstractmethod
    def load_weights(self, spec: ModelSpec, weights: Weights, path: Path) -> Any:
        """Return the module for `spec` with `weights` loaded strictly. `path` is their file."""

    def rebuild_model(self, metadata: ModelMetadata, weights: Weights, path: Path) -> Any:
        """Return the module for the `metadata` and `weights` that `save_model` wrote to `path`."""
        spec = ModelSpec(
            metadata.architecture, metadata.image_size, num_classes=metadata.num_classes, task=metadata.task
        )
        return self.load_weights(spec, weights, path)

    def get_state_dict(self, model: Any) -> Weights:
        """Return the tensors of `model` under the keys that `save_model` writes."""
        return model.state_dict()

    def save_directory(self, model: Any, metadata: ModelMetadata, directory: Path) -> None:
        """Write `model` and its `metadata` to `directory`, in the layout of the model's library."""
        raise NotImplementedError


LOADERS: Registry[ModelLoader] = Registry("model loader", "tta_methods.models.loaders", "tta_methods.loaders")
register_loader = LOADERS.register


def list_loaders() -> list[ModelLoader]:
    """Return an instance of every registered loader, in order of priority."""
    return sorted((cls() for cls in LOADERS.list_classes()), key=lambda loader: loader.priority)


def get_loader(name: str, config: Mapping[str, Any] | None = None) -> ModelLoader:
    """Return the first loader that supports the model `name`. `config` defaults to its config.json."""
    config = read_model_json(name, "config.json") if config is None else config
    return next(loader for loader in list_loaders() if loader.supports_model_name(name, config))


def create_model(
    name: str, image_size: list[int] | None = None, pretrained: bool = False, **options: Any
) -> Any:
    """Return the model for `ModelSpec(name, image_size, pretrained, **options)`, in evaluation mode."""
    return get_loader(name).create(ModelSpec(name, image_size, pretrained, **options)).eval()


def get_model_metadata(model: Any) -> ModelMetadata:
    """Return the metadata of `model`, or raise `InputError` if it has none."""
    if metadata := find_model_metadata(model):
        return metadata
    raise InputError(f"This {type(model).__name__} has no model metadata. Load it by name or from its file.")


def find_model_metadata(model: Any) -> ModelMetadata | None:
    """Return the metadata attached to `model` or inferred by a loader, or None."""
    if metadata := getattr(model, METADATA_ATTRIBUTE, None):
        return metadata
    return next(filter(None, (loader.infer_metadata(model) for loader in list_loaders())), None)


@contextmanager
def wrap_load_errors(name: str, image_size: list[int] | None) -> Iterator[None]:
    """Re-raise a library's errors as an `InputError` that includes the model's `name` and `image_size`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, RuntimeError, AssertionError, ValueError) as error:
        size_suffix = f" for images of {image_size} pixels" if image_size else ""
        raise InputError(f"Could not load {name}{size_suffix}: {error}") from error


@torch.no_grad()
def validate_input_size(model: nn.Module, image_size: list[int]) -> None:
    """Run a forward pass, the only reliable test of whether `model` accepts `image_size`."""
    model.eval()(torch.zeros(1, 1 if has_grayscale_input(model) else 3, *image_size))


def override_metadata(
    metadata: ModelMetadata, classes: Sequence[str], mean: Sequence[float], std: Sequence[float]
) -> ModelMetadata:
    """Return `metadata` with the user's values. An empty sequence leaves its field unchanged.

    Args:
        metadata: The metadata of the model.
        classes: Names for all outputs, or a subset of the model's names to restrict it to.
        mean: The normalization mean, as 1 or 3 values.
        std: The normalization standard deviation. Required together with `mean`.
    """
    if metadata.transform and metadata.transform.image_size != metadata.image_size:
        raise InputError(
            f"The preprocessing of {metadata.architecture} returns images of {metadata.transform.image_size} "
            f"pixels, but image_size is {metadata.image_size}. Omit it, or pass a transform of that size."
        )
    if classes:
        label_space = apply_class_names(metadata.label_space, classes)
        if label_space.class_indices and metadata.task != "classification":
            raise InputError("Only a classifier can be restricted to a subset of its classes.")
        metadata = replace(
            metadata,
            classes=list(label_space.class_names or ()) or None,
            class_indices=list(label_space.class_indices or ()) or None,
        )
    if bool(mean) != bool(std) or not {len(mean), len(std)} <= {0, 1, 3} or min(std, default=1) <= 0:
        raise InputError(
            "mean and std must be given together, each as 1 or 3 numbers, and std must be positive; "
            f"got mean={list(mean)}, std={list(std)}."
        )
    if not mean:
        return metadata
    mean, std = np.resize(mean, 3).tolist(), np.resize(std, 3).tolist()
    transform = metadata.transform
    is_user_normalization = transform and transform.is_normalizing and not metadata.processor
    if is_user_normalization and not np.allclose(mean + std, metadata.mean + metadata.std, atol=1e-5):
        raise InputError(
            f"The transform normalizes with mean={metadata.mean} and std={metadata.std}, but "
            f"mean={mean} and std={std} were given. Leave them out."
        )
    return replace(metadata, mean=mean, std=std)
