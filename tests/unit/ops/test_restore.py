import pytest
import torch
from torch import nn

from tta_methods.ops.restore import StochasticRestore
from tta_methods.runtime.finite_check import FiniteCheck
from tta_methods.runtime.generator import Generator


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_restore_samples_each_scalar_independently(rate):
    parameter = nn.Parameter(torch.zeros(2, 4))
    restore = StochasticRestore([parameter], rate, Generator(1), FiniteCheck())
    picks = []
    for _ in range(3000):
        parameter.data.fill_(1)
        restore()
        picks.append(1 - parameter.detach().flatten())
    picks = torch.stack(picks)
    assert (picks.mean(0) - rate).abs().max() < 4 * (rate * (1 - rate) / 3000) ** 0.5
    assert (picks.T.corrcoef() - torch.eye(8)).abs().max() < 0.08
