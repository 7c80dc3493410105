from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision import transforms

from tests.helpers.images import make_noise
from tta_methods.benchmark.preprocessing import Preprocessing
from tta_methods.config.loader import load_config
from tta_methods.models.metadata import ModelMetadata

HALF = [0.5] * 3
IMAGENET = ModelMetadata(
    "vit_base_patch16_224.augreg_in21k_ft_in1k", 1000, None, [224, 224], HALF, HALF, "bicubic"
)
CIFAR = replace(IMAGENET, architecture="vit_base_patch16_384.augreg_in21k_ft_in1k", image_size=[384, 384])
OTHER = replace(IMAGENET, architecture="vit_base_patch16_224.augreg2_in21k_ft_in1k")


def preprocess(config, metadata, pixels, *overrides):
    preprocessing = Preprocessing.from_config(load_config(config, overrides), metadata)
    return preprocessing.apply_on_device(
        torch.tensor(np.array(preprocessing.apply_on_host(Image.fromarray(pixels))))[None]
    )[0]


@pytest.mark.parametrize(
    ("config", "metadata", "overrides", "kind"),
    [
        ("imagenet_c/midea", IMAGENET, [], "paper"),
        ("imagenet_c/midea", OTHER, [], "checkpoint"),
        ("imagenet_c/midea", IMAGENET, ["MODEL.CKPT_PATH", "mine.pt"], "checkpoint"),
        ("imagenet_c/midea", IMAGENET, ["CORRUPTION.DATASET", "folder"], "checkpoint"),
        ("imagenet_c/midea", IMAGENET, ["MODEL.PREPROCESSING", "checkpoint"], "checkpoint"),
        ("folder/midea", OTHER, ["MODEL.PREPROCESSING", "paper"], "paper"),
        ("cifar100_c/adma", CIFAR, ["MODEL.CKPT_PATH", "vit_base_16_384_cifar100.t7"], "paper"),
        ("cifar10_c/adma", CIFAR, ["MODEL.CKPT_PATH", "fitted.safetensors"], "checkpoint"),
        ("cifar10_c/adma", OTHER, ["MODEL.CKPT_PATH", "other.t7"], "checkpoint"),
    ],
)
def test_preprocessing_selects_paper_only_for_the_papers_checkpoints(config, metadata, overrides, kind):
    preprocessing = Preprocessing.from_config(load_config(config, overrides), metadata)
    normalization = ([0] * 3, [1] * 3) if kind == "paper" else (HALF, HALF)
    assert (preprocessing.kind, preprocessing.mean, preprocessing.std) == (kind, *normalization)


def test_preprocessing_matches_the_imagenet_c_geometry():
    pixels = make_noise(0, 224, 224, 3)
    published = transforms.Compose(
        [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    )
    assert torch.equal(preprocess("imagenet_c/midea", IMAGENET, pixels), published(Image.fromarray(pixels)))
    assert torch.equal(preprocess("imagenet_c/midea", OTHER, pixels), transforms.ToTensor()(pixels))


def test_preprocessing_matches_the_cifar_geometry():
    pixels = make_noise(0, 32, 32, 3) // 2 + 64
    published = torch.nn.functional.interpolate(transforms.ToTensor()(pixels)[None], 384, mode="bilinear")[0]
    assert_close(preprocess("cifar10_c/adma", CIFAR, pixels, "MODEL.CKPT_PATH", "a.t7"), published)
    training_resize = transforms.ToTensor()(
        Image.fromarray(pixels).resize((384, 384), Image.Resampling.BICUBIC)
    )
    assert_close(preprocess("cifar10_c/adma", CIFAR, pixels), training_resize, atol=1.5 / 255, rtol=0)
