from typing import get_args

import numpy as np
import pytest

from tta_methods.data.label_shift import LabelShift, apply_label_shift

LABEL_SHIFTS = get_args(LabelShift)[1:]


@pytest.mark.parametrize("seed", range(4))
def test_apply_label_shift_gives_the_named_class_distribution(seed):
    labels = np.random.default_rng(seed).integers(0, 6, 3000) * 7
    streams = {name: labels[apply_label_shift(name, labels, 480, seed)] for name in LABEL_SHIFTS}
    changes = {name: np.count_nonzero(np.diff(stream)) for name, stream in streams.items()}
    counts = {name: np.unique(stream, return_counts=True)[1] for name, stream in streams.items()}
    assert changes["shuffled"] > 360 and changes["sorted"] == 5 and 40 < changes["runs"] < 66
    assert 10 < counts["long_tail"].max() / counts["long_tail"].min() < 45 and len(counts["long_tail"]) == 6
    assert len(counts["two_classes"]) == 2 and changes["two_classes"] > 200 and changes["one_class"] == 0
    first, second = np.split(streams["varied_then_one"], 2)
    assert len(set(first)) == 6 and set(second) == set(streams["one_class"])
    other_domain = labels[:1000]
    assert other_domain[apply_label_shift("one_class", other_domain, 9, seed)][0] == second[0]


@pytest.mark.parametrize("label_shift", LABEL_SHIFTS)
@pytest.mark.parametrize("size", [1, 2, 5, 60])
def test_apply_label_shift_returns_distinct_indices(label_shift, size):
    for seed in range(5):
        labels = np.random.default_rng(seed).integers(0, 1 + 3 * seed, size)
        order = apply_label_shift(label_shift, labels, max_count := max(1, size - seed), seed)
        assert 0 < len(set(order)) == len(order) <= max_count
