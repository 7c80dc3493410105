import math

import pytest
import torch

from tests.helpers.equations import assert_near
from tta_methods.ops.alignment_selection import (
    AlignmentSelection,
    compute_centroid_similarity,
    compute_certainty,
)


def run_selection(selection, gains, image_count, batch_size, noise=0.05):
    """Return the number of probed images."""
    generator, probed_count = torch.Generator().manual_seed(0), 0
    for _ in range(image_count // batch_size):
        is_due = selection.is_probe_due(batch_size)
        selection.advance(batch_size)
        if is_due:
            size = selection.get_probe_size(batch_size)
            selection.update(
                torch.tensor(gains)[:, None] + noise * torch.randn(len(gains), size, generator=generator)
            )
            probed_count += size
    return probed_count


def test_scores_match_equations():
    certainty = compute_certainty(torch.tensor([[0.25, 0.25, 0.25, 0.25], [0.5, 0.5, 1e-20, 1e-20]]).log())
    assert_near(certainty, torch.tensor([0, 1 - math.log(2) / math.log(4)]))
    assert_near(compute_centroid_similarity(torch.tensor([[3.0, 4.0]]), torch.eye(2)), torch.tensor([0.8]))


@pytest.mark.parametrize(("mean_gain", "expected"), [(0.14, 0), (0.16, 1)])
def test_entry_needs_margin_plus_standard_error(mean_gain, expected):
    selection = AlignmentSelection(2, margin=0.05)
    gains = mean_gain + 0.1 * math.sqrt(7) * torch.tensor([1.0, -1.0] * 4)  # the standard error is 0.1
    selection.update(torch.stack([torch.zeros(8), gains]))
    assert selection.selected == expected


@pytest.mark.parametrize("batch_size", [1, 16, 64])
def test_selection_follows_best_candidate_within_budget(batch_size):
    selection = AlignmentSelection(3, margin=0.05)
    for gains, expected in (([0, 0.3, 0.1], 1), ([0, -0.3, -0.2], 0), ([0, 0.1, 0.4], 2)):
        probed_count = run_selection(selection, gains, 512, batch_size)
        assert selection.selected == expected and probed_count / 512 <= 0.2


def test_selected_candidate_stays_until_half_of_margin():
    selection = AlignmentSelection(2, margin=0.05)
    for gain, expected in ((0.04, 0), (0.2, 1), (0.04, 1), (0.02, 0)):
        run_selection(selection, [0, gain], 512, 16, noise=0)
        assert selection.selected == expected


def test_restart_discards_evidence_and_requests_probe():
    selection = AlignmentSelection(2, margin=0.05)
    run_selection(selection, [0, 0.3], 16, 16)
    assert selection.selected == 1 and not selection.is_probe_due(16)
    selection.restart(torch.tensor(True))
    assert selection.selected == 0 and selection.is_probe_due(16)
