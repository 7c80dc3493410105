import math

import pytest
import torch
from scipy.fft import dctn, idctn
from torch.nn import functional as F

from tests.helpers.equations import assert_near
from tests.helpers.patterns import draw_images, draw_labels, reduce_contrast
from tta_methods import InputError
from tta_methods.ops.input_alignment import InputAlignment, compute_image_descriptors
from tta_methods.ops.statistics_accumulator import InputStatisticsAccumulator


def draw_source_images(count, seed):
    return draw_images(draw_labels(count, seed), seed)


def create_alignment(strength=0.85):
    accumulator = InputStatisticsAccumulator()
    accumulator.update(draw_source_images(400, seed=9))
    return InputAlignment(accumulator.compute(), strength)


def compute_band_weights(height, width, band_count):
    weights = torch.zeros(band_count, height, width)
    for row in range(height):
        for column in range(int(row == 0), width):
            cycles = math.hypot(row / height, column / width) / 2 * math.sqrt(height * width)
            position = min(max(2 * math.log2(cycles), 0), band_count - 1)
            weights[:, row, column] = (1 - (position - torch.arange(band_count)).abs()).clamp(min=0)
    return weights


def test_descriptors_match_equations():
    images = draw_source_images(2, seed=0)[..., :12]
    spectrum = torch.from_numpy(dctn(images.numpy(), axes=(2, 3), norm="ortho"))
    power = torch.einsum("bchw,khw->bkc", spectrum**2, compute_band_weights(16, 12, 7)) / (16 * 12)
    descriptors = compute_image_descriptors(images)
    assert_near(descriptors[:, 0], images.mean((2, 3)), atol=1e-5)
    assert_near(descriptors[:, 1], images.var((2, 3), correction=0).log(), atol=1e-3)
    assert_near(descriptors[:, 2:9], power.log(), atol=1e-2)
    assert not descriptors[:, 9:].any()


def test_correction_matches_equations():
    alignment = create_alignment()
    images = reduce_contrast(F.avg_pool2d(F.pad(draw_source_images(16, 0), [2] * 4, "reflect"), 5, 1), 0.5)
    alignment.update(images)
    difference = 0.85 * (alignment.source_mean - compute_image_descriptors(images).mean(0))
    log_gain = torch.minimum(difference[2:9] / 2, difference[1] / 2 + math.log(5))
    gain = torch.einsum("kc,khw->chw", log_gain, compute_band_weights(16, 16, 7)).exp()
    filtered = idctn(
        dctn(images.numpy(), axes=(2, 3), norm="ortho") * gain.numpy(), axes=(2, 3), norm="ortho"
    )
    expected = (torch.from_numpy(filtered) + difference[0].view(3, 1, 1)).clamp(0, 1)
    assert_near(alignment(images), expected, atol=1e-4)


def test_correction_inverts_loss_of_contrast():
    alignment, images = create_alignment(strength=1), draw_source_images(256, seed=0)
    alignment.update(reduce_contrast(images))
    assert (alignment(reduce_contrast(images)) - images).abs().mean() < 0.01


def test_correction_ignores_excess_contrast():
    alignment, images = create_alignment(), 0.55 + 1.3 * (draw_source_images(256, seed=0) - 0.5)
    alignment.update(images)
    assert alignment.stream.is_shifted and (alignment(images) - images).abs().mean() < 0.01


@pytest.mark.parametrize("batch_size", [1, 4, 16])
def test_estimate_restarts_only_at_change_of_domain(batch_size):
    alignment, images = create_alignment(), draw_source_images(192, seed=0)
    images[64:128] = reduce_contrast(images[64:128])
    changes, shifts = [], []
    for index, batch in enumerate(images.split(batch_size)):
        alignment.update(batch)
        changes += [index * batch_size] * bool(alignment.stream.has_changed)
        shifts += [bool(alignment.stream.is_shifted)] * batch_size
    assert changes == [64, 128]
    assert shifts == [False] * 64 + [True] * 64 + [False] * 64


def test_observe_changes_no_state():
    alignment = create_alignment()
    before = {name: tensor.clone() for name, tensor in alignment.state_dict().items()}
    alignment.observe(reduce_contrast(draw_source_images(8, seed=0)))
    assert alignment.pending.is_shifted
    assert_near(alignment.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (5, 40), (64, 48)])
def test_constant_images_of_any_size_stay_finite(size):
    alignment, images = create_alignment(), torch.zeros(2, 3, *size)
    alignment.update(images)
    assert alignment(images).shape == images.shape and alignment(images).isfinite().all()


def test_other_channel_count_is_rejected():
    with pytest.raises(InputError, match="3 channels, got 1"):
        create_alignment().update(torch.zeros(2, 1, 16, 16))
