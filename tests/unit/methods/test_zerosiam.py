import copy

import torch
from torch import nn

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_zerosiam_matches_its_equations(model):
    method = create("zerosiam", model, lr=0.3, predictor_lr=0.1, **FP32_CPU)
    expected = copy.deepcopy(model)
    predictor = torch.eye(32, requires_grad=True)
    groups = [{"params": equations.get_norm_parameters(expected)}, {"params": [predictor]}]
    optimizer = equations.create_sgd(groups, 0, nesterov=False)
    for images in make_random_batches(6, 6, 1, 5):
        z = equations.compute_features(expected, images)
        assert_near(method(images), expected.head(z))
        t = expected.head(z).softmax(1).detach()
        o = expected.head(z @ predictor.T).softmax(1)
        for group, lr in zip(optimizer.param_groups, (0.3, 0.1), strict=True):
            group["lr"] = lr * len(images) / 64
        loss = -o * o.log() + o * (o / t).log() + t * (t / o).log()
        equations.step_optimizer(optimizer, loss.sum(1).mean())
    equations.assert_same_change(method.model.network, expected, model)
    assert_near(method.predictor.weight, predictor)
    assert (predictor - torch.eye(32)).abs().max() > 0.01


def test_zerosiam_trains_its_predictor_before_a_convolutional_head():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 8, 8), nn.GroupNorm(1, 4), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 5, 1)]
    method = create("zerosiam", nn.Sequential(*layers, nn.Flatten()), mean=0, std=1, **FP32_CPU)
    method(make_random_batches(4)[0])
    assert not torch.equal(method.predictor.weight, torch.eye(4))
