import copy

import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augmix import augmix
from tta_methods.runtime.generator import Generator


def test_memo_resets_after_each_image(model):
    method = create("memo", model, views=3, lr=0.01, **FP32_CPU)
    generator = Generator(1)
    expected = []
    for image in make_random_batches(6, 6, 5)[0][:3]:
        student = copy.deepcopy(model)
        p = equations.compute_logits(student, augmix(image, generator, 3, "resized")).softmax(1).mean(0)
        equations.step_optimizer(
            equations.create_sgd(equations.get_weights_and_biases(student), 0.01), -(p * p.log()).sum()
        )
        expected.append(equations.compute_logits(student, image[None])[0])
    assert_near(method(make_random_batches(6, 6, 5)[0][:3]), torch.stack(expected), atol=1e-3)
