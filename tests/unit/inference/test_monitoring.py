from collections import Counter

import numpy as np
import pytest
import torch

from tests.helpers.patterns import draw_images, draw_labels, reduce_contrast
from tests.helpers.predictors import (
    create_pattern_predictor,
    draw_frames,
    get_pattern_statistics,
    stack_probabilities,
)
from tta_methods import InputError
from tta_methods.inference.drift_alarm import DriftAlarm
from tta_methods.inference.monitoring import COMPARISON_STRIDE, WINDOW_SIZE

CLEAN, SHIFTED = draw_frames(96), draw_frames(96, seed=1, is_shifted=True)


def update_alarm(alarm, images):
    for batch in images.split(4):
        alarm.update(batch)
    return alarm.is_active, alarm.shift_count


def test_drift_alarm_counts_each_shift_and_clears_on_the_source_domain():
    alarm, images = DriftAlarm(get_pattern_statistics().input), draw_images(draw_labels(100))
    assert update_alarm(alarm, images) == (False, 0)
    assert update_alarm(alarm, reduce_contrast(images)) == (True, 1)
    assert update_alarm(alarm, reduce_contrast(images)) == (True, 1)
    assert update_alarm(alarm, images * torch.tensor([1, 0.3, 1]).view(3, 1, 1)) == (True, 2)
    assert update_alarm(alarm, images) == (False, 2)


def test_drift_alarm_ignores_a_single_class_and_isolated_outliers():
    images = draw_images(torch.full((200,), 3))
    images[::10] = 0
    assert update_alarm(DriftAlarm(get_pattern_statistics().input), images) == (False, 0)


def test_get_metrics_describes_the_recent_window():
    predictor = create_pattern_predictor("source", batch_size=96)
    assert predictor.get_metrics().mean_confidence is None
    predictions = predictor(SHIFTED + 6 * CLEAN)[-WINDOW_SIZE:]
    metrics, labels = predictor.get_metrics(), Counter(prediction.label for prediction in predictions)
    assert (metrics.window_image_count, metrics.image_count) == (WINDOW_SIZE, 7 * 96)
    assert metrics.mean_confidence == pytest.approx(np.mean([p.confidence for p in predictions]))
    assert metrics.class_distribution == {label: count / WINDOW_SIZE for label, count in labels.items()}
    assert (metrics.drift_alarm, metrics.drift_count, metrics.active_corrections) == (False, 1, ())
    assert 0 < metrics.latency_p50_seconds <= metrics.latency_p95_seconds


def test_shadow_mode_returns_the_source_and_records_the_adapted_prediction():
    shadowed, adapted = create_pattern_predictor(shadow=True), create_pattern_predictor()
    predictions, expected_shadows = shadowed(SHIFTED), adapted(SHIFTED)
    expected = create_pattern_predictor("source")(SHIFTED)
    assert predictions and {prediction.answered_by for prediction in predictions} == {"source"}
    assert np.array_equal(stack_probabilities(predictions), stack_probabilities(expected))
    assert [prediction.shadow for prediction in predictions] == expected_shadows
    differs = np.array([prediction.index != prediction.shadow.index for prediction in predictions])
    assert shadowed.get_metrics().source_disagreement == pytest.approx(differs.mean()) and differs.any()
    assert adapted.get_metrics().source_disagreement == pytest.approx(differs[::COMPARISON_STRIDE].mean())
    assert "input_alignment" in adapted.get_metrics().active_corrections
    assert "shadow mode" in str(shadowed.status()) and shadowed.status().images_from_source == 96


@pytest.mark.parametrize("method", ["keel", "tent"])
def test_adapt_false_changes_neither_later_predictions_nor_the_window(method, model):
    options = {"model": model, "source_statistics": "none", "image_size": 32} if method == "tent" else {}
    predictor, reference = (create_pattern_predictor(method, **options) for _ in range(2))
    predictor(SHIFTED[:19]), reference(SHIFTED[:19])
    assert predictor(CLEAN[:11], adapt=False) == predictor(CLEAN[:11], adapt=False)
    assert predictor.get_metrics().window_image_count == 19
    assert predictor(SHIFTED[19:48]) == reference(SHIFTED[19:48])


def test_frozen_predictor_is_monitored_and_keeps_its_state():
    events = []
    predictor = create_pattern_predictor(adapt=False, on_drift=events.append)
    assert predictor(SHIFTED) == predictor(SHIFTED)
    assert [metrics.drift_alarm for metrics in events] == [True]
    assert predictor.status().update_count == 0 and "frozen" in str(predictor.status())


def test_on_fallback_may_use_the_predictor_and_its_error_loses_no_prediction(monkeypatch, caplog):
    events = []

    def handle_fallback(metrics):
        events.append((metrics.is_falling_back, predictor.status().fallbacks))
        raise RuntimeError("The notification failed.")

    monkeypatch.setattr("tta_methods.fallback.policy.detect_collapse", lambda *_: "a simulated collapse")
    predictor = create_pattern_predictor(on_fallback=handle_fallback, max_class_imbalance=1)
    assert len(predictor(CLEAN)) == 96
    assert events == [(True, 1)] and "The notification failed." in caplog.text
    assert predictor.get_metrics().active_corrections == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_drift": print, "source_statistics": "none"}, "on_drift requires source statistics"),
        ({"on_fallback": print, "guard": False}, "on_fallback requires the guard"),
        ({"on_drift": "print"}, "on_drift must be"),
        ({"snapshot_count": 0}, "snapshot_count"),
        ({"snapshot_interval": -1}, "snapshot_interval"),
    ],
)
def test_predictor_rejects_invalid_serving_options(options, message):
    with pytest.raises(InputError, match=message):
        create_pattern_predictor(**options)
