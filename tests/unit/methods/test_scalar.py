import copy

import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import strong_augment
from tta_methods.runtime.generator import Generator


def apply_sinkhorn(logits):
    q = (logits.double() / 0.1).softmax(1)
    for _ in range(5):
        q = q / q.sum(1, keepdim=True)
        q = q / q.sum(0, keepdim=True) * len(q) / 10
    return (q / q.sum(1, keepdim=True)).float()


def test_scalar_matches_its_equations(model):
    method = create("scalar", model, lr=0.01, queue_length=6, **FP32_CPU)
    generator = Generator(1)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model).requires_grad_(False)
    queue = torch.zeros(0, 10)
    optimizer = equations.create_sgd(student.parameters(), 0.01)
    for images in make_random_batches(4, 4, 4, 3):
        t = equations.forward_vit(teacher, images)[0]
        z = equations.forward_vit(student, strong_augment(images, generator, 1 / 7, 0.2))[0]
        loss = 0.5 * equations.symmetric_cross_entropy(t, z).mean()
        if len(queue) == 6:
            loss -= 0.5 * (apply_sinkhorn(torch.cat([queue, t]))[6:] * z.log_softmax(1)).sum(1).mean()
        queue = torch.cat([queue, t])[-6:]
        equations.step_optimizer(optimizer, loss)
        for name, average in teacher.named_parameters():
            equations.update_ema([average], [student.get_parameter(name)], 0.9 if ".attn." in name else 0.99)
        assert_near(method(images), t)
        assert_near(method.last_loss, loss)
    equations.assert_same_change(method.model.network, student, model)
    equations.assert_same_change(method.teacher.network, teacher, model)
