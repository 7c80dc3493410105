import copy

import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_versatile_matches_its_equations(model):
    method = create("versatile", model, lr=0.01, decay=0.3, source_regularization_weight=0.2, **FP32_CPU)
    student = copy.deepcopy(model)
    optimizer = equations.create_sgd(equations.get_norm_parameters(student), 0.01)
    kinds = set()
    tau = 0.1
    popularity = torch.full((10,), 0.1)
    past = torch.full((10,), 0.1)
    for images in make_random_batches(6, 6, 6):
        z = equations.forward_vit(student, images)[0]
        phi = model.forward_features((images - 0.5) / 0.5)[:, 0].detach()
        p = z.detach().softmax(1)
        targets = []
        tau = 0.3 * tau + 0.7 * p.max(1).values.mean()
        popularity = 0.3 * popularity + 0.7 * p.mean(0)
        for i, label in enumerate(p.argmax(1)):
            reliable = bool(p[i, label] >= tau * popularity[label] / popularity.max())
            neighbours = (F.cosine_similarity(phi[i : i + 1], phi) / 0.1).softmax(0)
            targets.append(torch.eye(10)[label] if reliable else neighbours @ p)
            kinds.add(reliable)
        targets = torch.stack(targets)
        diversity = 1 - F.cosine_similarity(targets, past[None])
        past = 0.3 * past + 0.7 * targets.mean(0)
        equations.step_optimizer(optimizer, (-diversity * (targets * z.log_softmax(1)).sum(1)).mean())
        for depth, (current, start) in enumerate(
            zip(equations.get_norm_parameters(student), equations.get_norm_parameters(model), strict=True), 1
        ):
            equations.update_ema([current], [start], 1 - 0.2 * depth / 10)
        assert_near(method(images), z)
    assert kinds == {True, False}
    equations.assert_same_change(method.model.network, student, model)
