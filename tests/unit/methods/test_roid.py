import copy

import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import roid_augment
from tta_methods.runtime.generator import Generator


def normalize_min_max(values):
    return (values - values.min()) / (values.max() - values.min())


def test_roid_matches_its_equations(model):
    method = create("roid", model, lr=0.002, **FP32_CPU)
    student = copy.deepcopy(model)
    generator = Generator(1)
    optimizer = equations.create_sgd(equations.get_norm_parameters(student), 0.002)
    average = torch.full((10,), 0.1)
    for images in make_random_batches(6, 6, 12):
        z = equations.forward_vit(student, images)[0]
        n = len(images)
        p = z.detach().softmax(1)
        d = normalize_min_max(1 - F.cosine_similarity(average[None], p))
        c = normalize_min_max(-equations.entropy(z.detach()))
        w = (3 * d * c).exp()
        is_selected = d >= d.mean()
        average = 0.9 * average + 0.1 * p.mean(0)
        q = z.softmax(1).clamp(max=0.99)
        slr = -(q * (q / (1 - q) + 1e-5).log()).sum(1)
        z_augmented = equations.forward_vit(student, roid_augment(images[is_selected], generator))[0]
        equations.step_optimizer(
            optimizer,
            (
                w[is_selected]
                * (slr[is_selected] + equations.symmetric_cross_entropy(z[is_selected], z_augmented))
            ).sum()
            / n,
        )
        equations.update_ema(
            equations.get_norm_parameters(student), equations.get_norm_parameters(model), 0.99
        )
        gamma = max(1 / n, 1 / 10) / p.mean(0).max()
        assert_near(method(images), 10 * z * (p.mean(0) + gamma) / (1 + 10 * gamma))
    equations.assert_same_change(method.model.network, student, model)
