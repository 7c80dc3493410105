import pytest
from torch import nn

from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import InputError, create
from tta_methods.contract import make_random_batches


def test_neo_matches_its_equation(model):
    method = create("neo", model, **FP32_CPU)
    mean = 0
    for images in make_random_batches(4, 4, 1):
        features = model.forward_features((images - 0.5) / 0.5)[:, 0]
        mean = 0.9 * mean + 0.1 * features.mean(0)
        assert_near(method(images), model.head(features - mean))


def test_neo_rejects_a_model_without_a_linear_head():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 8), nn.AvgPool1d(2))
    with pytest.raises(InputError, match=r"logits come from a torch\.nn\.Linear"):
        create("neo", network, mean=0, std=1)(make_random_batches(2)[0])
