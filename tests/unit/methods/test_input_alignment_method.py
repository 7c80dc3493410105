import pytest
import torch

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.method_export import build_input_transform

(IMAGES,) = make_random_batches(16)
SOURCE = [(image, 0) for image in IMAGES]
GAINS = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)


@pytest.mark.parametrize("strength", [0.0, 0.85, 1.0])
@torch.no_grad()
def test_input_alignment_matches_its_equations(strength, model):
    """A gain g per channel scales the mean by g and the power of every band by g²."""
    method = create("input_alignment", model, strength=strength, source=SOURCE, **FP32_CPU)
    images = GAINS * IMAGES
    means = images.mean((2, 3), keepdim=True)
    offset = strength * (IMAGES - images).mean((0, 2, 3), keepdim=True)
    expected = ((images - means) * GAINS**-strength + means + offset).clamp(0, 1)
    assert_near(method(images), equations.compute_logits(model, expected), atol=2e-3)
    assert_near(build_input_transform(method, (32, 32))(images), expected)
    exported = method.export()
    assert_near(exported(2 * images - 1), equations.compute_logits(model, expected), atol=2e-3)
    assert_near(dict(exported.named_parameters()), dict(model.named_parameters()))
