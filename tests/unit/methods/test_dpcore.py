import math

import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches, make_random_source

SOURCE_IMAGES = torch.stack([image for image, _ in make_random_source()])


def test_dpcore_matches_its_equations(model):
    method = create(
        "dpcore", model, first_steps=4, threshold=0.97, lr=0.05, source=make_random_source(), **FP32_CPU
    )

    def compute_moments(images, prompt=None):
        phi = equations.compute_class_tokens(model, images, prompt)[:, 32:]
        return torch.stack([phi.mean(0), phi.std(0)])

    def compute_distance(first, second):
        return (first[0] - second[0]).norm() + (first[1] - second[1]).norm()

    is_confident = equations.entropy(equations.forward_vit(model, SOURCE_IMAGES)[0]) < (
        0.5 - 1 / math.log(1000)
    ) * math.log(10)
    source = compute_moments(
        SOURCE_IMAGES[is_confident] if is_confident.sum() > 1 else SOURCE_IMAGES
    ).detach()
    core = []
    first, second = make_random_batches(6, 6)
    for images in (0.3 * first, 0.3 * first + 0.01, second.flip(1).sqrt(), 0.3 * second):
        key = compute_moments(images).detach()
        prompt = method.initial_prompts
        steps = 4
        if core:
            w = torch.stack([-compute_distance(key, entry) / 3 for entry, _ in core]).softmax(0)
            mixed = sum(weight * entry for weight, (_, entry) in zip(w, core, strict=True))
            if compute_distance(compute_moments(images, mixed), source) < 0.97 * compute_distance(
                key, source
            ):
                prompt = mixed
                steps = 1
        optimizer = torch.optim.AdamW([prompt := prompt.clone().requires_grad_()], 0.05, weight_decay=0.01)
        for _ in range(steps):
            logits = model.head(equations.compute_class_tokens(model, images, prompt)[:, 32:])
            equations.step_optimizer(optimizer, compute_distance(compute_moments(images, prompt), source))
        if steps == 1:
            core = [
                (k.lerp(key, 0.999 * s), p.lerp(prompt.detach(), 0.999 * s))
                for s, (k, p) in zip(w, core, strict=True)
            ]
        else:
            core.append((key, prompt.detach()))
        assert_near(method(images), logits, atol=5e-3)
    assert 1 < len(core) == len(method.domain_prompts) < 4
