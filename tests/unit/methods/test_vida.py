import copy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches, make_random_source
from tta_methods.ops.augment import cotta_augment
from tta_methods.runtime.generator import Generator


def set_scales(network, scales):
    for module in network.modules():
        if isinstance(module, equations.AdapterBranches):
            module.scales = scales


@pytest.mark.parametrize("threshold", [0, 100])
def test_vida_matches_its_equations(model, threshold):
    settings = {
        "lr": 0.002,
        "adapter_lr": 0.004,
        "ema": 0.9,
        "views": 3,
        "high_rank": 3,
        "threshold": threshold,
    }
    method = create("vida", model, **settings, **FP32_CPU)
    generator = Generator(1)
    student = equations.add_adapter_branches(model, method.model.network)
    teacher = copy.deepcopy(student).requires_grad_(False)
    adapters = equations.get_adapter_matrices(student)
    backbone = [p for p in student.parameters() if p not in set(adapters)]
    optimizer = equations.create_sgd([{"params": backbone}, {"params": adapters, "lr": 0.004}], 0.002)
    for images in make_random_batches(4, 4, 4):
        u = (
            0.1
            * torch.stack(
                [equations.forward_vit(teacher, cotta_augment(images, generator))[0] for _ in range(3)]
            )
            .var(0)
            .mean()
        )
        for network in (student, teacher):
            set_scales(network, (1 - u, 1 + u) if u >= threshold else (1 + u, 1 - u))
        t = equations.forward_vit(teacher, images)[0]
        equations.step_optimizer(
            optimizer, equations.symmetric_cross_entropy(t, equations.forward_vit(student, images)[0]).mean()
        )
        for average, current in zip(teacher.parameters(), student.parameters(), strict=True):
            equations.update_ema([average], [current], 0.8 if current in set(adapters) else 0.9)
        assert_near(method(images), t)
    assert_close(equations.get_adapter_matrices(method.model), adapters)
    assert_close(equations.get_adapter_matrices(method.teacher), equations.get_adapter_matrices(teacher))


def test_vida_warm_up_trains_only_adapters_and_survives_reset(model):
    source = make_random_source()
    images = torch.stack([image for image, _ in source])
    labels = torch.tensor([label for _, label in source])
    cold = create("vida", model, views=2, **FP32_CPU)
    warm = create("vida", model, views=2, source=source, source_batch_size=2, warm_up_lr=1e-3, **FP32_CPU)
    warm(images), warm.reset()
    assert (cold.used_source_data, warm.used_source_data) == (False, True)
    assert F.cross_entropy(warm.teacher(images).logits, labels) < F.cross_entropy(
        cold.teacher(images).logits, labels
    )
    assert torch.equal(warm.model.network.head.weight, model.head.weight)
