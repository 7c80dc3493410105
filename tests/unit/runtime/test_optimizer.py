import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tta_methods import OptimSettings
from tta_methods.runtime.optimizer import Optimizer


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({}, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True)),
        ({"momentum": 0}, lambda p: torch.optim.SGD(p, 0.1)),
        ({"nesterov": False, "weight_decay": 0.1}, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1)),
        ({"optimizer": "adam", "beta": 0.5}, lambda p: torch.optim.Adam(p, 0.1, betas=(0.5, 0.999))),
    ],
)
def test_optimizer_matches_torch_and_ignores_skipped_steps(settings, reference):
    torch.manual_seed(0)
    ours, expected, unused = (nn.Parameter(torch.ones(37)) for _ in range(3))
    optimizer, plain = (
        Optimizer([unused, ours], OptimSettings(lr=0.1, **settings), None),
        reference([expected]),
    )
    for _ in range(4):
        ours.grad = torch.full((37,), torch.nan)
        optimizer.step(1, skip=torch.ones(()))
        expected.grad = torch.randn(37)
        ours.grad = expected.grad.clone()
        optimizer.step(1, skip=torch.zeros(()))
        plain.step()
        assert_close(ours, expected)
    assert (unused == 1).all()
