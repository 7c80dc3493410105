import pytest
import torch
from torch import nn

from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.single_batch_norm import SingleBatchNormNetwork
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_norm_uses_batch_statistics():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 5)).eval()
    method = create("norm", network, mean=0, std=1, batch_norm="batch", **FP32_CPU)
    for images in make_random_batches(4, 1):
        u = network[0](images)
        variance, mean = torch.var_mean(u, (0, 2, 3), correction=0, keepdim=True)
        assert_near(method(images), network[2:]((u - mean) / (variance + 1e-5).sqrt()))


def test_norm_pools_small_batches():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 5)).eval()
    method = create("norm", network, mean=0, std=1, **FP32_CPU)
    mean = 0
    square = 1
    for images in make_random_batches(1, 4, 64, 2):
        u = network[0](images)
        share = len(images) / 64
        mean = (1 - share) * mean + share * u.mean((0, 2, 3), keepdim=True)
        square = (1 - share) * square + share * u.square().mean((0, 2, 3), keepdim=True)
        stream_weight = 1 - (1 - share) / 4  # the rest is the source's: a mean of 0, and a mean square of 1
        variance = stream_weight * square + 1 - stream_weight - (stream_weight * mean) ** 2
        assert_near(method(images), network[2:]((u - stream_weight * mean) / (variance + 1e-5).sqrt()))


@pytest.mark.parametrize("statistics", ["alpha", "ema"])
def test_norm_variants_match_their_equations(statistics):
    model = SingleBatchNormNetwork()
    method = create("norm", model, statistics=statistics, mean=0, std=1, **FP32_CPU)
    stored = model[0].running_mean, model[0].running_var
    for images in make_random_batches(6, 6, 5):
        mixed = 0.9 * stored[0] + 0.1 * images.mean((0, 2, 3)), 0.9 * stored[1] + 0.1 * images.var((0, 2, 3))
        assert_near(method(images), model.forward_with_statistics(images, *mixed))
        stored = mixed if statistics == "ema" else stored
    assert method.predicts_after_adapting == (statistics == "ema")
