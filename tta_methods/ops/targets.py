"""ADMA's reconstruction targets, from its Table 6.

Each function maps images of shape `(B, C, H, W)` to one vector per patch, `(B, N, width)`. `patch` is the
patch size (height, width), and `grid` the number of patches (rows, columns).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.models.backbones.backbone import convert_to_grayscale
from tta_methods.models.backbones.patches import PatchBackbone
from tta_methods.models.backbones.segmenter import resize_maps
from tta_methods.models.backbones.vit import ViT
from tta_methods.ops.hog import hog, pad_to_grid

Pair = tuple[int, int]
ORB_MARGIN = 32  # pixels; the sampling pattern exceeds a patch, and skimage drops points near a border


def extract_patches(images: Tensor, patch: Pair, grid: Pair) -> Tensor:
    """Return the pixels of `images`, for each `patch` of the `grid`."""
    patches = pad_to_grid(images, patch, grid).unfold(2, patch[0], patch[0]).unfold(3, patch[1], patch[1])
    return patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)


def compute_sobel_target(images: Tensor, patch: Pair, grid: Pair) -> Tensor:
    """Return the Sobel magnitudes of `images`, for each `patch` of the `grid`."""
    from kornia.filters import sobel

    return extract_patches(sobel(images), patch, grid)


def compute_laplacian_target(images: Tensor, patch: Pair, grid: Pair) -> Tensor:
    """Return the Laplacian of `images`, for each `patch` of the `grid`."""
    from kornia.filters import laplacian

    return extract_patches(laplacian(images, 3), patch, grid)


def compute_sift_target(images: Tensor, patch: Pair, grid: Pair) -> Tensor:
    """Return an upright SIFT descriptor of `images`, for each `patch` of the `grid`."""
    from kornia.feature import SIFTDescriptor

    patches = F.interpolate(
        extract_patches(convert_to_grayscale(images), patch, grid).reshape(-1, 1, *patch),
        (16, 16),
        mode="bilinear",
    )
    return SIFTDescriptor(16, rootsift=False).to(images.device)(patches).unflatten(0, (len(images), -1))


def compute_orb_target(images: Tensor, patch: Pair, grid: Pair) -> Tensor:
    """Return the 256 ORB bits of `images` at the center of each `patch` of the `grid`. Runs on the CPU."""
    from skimage.feature import ORB, corner_orientations
    from skimage.morphology import disk

    centers = (np.argwhere(np.ones(grid)) + 0.5) * patch + ORB_MARGIN
    padded = F.pad(
        convert_to_grayscale(pad_to_grid(images, patch, grid)), (ORB_MARGIN,) * 4, mode="replicate"
    )
    extractor: Any = ORB(n_scales=1)
    descriptors = []
    for image in padded[:, 0].double().cpu().numpy():
        angles = corner_orientations(image, centers.astype(int), disk(15))
        extractor.extract(image, centers, np.ones(len(centers)), angles)
        descriptors.append(extractor.descriptors)
    return torch.tensor(np.array(descriptors), dtype=torch.float32, device=images.device)


def compute_feature_target(network: PatchBackbone, images: Tensor, grid: Pair) -> Tensor:
    """Return the patch tokens of `network` for `images`, interpolated to `grid`."""
    if isinstance(network, ViT) and not network.segments:
        images = resize_maps(images, network.encoder.patch_embed.img_size)
    output = network(images)
    if output.grid == grid:
        return output.tokens
    return F.interpolate(output.tokens.mT.unflatten(2, output.grid), grid, mode="bilinear").flatten(2).mT


PIXEL_TARGETS: dict[str, Callable[[Tensor, Pair, Pair], Tensor]] = {
    "hog": hog,
    "rgb": extract_patches,
    "sobel": compute_sobel_target,
    "laplacian": compute_laplacian_target,
    "sift": compute_sift_target,
    "orb": compute_orb_target,
}
REQUIRED_MODULES = {"sobel": "kornia", "laplacian": "kornia", "sift": "kornia", "orb": "skimage"}
