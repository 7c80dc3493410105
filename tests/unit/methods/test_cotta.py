import copy

import pytest
from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import cotta_augment
from tta_methods.runtime.generator import Generator


@pytest.mark.parametrize(
    ("symmetric", "loss"), [(True, equations.symmetric_cross_entropy), (False, equations.cross_entropy)]
)
def test_cotta_matches_its_equations(model, symmetric, loss):
    batches = make_random_batches(4, 4, 4, 4)
    generator = Generator(1)
    confidences = [
        equations.forward_vit(model, images)[0].softmax(1).max(1).values.mean().item() for images in batches
    ]
    threshold = sum(sorted(confidences)[1:3]) / 2  # the gate opens twice
    settings = {"lr": 0.01, "views": 3, "ema": 0.9, "restore": 0, "threshold": threshold}
    method = create("cotta", model, symmetric=symmetric, **settings, **FP32_CPU)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = equations.create_sgd(equations.get_weights_and_biases(student), 0.01)
    for images, confidence in zip(batches, confidences, strict=True):
        views = [cotta_augment(images, generator) for _ in range(3)] if confidence < threshold else [images]
        t = sum(equations.forward_vit(teacher, view)[0] for view in views) / len(views)
        equations.step_optimizer(optimizer, loss(t, equations.forward_vit(student, images)[0]).mean())
        equations.update_ema(teacher.parameters(), student.parameters(), 0.9)
        assert_near(method(images), t)
    equations.assert_same_change(method.model.network, student, model)
    equations.assert_same_change(method.teacher.network, teacher, model)


def test_cotta_restores_only_the_student_after_the_ema(model):
    free, restored = (create("cotta", model, lr=0.01, restore=rate, ema=0.5, **FP32_CPU) for rate in (0, 0.5))
    free(make_random_batches(4)[0]), restored(make_random_batches(4)[0])
    assert_close(restored.teacher.state_dict(), free.teacher.state_dict(), rtol=0, atol=0)
    back = restored.model.network.blocks[0].mlp.fc1.weight == model.blocks[0].mlp.fc1.weight
    assert back.float().mean() == pytest.approx(0.5, abs=0.04)
