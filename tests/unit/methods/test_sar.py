import copy
import math

import pytest
import timm
import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import create_tiny_vit, make_random_batches


@pytest.mark.parametrize(("recovery_loss", "recovers"), [(0, False), (0.62, True)])
def test_sar_matches_its_equations(model, recovery_loss, recovers):
    method = create("sar", model, lr=0.02, recovery_loss=recovery_loss, **FP32_CPU)
    student = copy.deepcopy(model)
    trained = equations.get_norm_parameters(student.blocks[0])
    margin = 0.4 * math.log(10)
    e = None
    recoveries = 0
    optimizer = equations.create_sgd(trained, 0.02, nesterov=False)
    for images in make_random_batches(*[4, 1] * 5):
        z = equations.forward_vit(student, images)[0]
        theta = [p.data.clone() for p in trained]
        first = equations.entropy(z) < margin
        g = torch.autograd.grad(equations.entropy(z)[first].mean(), trained)
        for p, gradient in zip(trained, g, strict=True):
            p.data += 0.05 * gradient / (torch.cat(g).norm() + 1e-12)
        h = equations.entropy(equations.forward_vit(student, images)[0])[first]
        loss = h[h < margin].mean()
        optimizer.zero_grad()
        loss.backward()
        equations.update_ema(trained, theta, 0)
        optimizer.step()
        if not loss.isnan():
            e = loss.item() if e is None else 0.9 * e + 0.1 * loss.item()
        if e is not None and e < recovery_loss:
            equations.update_ema(student.parameters(), model.parameters(), 0)
            optimizer = equations.create_sgd(trained, 0.02, nesterov=False)
            e = None
            recoveries = recoveries + 1
        assert_near(method(images), z)
    assert bool(recoveries) == recovers
    equations.assert_same_change(method.model.network, student, model)


def test_sar_freezes_the_top_layers():
    vit = create("sar", create_tiny_vit(depth=12))
    assert set(vit.trained_parameters) == set(equations.get_norm_parameters(vit.model.network.blocks[:9]))
    cnn = create("sar", timm.create_model("test_resnet"))
    assert (
        set(cnn.model.norm_parameters()) - set(cnn.trained_parameters)
        == set(cnn.model.norm_parameters()) & set(cnn.model.network.layer4.parameters())
        != set()
    )
