import pytest
import torch
from torch.testing import assert_close

from tta_methods.contract import make_random_batches
from tta_methods.ops import targets

PATCH = (8, 8)
GRID = (4, 4)


def test_extract_patches_returns_pixels_in_row_order():
    (images,) = make_random_batches(2)
    assert_close(targets.extract_patches(images, PATCH, GRID)[1, 6], images[1, :, 8:16, 16:24].flatten())


def test_edge_targets_match_a_ramp_and_a_parabola():
    x = torch.linspace(0, 1, 32).expand(1, 3, 32, 32)
    assert_close(
        targets.compute_sobel_target(x, PATCH, GRID)[0, 5], torch.full((192,), 1 / 31), atol=1e-4, rtol=0
    )
    # The kernel is the eight neighbours less eight times the centre, over 16.
    assert_close(
        targets.compute_laplacian_target(x**2, PATCH, GRID)[0, 5],
        torch.full((192,), 6 / 31**2 / 16),
        atol=1e-6,
        rtol=0,
    )


@pytest.mark.parametrize(("name", "width"), [("sift", 128), ("orb", 256)])
def test_descriptor_targets_ignore_contrast(name, width):
    images = make_random_batches(2)[0]
    whole, faint = (targets.PIXEL_TARGETS[name](x, PATCH, GRID) for x in (images, images / 2))
    assert whole.shape == (2, 16, width)
    assert_close(faint, whole, atol=1e-3, rtol=0)
    assert (whole[0] - whole[1]).abs().mean() > 0.01 and (whole[0, 0] - whole[0, 5]).abs().mean() > 0.01
