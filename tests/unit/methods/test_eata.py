import copy
import math

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import InputError, create
from tta_methods.contract import make_random_batches, make_random_source
from tta_methods.runtime.generator import Generator


@pytest.mark.parametrize("beta", [0, 20])
def test_eata_matches_its_equations(model, beta):
    settings = {"lr": 0.01, "diversity_margin": 0.6, "fisher_weight": beta, "source_batch_size": 4}
    method = create("eata", model, source=make_random_source(), **settings, **FP32_CPU)
    student = copy.deepcopy(model)
    trained = equations.get_norm_parameters(student)
    fisher = [0] * 10
    for batch in torch.stack([image for image, _ in make_random_source()])[
        Generator(1).uniform(8).argsort()
    ].split(4):
        z = equations.forward_vit(student, batch)[0]
        gradients = torch.autograd.grad(F.cross_entropy(z, z.argmax(1)), trained)
        fisher = [f + g**2 / 2 for f, g in zip(fisher, gradients, strict=True)]

    optimizer = equations.create_sgd(trained, 0.01)
    m = None
    margin = 0.4 * math.log(10)
    counts = []
    for images in make_random_batches(*[4] * 12):
        z = equations.forward_vit(student, images)[0]
        h = equations.entropy(z)
        p = z.detach().softmax(1)
        selected = [
            i
            for i in range(4)
            if h[i] < margin and (m is None or F.cosine_similarity(m, p[i], 0).abs() < 0.6)
        ]
        if selected:
            penalty = sum(
                (f * (w - w0) ** 2).sum()
                for f, w, w0 in zip(fisher, trained, equations.get_norm_parameters(model), strict=True)
            )
            equations.step_optimizer(
                optimizer, ((margin - h[selected].detach()).exp() * h[selected]).mean() + beta * penalty
            )
            m = p[selected].mean(0) if m is None else 0.9 * m + 0.1 * p[selected].mean(0)
        counts.append(len(selected))
        assert_near(method(images), z)
    assert 0 in counts and sum(map(bool, counts)) > 2
    assert method.used_source_data == bool(beta)
    equations.assert_same_change(method.model.network, student, model)


def test_eata_fisher_weight_requires_source_data(model):
    assert not create("eata", model).used_source_data
    with pytest.raises(InputError, match="needs labelled source images"):
        create("eata", model, fisher_weight=2000)


def test_eata_uses_the_cifar10_margin_for_ten_classes(model):
    """With ImageNet's, no image is novel after the first batch."""
    default, cifar, imagenet = (
        create("eata", model, lr=0.01, **stated, **FP32_CPU)
        for stated in ({}, {"diversity_margin": 0.4}, {"diversity_margin": 0.05})
    )
    for images in make_random_batches(*[16] * 6):
        logits = [method(images) for method in (default, cifar, imagenet)]
    assert logits[0].equal(logits[1]) and not logits[0].equal(logits[2])
