import copy

import pytest

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_cmf_equals_roid_with_a_kalman_filter(model):
    noise = 0.005 * 38_400 / sum(p.numel() for p in equations.get_norm_parameters(model))
    method = create("cmf", model, lr=0.01, noise=noise, hidden_decay=0.8, **FP32_CPU)
    roid = create("roid", model, lr=0.01, source_decay=1, **FP32_CPU)
    hidden = copy.deepcopy(equations.get_norm_parameters(model))
    v = 0
    betas = []
    for images in make_random_batches(6, 6, 5):
        assert_near(method(images), roid(images))
        theta = equations.get_norm_parameters(roid.model.network)
        equations.update_ema(hidden, equations.get_norm_parameters(model), 0.99)
        v = 0.99**2 * v + 0.005
        betas.append(max(0.89, 0.995 / (v + 0.995)))
        v *= betas[-1]
        equations.update_ema(hidden, theta, betas[-1])
        equations.update_ema(theta, hidden, 0.8)
    assert betas[:2] == pytest.approx([0.995, 0.99017], abs=1e-5)
    equations.assert_same_change(method.model.network, roid.model.network, model)
