import copy
import itertools

import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.runtime.generator import Generator


def mask_spectrum(x, uniform):
    """The window of a 32-pixel image has 6 frequencies per side. Each conjugate pair is drawn once."""
    spectrum = torch.fft.fft2(x)
    for u, v in itertools.product(range(-3, 1), range(-3, 3)):
        if u < 0 or v >= 0:
            is_kept = uniform[..., u, v] >= 0.2
            spectrum[..., u, v] *= is_kept
            spectrum[..., -u, -v] *= is_kept
    view = torch.fft.ifft2(spectrum)
    assert view.imag.abs().max() < 1e-5
    return view.real


def test_spa_matches_its_equations(model):
    method = create("spa", model, lr=1e-3, predictor_lr=5e-3, **FP32_CPU)
    expected = copy.deepcopy(model)
    generator = Generator(1)
    predictor = torch.eye(32, requires_grad=True)
    a = torch.full((14, 14), 0.4**0.5, requires_grad=True)
    groups = [
        {"params": equations.get_norm_parameters(expected)},
        {"params": [predictor], "lr": 5e-3},
        {"params": [a], "lr": 1.0, "maximize": True},
    ]
    optimizer = equations.create_sgd(groups, 1e-3, nesterov=False)
    cell = torch.arange(32) * 14 // 32
    selected_count = 0
    for images in make_random_batches(6, 6, 5):
        logits = equations.compute_logits(expected, images).detach()
        assert_near(method(images), logits)
        p, x, weight = logits.softmax(1), 2 * images - 1, a[cell][:, cell] ** 2
        masked = mask_spectrum(x, generator.uniform(*x.shape))
        noisy = ((1 - weight) * x + weight * generator.normal(3, 32, 32)).clamp(-1, 1)
        loss = 0
        for view in (masked, noisy):
            q = expected.head(equations.compute_features(expected, (view + 1) / 2) @ predictor.T).softmax(1)
            is_selected = p.amax(1) > q.amax(1)
            selected_count += int(is_selected.sum())
            loss += (p * (p / q).log())[is_selected].sum() / max(1, is_selected.sum())
        equations.step_optimizer(optimizer, loss)
        a.data = (a.data * (0.4 / a.data.square().mean()).sqrt()).clamp(-1, 1)
    assert 0 < selected_count < 34 and a.std() > 0.01
    equations.assert_same_change(method.model.network, expected, model)
    assert_near(method.predictor.weight, predictor)
    assert_near(method.noise_amplitudes[0, 0], a)
