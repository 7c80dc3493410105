"""Seeded test images."""

import numpy as np
from PIL import Image


def make_noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def make_image(seed, side=32):
    return Image.fromarray(make_noise(seed, 3, 3, 3)).resize((side, side), Image.Resampling.BICUBIC)


def write_image(path, seed, side=32):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(seed, side).save(path)
