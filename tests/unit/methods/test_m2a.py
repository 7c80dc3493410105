import copy
from itertools import combinations

import torch
from torch import nn

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import mask_random_square
from tta_methods.runtime.generator import Generator


def test_m2a_matches_its_equations(model):
    method = create("m2a", model, optimizer="SGD", lr=0.01, **FP32_CPU)
    student = copy.deepcopy(model)
    draws = Generator(1)
    optimizer = equations.create_sgd(equations.get_norm_parameters(student.blocks[0]), 0.01)
    for images in make_random_batches(6, 6, 5):
        z = [equations.compute_logits(student, images)]
        for side in (10, 14):  # √(0.1 · 32²) and √(0.2 · 32²)
            masked = images.clone()
            corners = (draws.uniform(2, len(images)) * (33 - side)).long()
            for image, (top, left) in zip(masked, corners.T, strict=True):
                image[:, top : top + side, left : left + side] = 0
            z.append(equations.compute_logits(student, masked))
        loss = sum(equations.cross_entropy(a.detach(), b).mean() for a, b in combinations(z, 2))
        equations.step_optimizer(optimizer, loss + sum(equations.entropy(logits).mean() for logits in z) / 3)
        assert_near(method(images), z[0])
    equations.assert_same_change(method.model.network, student, model)


def test_m2a_normalizes_each_view_with_its_own_batch_statistics():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(16, 5)).eval()
    method = create("m2a", model, mean=0, std=1, batch_norm="batch", optimizer="SGD", lr=0.1, **FP32_CPU)
    expected = copy.deepcopy(model).train()
    generator = Generator(1)
    optimizer = equations.create_sgd(list(expected[1].parameters()), 0.1)
    for images in make_random_batches(6, 6, 5):
        views = [images, *(mask_random_square(images, ratio, generator) for ratio in (0.1, 0.2))]
        logits = [expected(view) for view in views]
        loss = sum(
            equations.cross_entropy(first.detach(), second).mean()
            for first, second in combinations(logits, 2)
        )
        equations.step_optimizer(optimizer, loss + sum(equations.entropy(view).mean() for view in logits) / 3)
        assert_near(method(images), logits[0])
    assert_near(method.model.network[1].weight, expected[1].weight)
