import math
from itertools import permutations

import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as tv

from tta_methods.contract import make_random_batches
from tta_methods.ops import augment, color
from tta_methods.runtime.generator import Generator

BILINEAR = InterpolationMode.BILINEAR
COLOR_OPERATIONS = [
    (tv.adjust_brightness, 0.6, 1.4),
    (tv.adjust_contrast, 0.7, 1.3),
    (tv.adjust_saturation, 0.5, 1.5),
    (tv.adjust_hue, -0.06, 0.06),
    (lambda image, gamma: tv.adjust_gamma(image.clamp(1e-8, 1), gamma), 0.7, 1.3),
]


def apply_torchvision_jitter(images, draws, count):
    factors = [
        draws.uniform(count, low=low, high=high).expand(len(images)) for _, low, high in COLOR_OPERATIONS
    ]
    for index in draws.uniform(5).argsort():
        images = [
            COLOR_OPERATIONS[index][0](x, float(f)) for x, f in zip(images, factors[index], strict=True)
        ]
    return images


def apply_torchvision_cotta_geometry(images, draws, padding):
    padded = tv.pad(torch.stack(apply_torchvision_jitter(images, draws, 1)), 16, padding_mode=padding)
    angle = float(draws.uniform(low=-15, high=15))
    zoom = float(draws.uniform(low=0.9, high=1.1))
    return tv.affine(padded, angle, draws.uniform(2, low=-4, high=4).round().tolist(), zoom, [0.0], BILINEAR)


@pytest.mark.parametrize("seed", range(8))
def test_strong_augment_matches_torchvision(seed):
    images = make_random_batches(6, side=56)[0][:, :, :42]
    draws = Generator(seed)
    zooms = draws.uniform(6, low=0.98, high=1.02).tolist()
    xs, ys = (draws.uniform(6, low=-limit, high=limit).round().tolist() for limit in (8, 6))
    moved = [tv.affine(images[i], 0, [xs[i], ys[i]], zooms[i], [0.0], BILINEAR) for i in range(6)]
    jittered = zip(apply_torchvision_jitter(moved, draws, 6), draws.uniform(6), strict=True)
    expected = torch.stack([tv.rgb_to_grayscale(x, 3) if draw < 0.2 else x for x, draw in jittered])
    # A gamma below 1 magnifies rounding beside the black border.
    assert_close(augment.strong_augment(images, Generator(seed), 1 / 7, 0.2), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_cotta_augment_matches_torchvision(seed):
    (images,) = make_random_batches(2)
    draws = Generator(seed)
    expected = apply_torchvision_cotta_geometry(images, draws, "edge")
    expected = tv.center_crop(tv.gaussian_blur(expected, 5, float(draws.uniform(low=0.001, high=0.5))), 32)
    expected = tv.hflip(expected) if draws.uniform() < 0.5 else expected
    expected = (expected + 0.005 * draws.normal(*images.shape)).clamp(0, 1)
    assert_close(augment.cotta_augment(images, Generator(seed)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_roid_augment_matches_torchvision(seed):
    (images,) = make_random_batches(2)
    draws = Generator(seed)
    expected = tv.center_crop(apply_torchvision_cotta_geometry(images, draws, "reflect"), 32)
    expected = tv.hflip(expected) if draws.uniform() < 0.5 else expected
    assert_close(augment.roid_augment(images, Generator(seed)), expected, atol=1e-4, rtol=0)


def test_adjust_hue_handles_ties_and_grayscale():
    pixels = torch.tensor(sorted(set(permutations([0.0, 0.0, 0.0, 0.5, 0.5, 0.5, 1.0, 1.0, 1.0], 3))))
    image = pixels.T.reshape(1, 3, 1, -1)
    for turns in (-0.5, -0.06, 0, 1 / math.pi):
        assert_close(color.adjust_hue(image, torch.tensor(turns)), tv.adjust_hue(image, turns))
