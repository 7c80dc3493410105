"""The method configurations that `check` compares with Source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from tta_methods.diagnostics.gain_estimation import compute_z_score
from tta_methods.diagnostics.metric_estimation import WeightedLabels
from tta_methods.errors import InputError
from tta_methods.method_validation import validate_model
from tta_methods.models.backbones.backbone import Backbone
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.registry import METHODS, available

TRAINING_PRIOR = "training"
PRIOR_KEYWORDS = ("balanced", TRAINING_PRIOR)
# These share Source's forward pass while they leave the network unchanged.
FIRST_PASS_METHODS = ("keel", "neo")
PSEUDO_LABEL_COUNT = 1  # spread over all classes, since Keel never predicts a class whose prior is 0
MAX_UNIFORM_RATIO = 1.25  # of the largest class frequency to the smallest


@dataclass(frozen=True)
class Candidate:
    """A configuration to compare with Source. The attributes are fields of check.json.

    Attributes:
        method: A registered method.
        class_shares: Its class prior, if it has one.
        is_prior_from_labels: Whether that prior was estimated from the user's labels.
        is_deferred: Whether it runs only if the first pass and the labels justify its cost.
    """

    method: str
    class_shares: str | None = None
    is_prior_from_labels: bool = False
    is_deferred: bool = False

    @property
    def is_in_first_pass(self) -> bool:
        """Whether its predictions are known before any label is, so that they may determine the sample."""
        return not (self.is_prior_from_labels or self.is_deferred)

    @property
    def label(self) -> str:
        """The name in tables and messages."""
        if self.class_shares is None:
            return self.method
        if self.is_prior_from_labels:
            return f"{self.method} with the labels' prior"
        prior_name = self.class_shares if self.class_shares in PRIOR_KEYWORDS else "stated"
        return f"{self.method} with {prior_name} prior"


SOURCE = Candidate("source")


def build_candidates(
    method_names: Sequence[str], class_prior: str | None, is_segmentation: bool, training_prior: Tensor | None
) -> list[Candidate]:
    """Return a candidate for each method except Source, and Keel again with each class prior.

    Args:
        method_names: Registered methods.
        class_prior: The user's prior. For a classifier, it defaults to "balanced".
        is_segmentation: Whether the model is a segmenter.
        training_prior: The training class frequencies. They are tried unless they are nearly uniform.
    """
    priors = [class_prior or "balanced"] if class_prior or not is_segmentation else []
    if training_prior is not None and training_prior.max() > MAX_UNIFORM_RATIO * training_prior.min():
        priors.append(TRAINING_PRIOR)
    candidates = []
    for name in dict.fromkeys(METHODS[name].name for name in method_names):
        if name != SOURCE.method:
            candidates.append(Candidate(name))
        if name == "keel":
            candidates += [Candidate(name, prior) for prior in dict.fromkeys(priors)]
    if not candidates:
        raise InputError("--methods must name at least one method besides source.")
    return candidates


def defer_candidates(candidates: Sequence[Candidate], class_prior: str | None) -> list[Candidate]:
    """Defer `candidates` outside `FIRST_PASS_METHODS`, and the training prior unless it is `class_prior`."""
    return [
        candidate
        if candidate.method in FIRST_PASS_METHODS
        and (candidate.class_shares != TRAINING_PRIOR or class_prior == TRAINING_PRIOR)
        else replace(candidate, is_deferred=True)
        for candidate in candidates
    ]


def is_prior_plausible(labels: WeightedLabels, prior: Sequence[float]) -> bool:
    """Return whether `prior`, a probability per class, is within the simultaneous intervals of `labels`."""
    frequencies = labels.estimate_class_frequencies(compute_z_score(len(prior), 1))
    return all(value.low <= 100 * prior[index] <= value.high for index, value in frequencies.items())


def compute_smoothed_prior(class_counts: np.ndarray, label_count: int) -> np.ndarray:
    """Return the prior for the weighted `class_counts` of `label_count` labels, with pseudo-labels added."""
    counts = label_count * class_counts / class_counts.sum() + PSEUDO_LABEL_COUNT / len(class_counts)
    return counts / counts.sum()


def build_label_prior_candidate(labels: WeightedLabels, class_count: int) -> Candidate | None:
    """Return Keel with the class frequencies of `labels`, or `None` if `class_count` equal ones fit them."""
    frequencies = labels.estimate_class_frequencies()
    # The prior of a single class would always predict it: that is the majority baseline.
    if len(frequencies) == 1 or is_prior_plausible(labels, [1 / class_count] * class_count):
        return None
    percentages = np.zeros(class_count)
    percentages[list(frequencies)] = [frequency.estimate for frequency in frequencies.values()]
    prior = compute_smoothed_prior(percentages, len(labels.indices))
    return Candidate("keel", ",".join(f"{value:.3g}" for value in 100 * prior), is_prior_from_labels=True)


def list_statistics_methods(model: nn.Module, statistics: SourceStatistics) -> list[str]:
    """Return the methods that support `model` and can run on `statistics`."""
    has_features = statistics.feature_mean is not None
    names = available() if has_features else ["input_alignment"]
    return [
        name for name in names if METHODS[name].accepts_source_statistics and _supports_model(name, model)
    ]


def _supports_model(method_name: str, model: nn.Module) -> bool:
    try:
        validate_model(METHODS[method_name], METHODS[method_name].prepare_model(model))
    except InputError:
        return False
    return True


def get_compatible_methods(backbone: Backbone, model: nn.Module) -> Iterator[str]:
    """Yield Keel, a gradient-free method and the strongest other one for `model`, wrapped as `backbone`."""
    yield "keel"
    if backbone.is_black_box:
        return
    if backbone.segments:
        yield "midea"
        return
    if backbone.has_head:
        yield "neo"
    if backbone.get_batch_norms():
        yield "norm"
    elif _supports_model("adma", model):
        yield "adma"
    else:
        yield "roid" if backbone.has_head else "tent"
