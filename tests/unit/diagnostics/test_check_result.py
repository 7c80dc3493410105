"""What a verdict may claim, on predictions whose true gain is known."""

import numpy as np
import pytest

from tta_methods.diagnostics.candidates import SOURCE, Candidate
from tta_methods.diagnostics.check_page import write_check_page
from tta_methods.diagnostics.check_result import CheckResult
from tta_methods.diagnostics.check_summary import build_gain_table, build_record, describe_verdict
from tta_methods.diagnostics.labels import UNRECOGNIZED_LABEL
from tta_methods.diagnostics.prediction_cache import Features, PredictionCache
from tta_methods.label_space import LabelSpace


def make_cache(fixed_count, broken_count, image_count, seed=0, point_count=1):
    """Every true class is 0. `norm` corrects the first images and misclassifies the following ones."""
    predictions = np.zeros((2, image_count, point_count), int)
    predictions[0, :fixed_count] = 1
    predictions[1, fixed_count : fixed_count + broken_count] = 1
    return PredictionCache(
        [SOURCE, Candidate("norm")],
        LabelSpace(2, ["cat", "dog"]),
        "tiny",
        False,
        0,
        [image_count, 0],
        [f"{index}.png" for index in range(image_count)],
        np.random.default_rng(seed).random(image_count),
        predictions,
        np.ones((2, image_count)),
        Features(np.zeros((image_count, 1)), np.zeros((image_count, 1))),
        {},
    )


def label_images(cache, indices):
    return CheckResult(cache, {cache.names[index]: 0 for index in indices}, [])


@pytest.mark.parametrize("labelled_count", [100, 67], ids=["all_images", "all_disagreements"])
@pytest.mark.usefixtures("skip_rendering")
def test_verdict_states_an_exact_gain(labelled_count, tmp_path):
    result = label_images(make_cache(40, 27, 100), range(labelled_count))
    record = build_record(result, [])
    assert (record["verdict"], result.selected_candidate.method) == ("helps", "norm")
    assert all(index >= labelled_count for index in result.requested_indices)
    assert record["candidates"][0]["is_exact"] and record["candidates"][0]["estimate"] == 13
    assert not record["applies_to_new_images"] and build_gain_table(result)[0]["Gain"] == "+13.0 (exact)"
    write_check_page(result, "", None, tmp_path / "check.html")
    for text in (record["summary"], (tmp_path / "check.html").read_text()):
        assert "gains exactly 13.0 points" in text and "too few images to tell" in text


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((4, 5, 20), "exactly -5.00"), ((21, 20, 200), "exactly +0.50"), ((0, 0, 20), "none changes")],
)
def test_verdict_limits_no_gain_to_the_checked_images(counts, expected):
    result = label_images(make_cache(*counts), range(counts[2]))
    summary = describe_verdict(result)
    assert f"On these {counts[2]} images" in summary and "too few images to tell" in summary
    assert expected in summary
    assert (result.verdict, build_record(result, [])["applies_to_new_images"]) == ("no_gain", False)


@pytest.mark.parametrize(("counts", "expected"), [((300, 80), "helps"), ((80, 300), "no_gain")])
def test_verdict_extends_to_new_images_given_enough_images(counts, expected):
    record = build_record(label_images(make_cache(*counts, 1000), range(1000)), [])
    assert (record["verdict"], record["applies_to_new_images"]) == (expected, True)
    assert "too few" not in record["summary"]


@pytest.mark.parametrize(
    "indices", [range(100), range(17), range(100, 420)], ids=["source_errors", "rare_class", "source_correct"]
)
@pytest.mark.parametrize("point_count", [1, 4], ids=["classifier", "segmenter"])
def test_verdict_is_withheld_for_selected_labels(indices, point_count):
    result = label_images(make_cache(100, 320, 1000, point_count=point_count), indices)
    record = build_record(result, [])
    assert (record["verdict"], result.selected_candidate) == ("unclear", SOURCE)
    assert (record["unclear_reason"], record["used_labels"]) == ("incomplete_sample", 0)
    assert record["candidates"][0]["estimate"] is None and "Gain" not in build_gain_table(result)[0]
    assert "neither the requested sample nor all images" in record["summary"]


def test_verdict_is_withheld_for_a_partly_labelled_sample():
    cache = make_cache(200, 220, 1000)
    requested = label_images(cache, []).requested_indices
    skipped = [index for index in requested if 200 <= index < 420]
    result = label_images(cache, set(requested) - set(skipped))
    assert (result.verdict, result.requested_indices) == ("unclear", skipped)
    assert f"Round 1 lacks {len(skipped)} of its 30 labels" in describe_verdict(result)


def test_verdict_ignores_labels_outside_the_sample():
    cache = make_cache(100, 320, 1000)
    requested = label_images(cache, []).requested_indices
    expected, result = label_images(cache, requested), label_images(cache, [*requested, *range(100)])
    assert (result.verdict, result.gains) == (expected.verdict, expected.gains)
    assert "labels are not used" in describe_verdict(result)


def test_verdict_ignores_a_partly_labelled_second_round():
    cache = make_cache(200, 200, 1000)
    first = label_images(cache, []).requested_indices
    after_first = label_images(cache, first)
    result = label_images(cache, [*first, *(index for index in after_first.requested_indices if index < 200)])
    assert (result.verdict, result.gains) == ("unclear", after_first.gains)
    assert result.requested_indices == [index for index in after_first.requested_indices if index >= 200]


def test_verdict_bounds_false_positives_over_all_rounds():
    false_positive_count = 0
    for seed in range(100):
        cache = make_cache(200, 200, 400, seed)
        order = cache.get_shuffled_indices(cache.get_disagreement_mask())
        results = (label_images(cache, order[:count]) for count in range(30, 181, 30))
        false_positive_count += any(result.verdict == "helps" for result in results)
    assert false_positive_count <= 5


def label_sample(cache, get_label):
    requested = label_images(cache, []).requested_indices
    return CheckResult(cache, {cache.names[index]: get_label(index) for index in requested}, [])


def test_verdict_accepts_a_round_with_unrecognized_images():
    cache = make_cache(400, 20, 1000)
    skipped = label_images(cache, []).sample.disagreement.missing_indices[:2]
    result = label_sample(cache, lambda index: UNRECOGNIZED_LABEL if index in skipped else 0)
    assert (result.verdict, result.gains[0].labels, result.requested_indices) == ("helps", 28, [])
    assert '"cannot tell" (2)' in describe_verdict(result)


@pytest.mark.parametrize("is_census", [False, True])
def test_verdict_is_not_biased_by_skipping_the_errors_of_a_candidate(is_census):
    cache = make_cache(200, 220, 1000)
    labels = [UNRECOGNIZED_LABEL if 200 <= index < 420 else 0 for index in range(1000)]
    result = label_sample(cache, labels.__getitem__)
    if is_census:
        result = CheckResult(cache, dict(zip(cache.names, labels, strict=True)), [])
        assert result.gains[0].get_stream_bounds() == pytest.approx((-2, 42))
    assert result.verdict == "unclear" and result.gains[0].estimate > 20


def test_verdict_is_withheld_if_no_image_is_recognized():
    result = label_sample(make_cache(2, 2, 6), lambda _: UNRECOGNIZED_LABEL)
    assert build_record(result, [])["unclear_reason"] == "unrecognized_images" and not result.scores


def test_sample_reuses_labels_of_the_disagreements_alone():
    """Release 0.4.0 requested only those."""
    cache = make_cache(400, 20, 1000)
    result = label_images(cache, cache.get_shuffled_indices(np.arange(1000) < 420)[:30])
    assert (result.verdict, len(result.sample.used_indices), result.scores) == ("helps", 30, [])
    assert min(result.requested_indices) >= 420
