import torch
from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import cotta_augment
from tta_methods.runtime.generator import Generator


def apply_prompts(images, specific, agnostic):
    images = images.clone()
    images[:, :, :8] += specific[:, :, ::4]
    images[:, :, -8:] += agnostic[:, :, ::4]
    return images


def test_vdp_matches_its_equations(model):
    settings = {"optimizer": "SGD", "lr": 0.5, "penalty": 3, "change_threshold": 0.04}
    method = create("vdp", model, **settings, **FP32_CPU)
    generator = Generator(1)
    changes = []
    prompts = [torch.zeros(1, 3, 32, 32, requires_grad=True) for _ in range(2)]
    teacher = [torch.zeros(1, 3, 32, 32) for _ in range(2)]
    optimizer = equations.create_sgd(prompts, 0.5)
    anchor = importance = eta = torch.zeros(1, 3, 32, 32)
    previous = 0
    for images in make_random_batches(*[4] * 7):
        t = equations.forward_vit(model, apply_prompts(images, *teacher))[0].detach()
        before = prompts[1].detach().clone()
        confidence = t.softmax(1).max(1).values.mean()
        changes.append(abs(confidence - previous) > 0.04)
        if changes[-1]:
            importance = importance + eta.clamp(min=0) / ((before - anchor) ** 2 + 0.01)
            anchor = before
            eta = 0 * eta
        previous = confidence
        loss = equations.cross_entropy(
            t, equations.forward_vit(model, apply_prompts(cotta_augment(images, generator), *prompts))[0]
        ).mean()
        (gradient,) = torch.autograd.grad(loss, prompts[1], retain_graph=True)
        equations.step_optimizer(optimizer, loss + 3 * (importance * (prompts[1] - anchor) ** 2).sum())
        eta = eta - gradient * (prompts[1].detach() - before)
        equations.update_ema(teacher, prompts, 0.9)
        assert_near(method(images), t)
    assert any(changes[1:]) and not all(changes) and importance.any()
    assert_near([*method.prompts, method.importance], [*prompts, importance])
    assert_close(method.model.network.state_dict(), model.state_dict(), rtol=0, atol=0)
