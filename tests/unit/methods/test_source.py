from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU
from tta_methods import create
from tta_methods.contract import make_random_batches


def test_source_returns_the_model_logits(model):
    method = create("source", model, **FP32_CPU)
    for images in make_random_batches(4, 4):
        assert_close(method(images), equations.forward_vit(model, images)[0])
