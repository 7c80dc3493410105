import pytest
import torch
from torch.testing import assert_close

from tests.helpers import equations
from tta_methods.ops.hog import hog

ROW, COLUMN = torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij")


@pytest.mark.parametrize(
    ("image", "entries"),
    [
        (COLUMN / 16, {16: 1}),
        (ROW / 16, {0: 1}),
        ((ROW + COLUMN) / 32, {8: 0.9899, 0: 0.1, 16: 0.1}),
        (torch.full((16, 16), 0.5), {}),
        (torch.full((16, 16), 77 / 255), {}),
    ],
)
def test_hog_matches_known_patches(image, entries):
    expected = torch.zeros(36)
    for start, value in entries.items():
        expected[start : start + 4] = value
    assert_close(
        hog(image.expand(1, 3, 16, 16), (16, 16), (1, 1))[0, 0], expected.repeat(3), atol=5e-4, rtol=0
    )


@pytest.mark.parametrize(("patch", "cell"), [(16, 8), (14, 7), (32, 8), (8, 8), (4, 4)])
def test_hog_matches_its_definition(patch, cell):
    images = torch.rand(2, 3, patch, 2 * patch, generator=torch.Generator().manual_seed(patch))
    features = hog(images, (patch, patch), (1, 2))
    assert features.shape == (2, 2, 3 * 9 * (patch // cell) ** 2)
    assert_close(features, equations.compute_hog(images, patch, cell))
