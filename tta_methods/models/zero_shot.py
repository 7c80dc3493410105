"""A zero-shot classifier: the image tower of CLIP or SigLIP, and a linear head computed from class names."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.console import logger
from tta_methods.errors import InputError
from tta_methods.io.files import atomic_write, hash_values
from tta_methods.io.tensor_files import hash_tensors, read_tensors, write_tensors
from tta_methods.models.metadata import METADATA_ATTRIBUTE
from tta_methods.models.prompts import PromptSettings, build_prompts, get_readable_names
from tta_methods.models.text_encoders import TextEncoder
from tta_methods.runtime.device import Runtime

TEXT_TOWER_ATTRIBUTE = "tta_text_tower"
CACHE_FORMAT_VERSION = 1
MIN_CACHED_PROMPT_COUNT = 100  # fewer prompts are encoded in less time than the weights are hashed
NO_CLASSES_MESSAGE = (
    "{name} is a zero-shot model, so it needs class names. Give them with --classes FILE or MODEL.CLASSES on "
    "the command line, or with classes=[...] to Predictor or create_zero_shot_classifier."
)


class ZeroShotHead(nn.Module):
    """Projects an image feature, normalizes it, and applies a linear classifier.

    Args:
        projection: Maps the tower's output to the joint embedding space.
        classifier: Has one row per class: the logit scale times the unit text embedding. It is an
            `nn.Identity` until the classes are known.
    """

    def __init__(self, projection: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.projection = projection
        self.classifier = classifier

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits of `features`, shape `(B, width)`, in fp32: cosines differ by about 0.01."""
        with torch.autocast(features.device.type, enabled=False):
            return self.classifier(F.normalize(self.projection(features.float())))


@dataclass(frozen=True)
class TextTower:
    """The text side of a zero-shot model. It is no submodule, so no state or export holds it.

    Attributes:
        encoder: The text encoder.
        logit_scale: The factor on the cosine similarities.
        logit_bias: SigLIP's offset on all logits.
        class_names: The readable name of each class.
        prompts: The sentences of each class.
    """

    encoder: TextEncoder
    logit_scale: float
    logit_bias: float = 0.0
    class_names: Sequence[str] = ()
    prompts: Sequence[Sequence[str]] = ()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # shared by all copies of the model

    def compute_logits(self, image_embeddings: Tensor, class_embeddings: Tensor) -> Tensor:
        """Return the logits, shape `(B, C)`, of unit `image_embeddings` and unit `class_embeddings`."""
        return self.logit_scale * image_embeddings @ class_embeddings.T + self.logit_bias


def find_text_tower(model: nn.Module) -> TextTower | None:
    """Return the text tower of `model`, or None if it is no zero-shot model or is an export of one."""
    return getattr(model, TEXT_TOWER_ATTRIBUTE, None)


def needs_class_names(model: nn.Module) -> bool:
    """Return whether `model` is a zero-shot model whose head is yet to be computed."""
    tower = find_text_tower(model)
    return tower is not None and not tower.class_names


def build_zero_shot_head(
    model: Any,
    classes: Sequence[str],
    settings: PromptSettings,
    cache_directory: Path | None = None,
    device: str | torch.device = "cpu",
) -> Any:
    """Return a shallow copy of `model` that classifies into `classes`.

    Args:
        model: A model for which `needs_class_names` is true. It is not modified.
        classes: The class names, which become the labels.
        settings: The prompts.
        cache_directory: Stores the embeddings of many prompts between runs.
        device: The device on which the prompts are encoded, or "auto".
    """
    metadata, tower = getattr(model, METADATA_ATTRIBUTE), getattr(model, TEXT_TOWER_ATTRIBUTE)
    if not classes:
        raise InputError(NO_CLASSES_MESSAGE.format(name=metadata.architecture))
    names = get_readable_names(classes, settings)
    tower = replace(tower, class_names=names, prompts=build_prompts(classes, names, settings))
    embeddings = _embed_prompts(tower, cache_directory, Runtime.resolve(device, "fp32"))
    classifier = nn.utils.skip_init(nn.Linear, embeddings.shape[1], len(classes))
    classifier.weight.data = tower.logit_scale * embeddings
    classifier.bias.data.fill_(tower.logit_bias)
    model = copy.copy(model)
    model._modules = OrderedDict(model._modules, head=ZeroShotHead(model.head.projection, classifier).eval())
    model.num_classes = len(classes)
    setattr(model, TEXT_TOWER_ATTRIBUTE, tower)
    return metadata.attach(model, num_classes=len(classes), classes=list(classes))


@torch.no_grad()
def _embed_prompts(tower: TextTower, cache_directory: Path | None, runtime: Runtime) -> Tensor:
    encoder, prompt_count, path = tower.encoder, sum(map(len, tower.prompts)), None
    if cache_directory and prompt_count >= MIN_CACHED_PROMPT_COUNT:
        # A probe text covers what the weights do not: the tokenizer and the activation function.
        probe = encoder(torch.tensor(encoder.tokenize_texts([tower.prompts[0][0]])))
        key = hash_values(CACHE_FORMAT_VERSION, hash_tensors(encoder.state_dict()), tower.prompts)
        path = cache_directory / "prompts" / f"{key}.safetensors"
        with suppress(OSError, ValueError, SafetensorError):
            stored = read_tensors(path)[0]
            if torch.allclose(stored["probe"], probe, atol=1e-4):
                return stored["embeddings"]
        logger.info(f"Encoding {prompt_count} prompts. This happens once: the result is saved to {path}.")
    tokens = encoder.tokenize_prompts(tower.prompts).to(runtime.device)
    with runtime.use_full_precision():
        device_encoder = (
            encoder if runtime.device.type == "cpu" else copy.deepcopy(encoder).to(runtime.device)
        )
        embeddings = device_encoder.embed_classes(tokens).cpu()
    if path:
        with atomic_write(path) as temporary_path:
            write_tensors(temporary_path, {"embeddings": embeddings, "probe": probe}, {})
    return embeddings
