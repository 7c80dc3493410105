import random

import numpy as np
import pytest

from tta_methods import InputError
from tta_methods.benchmark.ordering import Ordering
from tta_methods.benchmark.segments import plan_segments
from tta_methods.config.loader import load_config
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.metrics import compute_calibration_error

LABELS = np.random.default_rng(0).integers(0, 5, 400)


def format_plan(options, types="fog,snow"):
    """Return the plan as text, with | for a reset."""
    segments = plan_segments(load_config("folder/tent", ["CORRUPTION.TYPE", types, *options.split()]))
    return " ".join(
        "| " * segment.reset + "+".join(f"{name}{level}" for name, level in segment.domains)
        for segment in segments
    )


def compute_order(options, seed=1):
    return Ordering.from_config(load_config("folder/tent", options.split())).compute_order(LABELS, seed)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "fog5 snow5"),
        ("CORRUPTION.SEVERITY 5,1", "fog5 snow5 | fog1 snow1"),
        ("CORRUPTION.SEVERITY 5,1 CORRUPTION.SEVERITY_LOOP inner", "fog5 fog1 snow5 snow1"),
        ("CORRUPTION.ROUNDS 2", "fog5 snow5 fog5 snow5"),
        ("SETTING reset_each_shift CORRUPTION.ROUNDS 2", "fog5 | snow5 | fog5 | snow5"),
        (
            "SETTING reset_each_shift_correlated CORRUPTION.SEVERITY 5,1 CORRUPTION.SEVERITY_LOOP inner",
            "fog5 fog1 | snow5 snow1",
        ),
        ("SETTING mixed_domains CORRUPTION.SEVERITY 5,1", "fog5+snow5 | fog1+snow1"),
        ("SETTING gradual CORRUPTION.SEVERITY 2", "fog2 fog1 snow1 snow2 snow1"),
        (
            "SETTING gradual_correlated CORRUPTION.SEVERITY 2 CORRUPTION.FULL_RAMP True",
            "fog1 fog2 fog1 snow1 snow2 snow1",
        ),
        ("CORRUPTION.ORDER 0", "snow5 fog5"),
    ],
)
def test_plan_segments_follows_the_setting(options, expected):
    assert format_plan(options) == expected


def test_plan_segments_gives_both_gradual_variants_and_ten_orders():
    all_corruptions = ",".join(STANDARD_CORRUPTIONS)
    assert len(format_plan("SETTING gradual", all_corruptions).split()) == 131
    assert len(format_plan("SETTING gradual CORRUPTION.FULL_RAMP True", all_corruptions).split()) == 135
    orders = {
        tuple(format_plan(f"CORRUPTION.ORDER {number}", all_corruptions).split()) for number in range(10)
    }
    assert len(orders) == 10 and all(
        sorted(order) == sorted(f"{name}5" for name in STANDARD_CORRUPTIONS) for order in orders
    )
    assert format_plan("CORRUPTION.ORDER 0", all_corruptions).startswith(
        "brightness5 pixelate5 gaussian_noise5"
    )


def test_ordering_shuffles_samples_and_sorts():
    assert compute_order("").tolist() == list(range(400))
    expected, generator = list(range(400)), random.Random(3)
    generator.shuffle(expected)
    assert compute_order("CORRUPTION.SHUFFLE True", seed=3).tolist() == expected
    assert compute_order("CORRUPTION.SAMPLE 50", seed=3).tolist() == generator.sample(expected, 50)
    assert compute_order("SETTING correlated").tolist() == sorted(range(400), key=LABELS.__getitem__)


@pytest.mark.parametrize("concentration", [0.001, 0.1, 10])
@pytest.mark.parametrize("seed", range(4))
def test_dirichlet_ordering_is_a_permutation_with_few_label_changes(concentration, seed):
    order = compute_order(f"SETTING correlated TEST.DELTA_DIRICHLET {concentration}", seed)
    assert sorted(order) == list(range(400))
    runs = 1 + np.count_nonzero(np.diff(LABELS[order]))
    assert (20 if concentration == 10 else 5) <= runs <= (8 if concentration == 0.001 else 25)


def test_dirichlet_ordering_rejects_too_few_images():
    with pytest.raises(InputError, match="cannot spread 20 images"):
        compute_order("SETTING correlated TEST.DELTA_DIRICHLET 0.1 CORRUPTION.SAMPLE 20")


def test_calibration_error_matches_its_definition():
    generator = np.random.default_rng(0)
    confidences, right = generator.random(500), generator.random(500) < 0.6
    bins = [(confidences > k / 15) & (confidences <= (k + 1) / 15) for k in range(15)]
    expected = sum(in_bin.mean() * abs(right[in_bin].mean() - confidences[in_bin].mean()) for in_bin in bins)
    assert compute_calibration_error(right, np.ones(500, bool), confidences) == pytest.approx(100 * expected)
