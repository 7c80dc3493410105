import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

from tests.helpers.images import make_image
from tta_methods.ops import augmix
from tta_methods.ops.augment import moco_augment, shuffle_patches
from tta_methods.runtime.generator import Generator


def make_affine_transform(*matrix):
    return lambda image: image.transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )


PILLOW_OPERATIONS = {  # at the level 0.9, for 96 × 64 pixels
    augmix.AUTOCONTRAST: ImageOps.autocontrast,
    augmix.EQUALIZE: ImageOps.equalize,
    augmix.POSTERIZE: lambda image: ImageOps.posterize(image, 4),
    augmix.SOLARIZE: lambda image: ImageOps.solarize(image, 256 - 23),
    augmix.ROTATE: lambda image: image.rotate(2, Image.Resampling.BILINEAR),
    augmix.SHEAR_X: make_affine_transform(1, 0.027, 0, 0, 1, 0),
    augmix.SHEAR_Y: make_affine_transform(1, 0, 0, 0.027, 1, 0),
    augmix.SHIFT_X: make_affine_transform(1, 0, 2, 0, 1, 0),
    augmix.SHIFT_Y: make_affine_transform(1, 0, 0, 0, 1, 1),
}


@pytest.mark.parametrize("operation", augmix.OPERATIONS)
def test_apply_operation_matches_pillow(operation):
    image = make_image(0, 96).crop((0, 0, 96, 64)).point(lambda value: 20 + 0.9 * value)
    actual = augmix.apply_operation(
        operation, pil_to_tensor(image)[None].float(), torch.tensor([0.9]), torch.ones(1)
    )
    assert (actual[0] - pil_to_tensor(PILLOW_OPERATIONS[operation](image)))[:, 4:-4, 4:-4].abs().max() <= 1


@pytest.mark.parametrize("crop", ["resized", "shifted"])
def test_augmix_views_differ_and_stay_in_range(crop):
    views = augmix.augmix(pil_to_tensor(make_image(1)) / 255, Generator(0), 16, crop)
    assert views.min() >= 0 and views.max() <= 1 + 1e-6 and len(views.unique(dim=0)) == 16


def test_moco_augment_converts_a_fifth_to_grayscale():
    views = moco_augment((pil_to_tensor(make_image(1, 8)) / 255).expand(500, -1, -1, -1), Generator(0))
    assert np.mean([view.std(0).max() < 1e-5 for view in views]) == pytest.approx(0.2, abs=0.05)


def test_shuffle_patches_identity_order_preserves_images():
    images = pil_to_tensor(make_image(2, 50))[None, :, :37] / 255
    assert (shuffle_patches(images, torch.arange(16)[None]) - images).abs().mean() < 0.01
