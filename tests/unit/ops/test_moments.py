import pytest
import torch

from tta_methods.ops.moments import RunningMoments


@pytest.mark.parametrize("batch_sizes", [[1], [5], [0, 1, 7, 0, 2]])
def test_running_moments_equal_the_two_pass_moments(batch_sizes):
    rows = 1e4 + torch.randn(sum(batch_sizes), 3, generator=torch.Generator().manual_seed(0))
    running = RunningMoments()
    for batch in rows.split(batch_sizes):
        running.add_rows(batch)
    deviations = rows.double() - rows.double().mean(0)
    expected_std = (deviations.square().sum(0) / max(1, len(rows) - 1)).sqrt()
    torch.testing.assert_close(running.compute_moments(), torch.stack([rows.mean(0), expected_std.float()]))
