import copy

import pytest
import torch
from torch import nn

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import InputError, create
from tta_methods.contract import make_random_batches, make_random_source

SOURCE_IMAGES = torch.stack([image for image, _ in make_random_source()])
SOURCE_OPTIONS = {"source": make_random_source(), "source_batch_size": 3, **FP32_CPU}


def create_cnn():
    torch.manual_seed(0)
    first = [nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    second = [nn.Conv2d(4, 6, 3, 2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)]
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 10)).eval()


def test_actmad_matches_its_equations():
    model = create_cnn()
    method = create("actmad", model, lr=0.05, mean=0, std=1, **SOURCE_OPTIONS)
    expected = copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
    sources = [model[:end](SOURCE_IMAGES).detach() for end in (2, 5)]
    for images in make_random_batches(6, 1, 5):
        assert_near(method(images), expected(images))
        loss = 0
        for end, source in zip((2, 5), sources, strict=True):
            x = expected[:end](images)
            loss += (x.mean(0) - source.mean(0)).abs().mean()
            if len(x) > 1:
                loss += (x.var(0) - source.var(0)).abs().mean()
        equations.step_optimizer(optimizer, loss)
    equations.assert_same_change(method.model.network, expected, model)


def test_actmad_rejects_another_image_size():
    method = create("actmad", create_cnn(), mean=0, std=1, **SOURCE_OPTIONS)
    with pytest.raises(InputError, match=r"source images' size.*\(4, 8, 8\), got \(4, 12, 12\)"):
        method(make_random_batches(2, side=48)[0])


def test_actmad_vit_matches_its_equations(model):
    method = create("actmad_vit", model, **SOURCE_OPTIONS)
    expected = copy.deepcopy(model)
    optimizer = equations.create_sgd(equations.get_norm_parameters(expected), 5e-3, nesterov=False)
    source = equations.compute_class_tokens(model, SOURCE_IMAGES).detach()
    for images in make_random_batches(6, 1, 5):
        g = equations.compute_class_tokens(expected, images)
        assert_near(method(images), expected.head(g[:, 32:]))
        loss = (g.mean(0) - source.mean(0)).square().mean()
        if len(g) > 1:
            loss += (g.std(0) - source.std(0)).square().mean()
        equations.step_optimizer(optimizer, 30 * loss)
    equations.assert_same_change(method.model.network, expected, model)
