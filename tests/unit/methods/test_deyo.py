import copy
import math

import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.runtime.generator import Generator


def test_deyo_matches_its_equations(model):
    method = create("deyo", model, lr=0.01, drop_margin=0.02, **FP32_CPU)
    student = copy.deepcopy(model)
    generator = Generator(1)
    optimizer = equations.create_sgd(equations.get_norm_parameters(student.blocks[0]), 0.01)
    counts = []
    for images in make_random_batches(6, 6, 5):
        shuffled = torch.empty_like(images)
        for n, order in enumerate(generator.uniform(len(images), 16).argsort(1).tolist()):
            for position, patch_index in enumerate(order):
                (i, j) = divmod(position, 4)
                (k, m) = divmod(patch_index, 4)
                shuffled[n, :, 8 * i : 8 * i + 8, 8 * j : 8 * j + 8] = images[
                    n, :, 8 * k : 8 * k + 8, 8 * m : 8 * m + 8
                ]
        z = equations.compute_logits(student, images)
        h = equations.entropy(z)
        delta = (z.softmax(1) - equations.compute_logits(student, shuffled).softmax(1))[
            range(len(z)), z.argmax(1)
        ]
        is_selected = (h < 0.5 * math.log(10)) & (delta > 0.02)
        if is_selected.any():
            equations.step_optimizer(
                optimizer, (((0.4 * math.log(10) - h).exp() + delta.exp()).detach() * h)[is_selected].mean()
            )
        assert_near(method(images), z)
        counts.append(int(is_selected.sum()))
    assert 0 < sum(counts) < 17
    equations.assert_same_change(method.model.network, student, model)
