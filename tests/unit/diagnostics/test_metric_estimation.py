"""Scores and verdicts on a stream with a 70 % class."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, recall_score

from tests.helpers.imbalanced_stream import label_rounds, make_predictions, make_stream
from tta_methods.diagnostics.candidates import build_label_prior_candidate
from tta_methods.diagnostics.check_page import _plot_class_distribution, _plot_confidence
from tta_methods.diagnostics.check_result import CheckResult, ReferencePredictions
from tta_methods.diagnostics.check_summary import build_gain_table, build_record, describe_verdict
from tta_methods.diagnostics.drift import DriftWindow
from tta_methods.diagnostics.metric_estimation import WeightedLabels

# Recall on the dominant class and on the others. Each candidate gains in one metric and loses in the other.
OPPOSED_RECALLS = [(0.6, 0.6), (0.95, 0.45), (0.3, 0.8)]
# Accuracy rises from 10 % to 65 %, which is still below the majority class's share.
COLLAPSED_RECALLS = [(0.04, 0.24), (0.82, 0.26)]


def make_reference(recall, is_held_out=True):
    labels = np.arange(490) % 7
    return ReferencePredictions(make_predictions(labels, [(recall, recall)])[0], labels, is_held_out)


def label_all(cache, labels, drift_windows=(), **fields):
    return CheckResult(cache, dict(zip(cache.names, labels.tolist(), strict=True)), drift_windows, **fields)


def test_scores_equal_scikit_learn_with_all_labels():
    cache, labels = make_stream(OPPOSED_RECALLS)
    result = label_all(cache, labels)
    for scores, predictions in zip(result.scores, cache.predictions[..., 0], strict=True):
        recalls = [recall.estimate for recall in scores.recall.values()]
        assert scores.accuracy.estimate == pytest.approx(100 * accuracy_score(labels, predictions))
        assert scores.balanced_accuracy[0] == pytest.approx(
            100 * balanced_accuracy_score(labels, predictions)
        )
        assert recalls == pytest.approx(100 * recall_score(labels, predictions, average=None))
    assert result.majority_scores.accuracy.estimate == pytest.approx(100 * (labels == 0).mean())
    assert result.majority_scores.balanced_accuracy.estimate == pytest.approx(100 / 7)


@pytest.mark.parametrize(("metric", "expected"), [("accuracy", "norm"), ("balanced_accuracy", "neo")])
def test_verdict_follows_the_deciding_metric(metric, expected):
    result = label_all(*make_stream(OPPOSED_RECALLS), metric=metric)
    assert (result.verdict, result.selected_candidate.method) == ("helps", expected)
    assert f"{expected} (recommended)" in [row["Method"] for row in build_gain_table(result)]
    assert build_record(result, [])["candidates"][0]["estimate"] > 15  # always in accuracy


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
def test_intervals_cover_the_truth_over_200_samples(metric):
    cache, labels = make_stream(OPPOSED_RECALLS)
    truth, is_covered, accuracies = label_all(cache, labels, metric=metric), defaultdict(list), []
    for seed in range(200):
        result = label_rounds(cache, labels, seed, 1 + seed % 2, metric=metric)
        actual, expected = result.scores[1], truth.scores[1]
        pairs = {
            "accuracy": (actual.accuracy, expected.accuracy),
            "balanced_accuracy": (actual.balanced_accuracy, expected.balanced_accuracy),
            "majority": (result.majority_scores.accuracy, truth.majority_scores.accuracy),
            "gain": (result.gains[1], truth.gains[1]),
        } | {index: (recall, expected.recall[index]) for index, recall in actual.recall.items()}
        for name, (interval, exact) in pairs.items():
            is_covered[name].append(interval.low <= exact.estimate <= interval.high)
        accuracies.append(actual.accuracy.estimate)
        if result.verdict == "helps":
            assert truth.gains[result.selected_index - 1].estimate > -2
    assert min(map(np.mean, is_covered.values())) >= 0.92
    assert np.mean(accuracies) == pytest.approx(truth.scores[1].accuracy.estimate, abs=1)


def test_verdict_in_balanced_accuracy_allows_for_classes_without_a_label():
    cache, labels = make_stream(OPPOSED_RECALLS[:2])
    cache = replace(cache, sampling_keys=cache.sampling_keys + (labels > 0))
    requested = CheckResult(cache, {}, []).requested_indices
    result = CheckResult(
        cache, {cache.names[index]: 0 for index in requested}, [], metric="balanced_accuracy"
    )
    assert result.gains[0].estimate > 20 and result.verdict == "unclear"
    assert "They lack 6 of the model's classes" in describe_verdict(result)


def test_verdict_says_to_retrain_far_below_the_reference():
    cache, labels = make_stream(COLLAPSED_RECALLS)
    result = label_all(cache, labels, reference=make_reference(0.78))
    summary = describe_verdict(result)
    assert (result.verdict, result.needs_retraining) == ("helps", True)
    assert summary.startswith("Adapting is not enough: retrain") and "Always predicting 'class 0'" in summary
    samples = [label_rounds(cache, labels, seed, 2, reference=result.reference) for seed in range(20)]
    assert sum(sample.needs_retraining is True for sample in samples) >= 18
    assert all(sample.requested_indices for sample in samples if sample.needs_retraining is None)


def test_verdict_rules_out_retraining_only_by_an_interval():
    cache, labels = make_stream([(0.4, 0.4), (0.66, 0.66), (0.66, 0.66)])
    reference = make_reference(0.8)
    assert label_all(cache, labels, reference=reference).needs_retraining
    samples = [label_rounds(cache, labels, seed, 1, reference=reference) for seed in range(20)]
    assert any(sample.shortfall is None for sample in samples)
    assert not any(sample.needs_retraining is False for sample in samples)
    cache, labels = make_stream([(0.4, 0.4), (0.95, 0.95)])
    assert label_rounds(cache, labels, 0, 6, reference=reference).needs_retraining is False


def test_verdict_does_not_say_to_retrain_near_the_reference():
    cache, labels = make_stream([(0.4, 0.4), (0.78, 0.78)])
    assert label_all(cache, labels).needs_retraining is None
    assert label_all(cache, labels, reference=make_reference(0.8)).needs_retraining is False
    samples = [label_rounds(cache, labels, seed, 1, reference=make_reference(0.8)) for seed in range(20)]
    assert not any(sample.needs_retraining for sample in samples)


@pytest.mark.parametrize(("drift_score", "expected"), [(0, False), (2, True)])
def test_verdict_trusts_training_accuracy_only_with_drift(drift_score, expected):
    windows = [DriftWindow(0, 1000, drift_score, 0)]
    result = label_all(*make_stream([(0.6, 0.6)] * 2), windows, reference=make_reference(1, False))
    assert result.needs_retraining is expected


def test_label_prior_candidate_has_the_frequencies_of_the_labels():
    labels = WeightedLabels(dict(enumerate([0] * 70 + [1] * 30)), dict.fromkeys(range(100), 5), 3)
    prior = [float(value) for value in build_label_prior_candidate(labels, 3).class_shares.split(",")]
    assert prior == pytest.approx([70, 30, 0], abs=0.5) and prior[2] > 0
    labels = WeightedLabels({index: index % 3 for index in range(100)}, dict.fromkeys(range(100), 5), 3)
    assert build_label_prior_candidate(labels, 3) is None


def test_scores_leave_out_the_ignored_points_of_label_maps():
    labels = WeightedLabels({0: np.array([0, 1, -100, -100]), 1: np.array([0, 0, 1, 1])}, {0: 1, 1: 1}, 2)
    scores = labels.estimate_scores(np.zeros((2, 4), int), labels.has_class)
    assert (scores.accuracy.estimate, scores.recall[0].estimate, scores.recall[1].estimate) == (50, 100, 0)


def test_charts_show_every_prediction_and_source_on_top():
    cache, _ = make_stream(OPPOSED_RECALLS, class_count=12)
    bins = np.array_split(np.arange(1000), 2)
    figure = _plot_class_distribution(cache, 0, range(10), bins)
    assert figure.legends[0].get_texts()[-1].get_text() == "all other classes"
    assert figure.axes[0].dataLim.ymax == pytest.approx(100)
    source_line, *lines = _plot_confidence(cache, bins).axes[0].lines
    assert source_line.get_zorder() > max(line.get_zorder() for line in lines)
