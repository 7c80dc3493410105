"""When the deferred candidates run, and how the skipped ones are reported."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from tests.helpers.images import make_image, write_image
from tests.helpers.imbalanced_stream import label_rounds, make_predictions, make_stream
from tta_methods import check_adaptation, load_model
from tta_methods.data.classes import CIFAR10
from tta_methods.diagnostics.candidates import SOURCE, Candidate
from tta_methods.diagnostics.check_result import CheckResult
from tta_methods.diagnostics.check_summary import build_record, describe_skipped_candidates
from tta_methods.diagnostics.deferral import get_skip_reason
from tta_methods.diagnostics.drift import DriftWindow

FOA = Candidate("foa", is_deferred=True)
KEEL_WITH_TRAINING_PRIOR = Candidate("keel", "training", is_deferred=True)


def make_result(source_accuracy, keel_accuracy, is_labeled=True, drift_score=2, **cache_fields):
    cache, labels = make_stream([(source_accuracy,) * 2, (keel_accuracy,) * 2])
    cache = replace(cache, candidates=[SOURCE, Candidate("keel")], skipped_candidates=[FOA], **cache_fields)
    windows = [] if drift_score is None else [DriftWindow(0, len(labels), drift_score, 0)]
    return CheckResult(cache, dict(zip(cache.names, labels, strict=True)) if is_labeled else {}, windows)


@pytest.mark.parametrize(
    ("accuracies", "options", "expected"),
    [
        ((0.4, 0.45), {}, None),
        ((0.4, 0.7), {}, "sufficient_gain"),
        ((0.98, 0.98), {}, "small_loss"),
        ((0.4, 0.45), {"is_labeled": False}, "no_labels"),
        ((0.4, 0.45), {"drift_score": 0}, "no_shift"),
        ((0.4, 0.45), {"drift_score": None}, None),
        ((0.4, 0.45), {"drift_score": None, "source_prediction_counts": [1000, 950]}, "no_shift"),
    ],
)
def test_skip_reason_requires_a_shift_that_the_first_pass_does_not_repair(accuracies, options, expected):
    assert get_skip_reason(make_result(*accuracies, **options), FOA) == expected


@pytest.mark.parametrize(
    ("prior", "expected"), [([0.7, *[0.05] * 6], None), ([*[0.05] * 6, 0.7], "implausible_prior")]
)
def test_skip_reason_compares_the_training_prior_with_the_labels(prior, expected):
    assert get_skip_reason(make_result(0.4, 0.7, training_prior=prior), KEEL_WITH_TRAINING_PRIOR) == expected


def test_skipped_candidate_is_reported_and_widens_the_intervals():
    result = make_result(0.4, 0.7)
    record = build_record(result, [])
    assert [(row["method"], row["reason"]) for row in record["skipped_candidates"]] == [
        ("foa", "sufficient_gain")
    ]
    assert len(record["candidates"]) == 1 and describe_skipped_candidates(result).startswith("Not run: foa")
    complete_result = replace(result, cache=replace(result.cache, skipped_candidates=[]))
    assert result.gains[0].low < complete_result.gains[0].low


def test_deferred_candidate_keeps_the_sample_and_the_coverage():
    """It changes the images on which the first pass agrees, which are sampled at a lower rate."""
    cache, labels = make_stream([(0.5, 0.5), (0.55, 0.55)])
    predictions = np.r_[cache.predictions, make_predictions(labels, [(0.8, 0.3)], seed=1)]
    extended_cache = replace(cache, candidates=[*cache.candidates, FOA], predictions=predictions)
    accuracies = 100 * (predictions[..., 0] == labels).mean(1)
    results = [label_rounds(extended_cache, labels, seed, 1) for seed in range(100)]
    assert results[0].labels == label_rounds(cache, labels, 0, 1).labels
    gains, true_gain = [result.gains[1] for result in results], accuracies[2] - accuracies[0]
    assert sum(gain.low <= true_gain <= gain.high for gain in gains) >= 95
    assert np.mean([gain.estimate for gain in gains]) == pytest.approx(true_gain, abs=3)


def test_check_runs_a_deferred_candidate_once_labels_justify_it(
    balanced_checkpoint, tmp_path, monkeypatch, steps
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tta_methods.diagnostics.check_page._plot_charts", lambda *_: ())  # for speed
    images = torch.stack([to_tensor(make_image(seed)) for seed in range(32)])
    with torch.no_grad():
        unlikely_classes = load_model(balanced_checkpoint)(2 * images - 1).argmin(1).tolist()
    for seed in range(32):
        write_image(Path("camera", f"{seed}.png"), seed)
    rows = [f"{seed}.png,{CIFAR10[index]}\n" for seed, index in enumerate(unlikely_classes)]
    Path("labels.csv").write_text("image,class\n" + "".join(rows))
    options = {"num_workers": 0, "precision": "fp32", "batch_size": 16}

    report = check_adaptation(balanced_checkpoint, "camera", **options)
    assert "Not run: adma" in report.text and "Not run: adma" in report.page
    record = check_adaptation(balanced_checkpoint, "camera", labels="labels.csv", **options).record
    (deferred,) = (row for row in record["candidates"] if row["is_deferred"])
    assert deferred["method"] == "adma" and not record["skipped_candidates"]
    step_count = steps.count
    check_adaptation(balanced_checkpoint, "camera", labels="labels.csv", **options)
    assert steps.count == step_count and json.loads(Path("check/check.json").read_text()) == record

    named = check_adaptation(balanced_checkpoint, "camera", labels="labels.csv", methods="adma", **options)
    assert named.record["candidates"][0]["scores"] == deferred["scores"]
