import numpy as np
import torch

from tta_methods.diagnostics.drift import compute_pixel_statistics, detect_drift
from tta_methods.diagnostics.prediction_cache import Features


def make_features(generator, count, shift=0):
    return Features(generator.normal(shift, size=(count, 8)), generator.exponential(size=(count, 5)))


def test_detect_drift_locates_a_shift_and_bounds_false_alarms():
    generator = np.random.default_rng(0)
    stream = make_features(generator, 300, np.repeat([0, 1, 0], 100)[:, None])
    windows = detect_drift(stream, make_features(generator, 60))
    assert [(window.start, window.has_drifted) for window in windows[1:]] == [
        (0, False),
        (100, True),
        (200, False),
    ]
    alarms = [
        detect_drift(make_features(generator, 30), make_features(generator, 30))[0].has_drifted
        for _ in range(100)
    ]
    assert sum(alarms) <= 3


def test_detect_drift_accepts_identical_images():
    pixel_statistics = compute_pixel_statistics(torch.zeros(40, 3, 8, 8)).numpy()
    assert not detect_drift(*[Features(np.ones((40, 4)), pixel_statistics)] * 2)[0].has_drifted
