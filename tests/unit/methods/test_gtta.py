import copy

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near, compute_logits
from tta_methods import create
from tta_methods.contract import make_random_batches, make_random_source
from tta_methods.runtime.generator import Generator


@pytest.mark.parametrize(("logit_scale", "has_confident_samples"), [(0.1, False), (1, True)])
def test_gtta_matches_its_equations(logit_scale, has_confident_samples, model):
    model = copy.deepcopy(model)
    model.head.weight.data *= logit_scale
    source = [((image * 255).round() / 255, label) for image, label in make_random_source()]
    method = create("gtta", model, optimizer="SGD", lr=1e-4, source=source, **FP32_CPU)
    order = Generator(1).uniform(8).argsort()
    generator = Generator(1)
    network = copy.deepcopy(model)
    optimizer = equations.create_sgd(equations.get_weights_and_biases(network), 1e-4)
    mean_confidence = 0.9
    confident_count = 0

    for images in make_random_batches(6, 6, 6):
        p = compute_logits(network, images).softmax(1).detach()
        mean_confidence = 0.9 * mean_confidence + 0.1 * float(p.amax(1).mean())
        is_confident = p.amax(1) >= mean_confidence**0.5
        confident_count += int(is_confident.sum())

        pairs = [source[index] for index in order[(8 * generator.uniform(6)).long()]]
        mixed_images = []
        for image, _ in pairs:
            q = compute_logits(network, image[None]).softmax(1)[0]
            mixed_images.append(2 / 3 * image + 1 / 3 * images[(p @ q).argmax()])
        labels = torch.tensor([label for _, label in pairs])
        equations.step_optimizer(
            optimizer, F.cross_entropy(compute_logits(network, torch.stack(mixed_images)), labels)
        )

        z = compute_logits(network, images)
        # The mean over no samples is NaN, with a zero gradient.
        loss = F.cross_entropy(z, p.argmax(1).where(is_confident, -100))
        equations.step_optimizer(optimizer, loss)
        assert_near(method(images), z)
        assert_near(method.last_loss, loss.nan_to_num())
    assert (confident_count > 0) == has_confident_samples and confident_count < 18
    equations.assert_same_change(method.model.network, network, model)


def test_gtta_resizes_source_images_to_the_batch():
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    method = create("gtta", network, mean=0, std=1, source=make_random_source(), **FP32_CPU)
    assert method(make_random_batches(3, side=20)[0]).shape == (3, 4) and method.skipped_batches == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gtta_channels_last_weights_change_neither_the_update_nor_the_export(precision):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    options = {
        "mean": 0,
        "std": 1,
        "lr": 0.01,
        "source": make_random_source(),
        "device": "cpu",
        "precision": precision,
    }
    methods = [create("gtta", network, engine=engine, **options) for engine in ("eager", "plain")]
    for method in methods:
        method(make_random_batches(4)[0])
    assert [method.model.network[0].weight.is_contiguous() for method in methods] == [False, True]
    actual, expected = (method.export()[0].weight for method in methods)
    assert actual.is_contiguous()
    assert_near(actual, expected, atol=2e-3)
