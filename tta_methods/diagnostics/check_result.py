"""The result of `check`: scores, gains, verdict and drift."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tta_methods.diagnostics.candidates import Candidate
from tta_methods.diagnostics.drift import DriftWindow
from tta_methods.diagnostics.gain_estimation import (
    MIN_RELEVANT_GAIN,
    Gain,
    Verdict,
    compute_z_score,
    estimate_gain,
    estimate_weighted_gain,
    select_candidate,
)
from tta_methods.diagnostics.labels import UNRECOGNIZED_LABEL, Labels
from tta_methods.diagnostics.metric_estimation import Estimate, Scores, WeightedLabels
from tta_methods.diagnostics.prediction_cache import PredictionCache
from tta_methods.diagnostics.sampling import LabelSample, select_label_sample

CLASSIFICATION_ROUND_SIZE = 30  # disagreements to label per round
SEGMENTATION_ROUND_SIZE = 10
RETRAINING_GAP = 10.0  # in points below the score on held-out images
TRAINING_SCORE_ALLOWANCE = 10.0  # added to that gap if the model may have been trained on the reference

Metric = Literal["accuracy", "balanced_accuracy"]


@dataclass(frozen=True)
class ReferencePredictions:
    """Source's `predictions`, `(N, 1)`, on reference images with the classes `labels`, `(N,)`.

    `is_held_out` says that the model was not trained on them.
    """

    predictions: np.ndarray
    labels: np.ndarray
    is_held_out: bool


@dataclass(frozen=True)
class Shortfall:
    """The `best` candidate's score in `metric`, and Source's on the `reference` images."""

    metric: Metric
    best: Estimate
    reference: Estimate
    is_significant: bool  # whether every candidate's interval excludes half of the required gap


@dataclass(frozen=True)
class CheckResult:
    """The comparison of the candidates with Source.

    Attributes:
        cache: The recorded predictions.
        labels: The user's labels.
        drift_windows: The drift tests; empty without a reference.
        departures: Each candidate's departures from its published method.
        metric: The metric that decides the verdict.
        reference: Source's predictions on labeled reference images, if there are any.
    """

    cache: PredictionCache
    labels: Labels
    drift_windows: list[DriftWindow]
    departures: dict[Candidate, list[str]] = field(default_factory=dict)
    metric: Metric = "accuracy"
    reference: ReferencePredictions | None = None

    @cached_property
    def labels_by_index(self) -> dict[int, Any]:
        """The labels of the readable images, by index in the stream."""
        return {
            index: self.labels[name] for index, name in enumerate(self.cache.names) if name in self.labels
        }

    @cached_property
    def sample(self) -> LabelSample:
        """The labels that enter the estimates, and the images to label next."""
        mask = self.cache.get_disagreement_mask()
        return select_label_sample(
            self.cache.get_shuffled_indices(mask),
            self.cache.get_shuffled_indices(~mask),
            self.labels_by_index,
            SEGMENTATION_ROUND_SIZE if self.cache.is_dense else CLASSIFICATION_ROUND_SIZE,
        )

    @cached_property
    def sample_weights(self) -> dict[int, float]:
        """The inverse sampling probability of each image in the sample."""
        return {
            index: len(stratum.indices) / len(stratum.used_indices)
            for stratum in self.sample.strata
            for index in stratum.used_indices
        }

    @cached_property
    def unrecognized_indices(self) -> list[int]:
        """The images of the sample whose class the user cannot tell."""
        return (
            []
            if self.cache.is_dense
            else [i for i in self.sample_weights if self.labels_by_index[i] == UNRECOGNIZED_LABEL]
        )

    @cached_property
    def _used_labels(self) -> dict[int, Any]:
        """The labels that enter the estimates, by index among the images that are not unrecognized."""
        indices = sorted(self.sample_weights.keys() - self.unrecognized_indices)
        shifts = np.searchsorted(sorted(self.unrecognized_indices), indices).tolist()
        return {i - shift: self.labels_by_index[i] for i, shift in zip(indices, shifts, strict=True)}

    @cached_property
    def _predictions(self) -> np.ndarray:
        """The predictions without the unrecognized images, unless those are all of the images."""
        remaining = np.delete(self.cache.predictions, self.unrecognized_indices, axis=1)
        return remaining if remaining.size else self.cache.predictions

    @cached_property
    def weighted_labels(self) -> WeightedLabels | None:
        """The sample, if it represents the whole stream and has an image of one of the model's classes."""
        labels = self._used_labels
        if not (self.sample.covers_all_strata and any(np.max(label) >= 0 for label in labels.values())):
            return None
        indices = sorted(self.sample_weights.keys() - self.unrecognized_indices)
        weights = dict(zip(labels, (self.sample_weights[index] for index in indices), strict=True))
        return WeightedLabels(labels, weights, len(self.cache.class_names))

    @cached_property
    def scores(self) -> list[Scores]:
        """The scores of Source and of each candidate; empty without `weighted_labels`."""
        labels = self.weighted_labels
        if not labels:
            return []
        is_counted = labels.has_class if self.cache.is_dense else None  # A label map may ignore points.
        return [labels.estimate_scores(predictions, is_counted) for predictions in self._predictions]

    @cached_property
    def class_frequencies(self) -> dict[int, Estimate]:
        """The percentage of the stream that each labeled class has, in descending order."""
        frequencies = self.weighted_labels.estimate_class_frequencies() if self.weighted_labels else {}
        return dict(sorted(frequencies.items(), key=lambda item: -item[1].estimate))

    @cached_property
    def majority_scores(self) -> Scores | None:
        """The scores of always predicting the most frequent class."""
        labels = self.weighted_labels
        if not labels:
            return None
        predictions = np.full_like(self._predictions[0], next(iter(self.class_frequencies)))
        return labels.estimate_scores(predictions, labels.has_class if self.cache.is_dense else None)

    @cached_property
    def reference_scores(self) -> Scores | None:
        """Source's scores on the reference images of the classes that the stream's labels have, or of all."""
        if not self.reference:
            return None
        classes = self.reference.labels
        indices = np.flatnonzero(np.isin(classes, list(self.class_frequencies) or classes)).tolist()
        if not indices:
            return None
        labels = {index: classes[index] for index in indices}
        weighted_labels = WeightedLabels(labels, dict.fromkeys(indices, 1.0), len(self.cache.class_names))
        return weighted_labels.estimate_scores(self.reference.predictions)

    @cached_property
    def accuracy_gains(self) -> list[Gain]:
        """The gain in accuracy of each candidate after Source."""
        return self._estimate_gains(is_balanced=False)

    @cached_property
    def balanced_gains(self) -> list[Gain]:
        """The gain in balanced accuracy of each candidate after Source."""
        return self._estimate_gains(is_balanced=True)

    @property
    def gains(self) -> list[Gain]:
        """The gains in the deciding metric."""
        return self.accuracy_gains if self.metric == "accuracy" else self.balanced_gains

    def _estimate_gains(self, is_balanced: bool) -> list[Gain]:
        cache, sample, predictions = self.cache, self.sample, self._predictions
        # The labels decide which deferred candidates run, so the correction counts the skipped ones too.
        candidate_count = len(predictions) - 1 + len(cache.skipped_candidates)
        gains = []
        for index, candidate in enumerate(cache.candidates[1:], 1):
            # A later pass may change predictions in both strata, which are sampled at different rates.
            is_weighted = is_balanced or (not candidate.is_in_first_pass and bool(sample.pending_strata))
            round_count = sample.round_count if is_weighted else sample.disagreement.round_count
            z_score = compute_z_score(candidate_count, round_count)
            pair = predictions[index], predictions[0]
            if is_weighted:
                gain = estimate_weighted_gain(*pair, self.weighted_labels, z_score, is_balanced)
            else:
                gain = estimate_gain(*pair, self._used_labels, z_score)
            is_changed = (cache.predictions[index] != cache.predictions[0]).any(1)
            unrecognized_count = sum(
                self.sample_weights[i] for i in self.unrecognized_indices if is_changed[i]
            )
            gains.append(replace(gain, unrecognized=100 * unrecognized_count / len(cache.names)))
        return gains

    @cached_property
    def _decision(self) -> tuple[Verdict, int]:
        return select_candidate(self.gains)

    @property
    def verdict(self) -> Verdict:
        """Whether adapting improves on Source on the checked images."""
        return self._decision[0]

    @property
    def selected_index(self) -> int:
        """The index of the candidate to recommend, where 0 is Source."""
        return self._decision[1]

    @property
    def selected_candidate(self) -> Candidate:
        """The candidate to recommend, which may be Source."""
        return self.cache.candidates[self.selected_index]

    @property
    def compared_index(self) -> int:
        """The candidate to show beside Source: the selected one, or else the most promising one."""
        ranks = [(gain.estimate or 0, gain.changed) for gain in self.gains]
        return self.selected_index or 1 + ranks.index(max(ranks))

    @cached_property
    def _retraining_gap(self) -> float:
        """The gap to the reference's score, in points, from which the model needs retraining."""
        if self.reference and self.reference.is_held_out:
            return RETRAINING_GAP
        # Without drift, any gap is the one between training and test images.
        return math.inf if self.has_drifted is False else RETRAINING_GAP + TRAINING_SCORE_ALLOWANCE

    @cached_property
    def _reference_comparisons(self) -> list[tuple[Metric, Estimate, list[Estimate]]]:
        """The metrics that decide on retraining, each with the reference's score and the candidates'.

        Balanced accuracy is always compared, because a dominant class can keep the accuracy up by itself.
        """
        if not (self.reference_scores and self.scores):
            return []
        metrics: list[Metric] = [self.metric, "balanced_accuracy"]
        return [
            (metric, getattr(self.reference_scores, metric), [getattr(x, metric) for x in self.scores])
            for metric in metrics
        ]

    @cached_property
    def shortfall(self) -> Shortfall | None:
        """The evidence that even the best candidate is far below the reference, if the estimates say so."""
        min_gap, shortfalls = self._retraining_gap, []
        for metric, reference, estimates in self._reference_comparisons:
            if reference.estimate - max(estimates).estimate >= min_gap:
                is_significant = all(_compute_min_gap(value, reference) > min_gap / 2 for value in estimates)
                shortfalls.append(Shortfall(metric, max(estimates), reference, is_significant))
        return max(shortfalls, key=lambda shortfall: shortfall.is_significant, default=None)

    @property
    def needs_retraining(self) -> bool | None:
        """Whether even the best candidate is far below the reference, or `None` if that is not known."""
        if self.shortfall:
            return self.shortfall.is_significant or None
        if not (self._reference_comparisons and self.weighted_labels):
            return None
        # The best of several noisy estimates is too high, so a sample must rule out the gap by an interval.
        is_gap_excluded = self.weighted_labels.is_census or all(
            any(-_compute_min_gap(reference, value) < self._retraining_gap for value in estimates)
            for _, reference, estimates in self._reference_comparisons
        )
        return False if is_gap_excluded else None

    @property
    def requested_indices(self) -> list[int]:
        """The images to label next, in an order that does not reveal their stratum."""
        is_retraining_unclear = self.shortfall and not self.shortfall.is_significant
        if self.verdict != "unclear" and self.sample.covers_all_strata and not is_retraining_unclear:
            return []
        indices = [index for stratum in self.sample.pending_strata for index in stratum.missing_indices]
        return sorted(indices, key=lambda index: self.cache.sampling_keys[index] * len(self.cache.names) % 1)

    @property
    def unclear_reason(self) -> str | None:
        """Why the verdict is "unclear", or `None` for another verdict."""
        if self.verdict != "unclear":
            return None
        sample = self.sample
        if not sample.pending_strata:
            return "unrecognized_images"
        if sample.covers_all_strata or (self.metric == "accuracy" and sample.disagreement.used_indices):
            return "too_few_labels"
        return "incomplete_sample" if self.labels_by_index else "no_labels"

    @property
    def applies_to_new_images(self) -> bool:
        """Whether the intervals support the verdict for new images of the same distribution."""
        if self.verdict == "helps":
            return self.gains[self.selected_index - 1].low > 0
        # With few changed predictions, `low` and `high` are clipped to bounds on the checked images.
        return self.verdict == "no_gain" and all(
            gain.high < MIN_RELEVANT_GAIN and (gain.is_exact or gain.high < gain.changed)
            for gain in self.gains
        )

    @property
    def has_drifted(self) -> bool | None:
        """Whether any drift test is significant, or `None` without a reference."""
        return any(window.has_drifted for window in self.drift_windows) if self.drift_windows else None


def _compute_min_gap(value: Estimate, reference: Estimate) -> float:
    """Return the lower bound of Newcombe's interval for the difference of two independent estimates."""
    margin = math.hypot(value.high - value.estimate, reference.estimate - reference.low)
    return reference.estimate - value.estimate - margin
