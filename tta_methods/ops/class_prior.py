"""Class distributions: the prior that a user states, and gates on the imbalance of the predictions."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from tta_methods.data.classes import is_imagenet, match_classes
from tta_methods.errors import InputError
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.loader_registry import find_model_metadata

# With ten or more classes, one class with a quarter of the predictions reaches about this imbalance.
MAX_CLASS_IMBALANCE = 0.045
MARGINAL_EMA_DECAY = 1 - 1 / 40  # per image
HYSTERESIS_FACTOR = 1.5
MIN_PURITY_OVER_CHANCE = 4.0  # The purity is the mean of Σ p²; that of a uniform prediction is 1 / C.
MAX_REQUIRED_PURITY = 0.6
PURITY_EXIT_RATIO = 0.85
OTHER_CLASSES = "*"
_KEYWORDS = ("unknown", "balanced", "training")
_CLASS_PRIOR_CONSTRAINT = (
    "it must be unknown, balanced, training, or one non-negative number per class, not all 0, "
    "as in 3,1 or dog=3,cat=1"
)
_NAMED_WEIGHT = re.compile(r"\s*([^=]+?)\s*=\s*([^,=]+?)\s*(?:,|$)")  # A class name may contain commas.


def _parse_weights(values: Any) -> tuple[float, ...]:
    try:
        weights = tuple(float(value) for value in values)
    except (TypeError, ValueError):
        raise InputError(_CLASS_PRIOR_CONSTRAINT) from None
    if not (0 < sum(weights) < float("inf") and min(weights) >= 0):
        raise InputError(_CLASS_PRIOR_CONSTRAINT)
    return weights


def _parse_named_weights(text: str) -> list[tuple[str, float]]:
    if _NAMED_WEIGHT.sub("", text).strip():
        raise InputError(_CLASS_PRIOR_CONSTRAINT)
    names, values = zip(*_NAMED_WEIGHT.findall(text), strict=True)
    return list(zip(names, _parse_weights(values), strict=True))


def _parse_class_prior(value: Any) -> str | tuple[float, ...]:
    """Return a keyword, a tuple of weights, or weights by class name as text, which any config can hold."""
    if isinstance(value, Mapping):
        value = ",".join(f"{name}={weight}" for name, weight in value.items()) or "0"
    if isinstance(value, str | None):
        text = (value or "unknown").strip()
        if text.lower() in _KEYWORDS:
            return text.lower()
        if "=" in text:
            return ",".join(f"{name}={weight!r}" for name, weight in _parse_named_weights(text))
        value = text.strip("[]()").replace(",", " ").split()
    return _parse_weights(value)


ClassPrior = Annotated[str | tuple[float, ...], BeforeValidator(_parse_class_prior)]


def resolve_class_prior(
    class_prior: ClassPrior, model: Backbone, training_prior: Tensor | None
) -> Tensor | None:
    """Return `class_prior` as probabilities of shape `(num_classes,)`, or None if it is "unknown".

    Args:
        class_prior: A keyword, or a weight per class: in the model's order, or by class name.
        model: The classifier, whose metadata names its classes.
        training_prior: The value of the keyword "training": `SourceStatistics.class_prior`.
    """
    if class_prior == "unknown":
        return None
    if class_prior == "training":
        if training_prior is None:
            raise InputError(
                "class_shares='training' needs source statistics of labelled images. "
                "Run `tta-bench calibrate` on class directories."
            )
        return training_prior
    if class_prior == "balanced":
        weights = torch.ones(model.num_classes)
    elif isinstance(class_prior, str):
        weights = _resolve_named_weights(class_prior, model)
    else:
        weights = torch.tensor(class_prior)
    if len(weights) != model.num_classes:
        raise InputError(
            f"class_shares must have one value per class, in the model's order: "
            f"expected {model.num_classes}, got {len(weights)}."
        )
    return weights / weights.sum()


def _resolve_named_weights(text: str, model: Backbone) -> Tensor:
    metadata, pairs = find_model_metadata(model.network), _parse_named_weights(text)
    if not (metadata and (metadata.label_space.class_names or is_imagenet(metadata.label_space))):
        raise InputError(
            "class_shares names classes, but the model has no class names. Give a list of numbers."
        )
    class_indices = None if model.class_indices is None else model.class_indices.tolist()
    named = [(name, weight) for name, weight in pairs if name != OTHER_CLASSES]
    columns = match_classes(
        [name for name, _ in named], replace(metadata.label_space, class_indices=class_indices), True
    )
    weights = torch.full((model.num_classes,), dict(pairs).get(OTHER_CLASSES, math.nan))
    weights[columns] = torch.tensor([weight for _, weight in named])
    if len(set(columns)) < len(columns) or weights.isnan().any() or not weights.any():
        raise InputError(
            f"class_shares must name each of the {model.num_classes} classes once, or give the weight of "
            f"each other class as in {OTHER_CLASSES}=0; got {text!r}."
        )
    return weights


def compute_prediction_histogram(logits: Tensor) -> Tensor:
    """Return the fraction of `logits`, shape `(N, C)`, that predicts each class, shape `(C,)`."""
    return torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1).mean(0)


def compute_class_imbalance(class_frequencies: Tensor) -> Tensor:
    """Return the squared L2 distance of the normalized `class_frequencies`, shape `(C,)`, from uniform."""
    return (class_frequencies / class_frequencies.sum() - 1 / len(class_frequencies)).square().sum()


class ClassImbalanceGate(nn.Module):
    """Skips self-training while a few classes dominate the predictions, which it would reinforce.

    As a child module of a method, it is rolled back after a non-finite batch, and its `counts` are reported.

    Args:
        model: The model whose predictions it receives. The gate is disabled for a segmentation model.
        max_imbalance: The `compute_class_imbalance` at which it closes. 1 or more disables it.
    """

    prediction_marginal_ema: Tensor

    def __init__(self, model: Backbone, max_imbalance: float) -> None:
        super().__init__()
        self.max_imbalance = max_imbalance
        self.is_enabled = max_imbalance < 1 and not model.segments
        if self.is_enabled:
            self.register_buffer("prediction_marginal_ema", torch.ones(model.num_classes) / model.num_classes)

    def forward(self, logits: Tensor) -> Tensor | None:
        """Record `logits`, shape `(B, C)`, and return `only_if` for `TTAMethod.update`, None if disabled."""
        if not self.is_enabled:
            return None
        momentum = 1 - MARGINAL_EMA_DECAY ** len(logits)
        self.prediction_marginal_ema.lerp_(compute_prediction_histogram(logits.detach()), momentum)
        return compute_class_imbalance(self.prediction_marginal_ema) < self.max_imbalance

    @property
    def counts(self) -> dict[str, int]:
        """The latest batch's contribution to the result's count of gated batches."""
        if not self.is_enabled:
            return {}
        is_closed = compute_class_imbalance(self.prediction_marginal_ema) >= self.max_imbalance
        return {"held_batches": int(is_closed)}


class HysteresisImbalanceGate(nn.Module):
    """Decides whether a stream's classes are balanced enough to center its logits and to train on them.

    The gate opens below `max_imbalance`, and closes at `HYSTERESIS_FACTOR` times that, so that sampling noise
    does not close it. It also requires confident predictions: a weak model spreads one class over many, so
    its predictions look balanced on any stream. List the module in the method's `with_buffers`.

    Args:
        num_classes: The number of logits per sample.
        max_imbalance: The `compute_class_imbalance` below which it opens.
        starts_open: The initial value of `is_open`.
    """

    prediction_marginal_ema: Tensor  # starts at zero, so its sum is the bias correction of an EMA
    uncertainty_ema: Tensor  # of the Gini impurity, 1 − Σ p²
    is_open: Tensor

    def __init__(self, num_classes: int, max_imbalance: float, starts_open: bool = False) -> None:
        super().__init__()
        self.max_imbalance = max_imbalance
        self.min_purity = min(MAX_REQUIRED_PURITY, MIN_PURITY_OVER_CHANCE / num_classes)
        self.register_buffer("prediction_marginal_ema", torch.zeros(num_classes))
        self.register_buffer("uncertainty_ema", torch.zeros(()))
        self.register_buffer("is_open", torch.tensor(starts_open))

    def update(self, logits: Tensor, centered_logits: Tensor, momentum: float) -> None:
        """Average in `logits` and `centered_logits`, both of shape `(N, C)`, with weight `momentum`."""
        self.prediction_marginal_ema.lerp_(compute_prediction_histogram(logits), momentum)
        self.uncertainty_ema.lerp_(1 - centered_logits.softmax(1).square().sum(1).mean(), momentum)

    @property
    def uncertainty(self) -> Tensor:
        """The mean Gini impurity of the centered predictions; 1 before the first update."""
        return (self.uncertainty_ema / self.prediction_marginal_ema.sum()).nan_to_num(1)

    @property
    def is_balanced(self) -> Tensor:
        """Whether the predictions justify an open gate. The limit is lower while they are few."""
        imbalance = compute_class_imbalance(self.prediction_marginal_ema)
        factor = torch.where(self.is_open, HYSTERESIS_FACTOR, self.prediction_marginal_ema.sum())
        min_purity = torch.where(self.is_open, PURITY_EXIT_RATIO * self.min_purity, self.min_purity)
        return (imbalance < factor * self.max_imbalance) & (1 - self.uncertainty > min_purity)
