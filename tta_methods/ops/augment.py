"""Batched augmentations that run on the images' device.

Images have shape `(B, C, H, W)` and values in [0, 1]. Each augmentation takes all its uniform samples at
once, and then works on tensors of shape `(views, B, C, H, W)`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.errors import InputError
from tta_methods.label_space import IGNORE_LABEL
from tta_methods.models.backbones.backbone import convert_to_grayscale
from tta_methods.ops import color
from tta_methods.ops.losses import Loss, masked_mean
from tta_methods.runtime.engine import can_read_without_sync, compilable
from tta_methods.runtime.generator import Generator, convert_uniform_to_normal

# Brightness, contrast, saturation, hue and gamma.
JITTER_RANGES = ((0.6, 1.4), (0.7, 1.3), (0.5, 1.5), (-0.06, 0.06), (0.7, 1.3))
MOCO_RANGES = ((0.6, 1.4), (0.6, 1.4), (0.6, 1.4), (-0.1, 0.1), (1, 1))
JITTER_COUNT = len(JITTER_RANGES)
HUE_INDEX = 3
GAMMA_INDEX = 4
WARP_SAMPLE_COUNT = 2 * JITTER_COUNT + 4  # factors, their order, angle, zoom and a shift
MAX_SEGMENTATION_ZOOM = 1.4  # in or out


class Warp(NamedTuple):
    """Per-image geometry of a view: a `zoom` about the center, `(B,)`, then a pixel `offset`, `(B, 2)`."""

    zoom: Tensor
    offset: Tensor

    def __call__(self, maps: Tensor, mode: str = "bilinear") -> Tensor:
        """Return `maps`, shape `(B, C, H, W)`, warped with the interpolation `mode` and zero padding."""
        return apply_affine(maps, torch.zeros_like(self.zoom), self.zoom, self.offset, "zeros", mode)

    def compute_aligned_loss(self, criterion: Loss, target: Tensor, logits: Tensor) -> Tensor:
        """Return the mean loss between the original and the warped images, over the pixels visible in both.

        Args:
            criterion: The per-sample loss.
            target: The logits of the original images, shape `(B, C)` or `(B, C, H, W)`.
            logits: The logits of the warped images, of the same shape.
        """
        if target.ndim == 2:
            return criterion(target, logits).mean()
        is_visible = self(torch.ones_like(target[:, :1]))[:, 0] > 0.999
        return masked_mean(criterion(self(target), logits), is_visible)


def strong_augment(
    images: Tensor, generator: Generator, shift: float, grayscale_probability: float
) -> Tensor:
    """Return `create_strong_view(images, generator, shift, grayscale_probability)` without the warp."""
    return create_strong_view(images, generator, shift, grayscale_probability)[0]


def create_strong_view(
    images: Tensor, generator: Generator, shift: float, grayscale_probability: float
) -> tuple[Tensor, Warp]:
    """Apply the augmentation of MiDEA's Table 11, sampled independently for each image.

    Args:
        images: Shape `(B, C, H, W)`.
        generator: The source of random samples.
        shift: The maximum translation, as a fraction of the side.
        grayscale_probability: The probability of converting an image to grayscale.

    Returns:
        The augmented images and their warp.
    """
    samples = generator.uniform((4 + JITTER_COUNT) * len(images) + JITTER_COUNT)
    return _apply_strong_view(images, samples, shift, grayscale_probability)


@compilable
def _apply_strong_view(
    images: Tensor, samples: Tensor, shift: float, grayscale_probability: float
) -> tuple[Tensor, Warp]:
    batch_size = len(images)
    zoom, offset, factors, order, grayscale_samples = samples.split(
        [batch_size, 2 * batch_size, JITTER_COUNT * batch_size, JITTER_COUNT, batch_size]
    )
    warp = Warp(
        _scale_uniform(0.98, 1.02, zoom), _compute_pixel_offsets(offset.view(2, batch_size).T, images, shift)
    )
    images = _apply_color_jitter(warp(images)[None], factors.view(1, JITTER_COUNT, batch_size), order[None])[
        0
    ]
    is_grayscale = grayscale_samples.view(-1, 1, 1, 1) < grayscale_probability
    return torch.where(is_grayscale, convert_to_grayscale(images), images), warp


def cotta_augment(images: Tensor, generator: Generator, views: int = 1) -> Tensor:
    """Return `views` views of `images` under CoTTA's augmentation, shape `(views · B, C, H, W)`.

    All images of a view share the parameters sampled from `generator`, except for the noise.
    """
    if views > 1 and can_read_without_sync(images):
        # Separately, each view skips the color operations that only another view's order needs.
        return torch.cat([cotta_augment(images, generator) for _ in range(views)])
    return _apply_cotta_augment(images, generator.uniform(views, WARP_SAMPLE_COUNT + 2 + images.numel()))


@compilable
def _apply_cotta_augment(images: Tensor, samples: Tensor) -> Tensor:
    warp, sigma, flip, noise = samples.split([WARP_SAMPLE_COUNT, 1, 1, images.numel()], dim=1)
    # The published padding of half a side is never exceeded, so it equals sampling with border padding.
    # A margin of 2 is all that the blur reads outside the crop.
    views = _apply_gaussian_blur(
        _jitter_and_warp(images, warp, "border", margin=2), _scale_uniform(0.001, 0.5, sigma)
    )
    views = _apply_flip(views, flip).add(convert_uniform_to_normal(noise).view_as(views), alpha=0.005)
    return views.clamp(0, 1).view(-1, *images.shape[1:])


def roid_augment(images: Tensor, generator: Generator) -> Tensor:
    """Augment `images` as CoTTA does, with reflection padding and no blur or noise, using `generator`."""
    warp, flip = generator.uniform(1, WARP_SAMPLE_COUNT + 1).split(WARP_SAMPLE_COUNT, dim=1)
    return _apply_flip(_jitter_and_warp(images, warp, "reflection", margin=0), flip).view_as(images)


def random_flip(images: Tensor, generator: Generator) -> Tensor:
    """Flip each of `images` horizontally with probability 0.5, using `generator`."""
    return _apply_flip(images, generator.uniform(len(images)))


def moco_augment(images: Tensor, generator: Generator) -> Tensor:
    """Apply MoCo v2's augmentation, without the crop, to each of `images`, using `generator`."""
    samples = generator.uniform(len(images), 2 * JITTER_COUNT + 4)
    factors, order, gate_samples, sigma = samples.split([JITTER_COUNT, JITTER_COUNT, 3, 1], dim=1)
    jitter_samples, grayscale_samples, blur_samples = gate_samples.T[..., None, None, None]
    jittered = _apply_color_jitter(images[:, None], factors[..., None], order, MOCO_RANGES)[:, 0]
    images = torch.where(jitter_samples < 0.8, jittered, images)
    images = torch.where(grayscale_samples < 0.2, convert_to_grayscale(images), images)
    blurred = _apply_gaussian_blur(
        F.pad(images, (5,) * 4, mode="replicate"), _scale_uniform(0.1, 2, sigma), radius=5
    )
    return random_flip(torch.where(blur_samples < 0.5, blurred, images), generator)


def shuffle_patches(images: Tensor, order: Tensor) -> Tensor:
    """Permute the patches of `images` by `order`, shape `(B, grid²)`.

    Images whose size the square grid does not divide are resized before and after.
    """
    grid = math.isqrt(order.shape[1])
    size = images.shape[2:]
    divisible_size = [max(1, side // grid) * grid for side in size]
    patches = (
        _resize_images(images, divisible_size)
        .unflatten(3, (grid, -1))
        .unflatten(2, (grid, -1))
        .permute(0, 2, 4, 1, 3, 5)
    )
    patches = patches.flatten(1, 2)[torch.arange(len(order), device=order.device)[:, None], order]
    shuffled = patches.unflatten(1, (grid, grid)).permute(0, 3, 1, 4, 2, 5)
    return _resize_images(shuffled.reshape(-1, images.shape[1], *divisible_size), size)


def _resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(size) == images.shape[2:]:
        return images
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def mask_random_square(images: Tensor, ratio: float, generator: Generator) -> Tensor:
    """Zero a square with `ratio` of the area inside each of `images`, positioned by `generator`."""
    side = min(round(math.sqrt(round(ratio * images[0, 0].numel()))), *images.shape[2:])
    axis_masks = []
    for length, samples in zip(images.shape[2:], generator.uniform(2, len(images), 1), strict=True):
        offsets = torch.arange(length, device=images.device) - (samples * (length - side + 1)).floor()
        axis_masks.append((offsets >= 0) & (offsets < side))
    return images.masked_fill(axis_masks[0][:, None, :, None] & axis_masks[1][:, None, None, :], 0)


def random_shift(images: Tensor, generator: Generator, shift: float) -> Tensor:
    """Translate each of `images` by up to `shift` of its side, with edge padding, using `generator`."""
    offset = _compute_pixel_offsets(generator.uniform(2, len(images)).T, images, shift)
    return apply_affine(images, images.new_zeros(1), images.new_ones(1), offset, padding="border")


def augment_segmentation_batch(
    images: Tensor, labels: Tensor, generator: Generator, shift: float
) -> tuple[Tensor, Tensor]:
    """Flip, zoom and translate each image together with its label map.

    Args:
        images: Shape `(B, C, H, W)`.
        labels: Shape `(B, H, W)`.
        generator: The source of random samples.
        shift: The maximum translation, as a fraction of the side.

    Returns:
        The images and the labels. Pixels from outside the frame get `IGNORE_LABEL`.
    """
    flip, zoom, offset = generator.uniform(len(images), 4).split([1, 1, 2], dim=1)
    warp = Warp(
        MAX_SEGMENTATION_ZOOM ** _scale_uniform(-1, 1, zoom[:, 0]),
        _compute_pixel_offsets(offset, images, shift),
    )
    warped_labels = (
        warp(_apply_flip(labels[:, None].float() - IGNORE_LABEL, flip), "nearest")[:, 0].long() + IGNORE_LABEL
    )
    return warp(_apply_flip(images, flip)), warped_labels


def apply_affine(
    images: Tensor, angle: Tensor, zoom: Tensor, offset: Tensor, padding: str, mode: str = "bilinear"
) -> Tensor:
    """Return `images` rotated and zoomed about their center, then translated.

    Args:
        images: Shape `(B, C, H, W)`.
        angle: Clockwise, in radians, with B elements or 1.
        zoom: The scale factors, likewise.
        offset: The translations (x, y) in pixels, shape `(B, 2)`.
        padding: The `padding_mode` of `grid_sample`.
        mode: Its interpolation mode.
    """
    height, width = images.shape[2:]
    x = torch.arange(width, device=images.device).view(1, 1, -1) - (width - 1) / 2 - offset[:, 0, None, None]
    y = (
        torch.arange(height, device=images.device).view(1, -1, 1)
        - (height - 1) / 2
        - offset[:, 1, None, None]
    )
    cos = (angle.cos() / zoom).view(-1, 1, 1)
    sin = (angle.sin() / zoom).view(-1, 1, 1)
    source = torch.stack(
        [(cos * x + sin * y) * (2 / (width - 1)), (cos * y - sin * x) * (2 / (height - 1))], dim=-1
    )
    source = source.expand(len(images), -1, -1, -1)
    return F.grid_sample(images, source, mode, padding_mode=padding, align_corners=True)


def _apply_color_jitter(
    views: Tensor, samples: Tensor, order: Tensor, ranges: Sequence[tuple[float, float]] = JITTER_RANGES
) -> Tensor:
    """`samples` has shape `(views, operations, B or 1)`. Operations run in ascending `order`."""
    if views.shape[2] not in (1, 3):
        raise InputError(
            f"This method's color jitter needs grey or RGB images, got {views.shape[2]} channels."
        )
    factors = torch.stack([_scale_uniform(*ranges[i], samples[:, i]) for i in range(JITTER_COUNT)])
    factors = factors[..., None, None, None]
    position = order.argsort(1).argsort(1).T
    # Slots are positions relative to hue, the most expensive operation, so that it runs once for all views.
    # A view has at most one operation per slot; the others get the identity factor 1.
    slot = position - position[HUE_INDEX]
    slots = torch.arange(1 - JITTER_COUNT, JITTER_COUNT, device=views.device).view(-1, 1, 1)
    is_in_slot = slot == slots
    # On a GPU, finding the empty slots would need a synchronization, so all of them run.
    is_slot_used = (
        is_in_slot.any(2).tolist()
        if can_read_without_sync(is_in_slot)
        else [[True] * JITTER_COUNT] * len(slots)
    )
    views = views.clamp(0, 1)
    for index, slot_factors in enumerate(torch.where(is_in_slot[..., None, None, None, None], factors, 1)):
        if index == JITTER_COUNT - 1:
            views = color.adjust_hue(views, factors[HUE_INDEX])
            continue
        if any(is_slot_used[index][:HUE_INDEX]):
            views = color.adjust_color(views, slot_factors[0], slot_factors[1], slot_factors[2])
        if is_slot_used[index][GAMMA_INDEX]:
            views = views ** slot_factors[GAMMA_INDEX]
    return views


def _jitter_and_warp(images: Tensor, samples: Tensor, padding: str, margin: int) -> Tensor:
    """Return one view per row of `samples`, with the batch folded into the channels."""
    factors, order, angle, zoom, offset = samples.split([JITTER_COUNT, JITTER_COUNT, 1, 1, 2], dim=1)
    views = _apply_color_jitter(images[None], factors[..., None], order).flatten(1, 2)
    if margin:
        views = F.pad(views, (margin,) * 4, mode="replicate")
    angle = _scale_uniform(-math.radians(15), math.radians(15), angle)
    zoom = _scale_uniform(0.9, 1.1, zoom)
    return apply_affine(views, angle, zoom, _compute_pixel_offsets(offset, images, 1 / 8), padding)


def _scale_uniform(low: float, high: float, samples: Tensor) -> Tensor:
    return low + (high - low) * samples


def _compute_pixel_offsets(samples: Tensor, images: Tensor, fraction: float) -> Tensor:
    """Return whole-pixel offsets (x, y) of up to `fraction` of the side, in either direction."""
    limits = (fraction * images.shape[3], fraction * images.shape[2])
    return torch.stack(
        [_scale_uniform(-limits[i], limits[i], samples[:, i]) for i in range(2)], dim=1
    ).round()


def _apply_flip(views: Tensor, samples: Tensor) -> Tensor:
    return torch.where(samples.view(-1, 1, 1, 1) < 0.5, views.flip(3), views)


def _apply_gaussian_blur(views: Tensor, sigma: Tensor, radius: int = 2) -> Tensor:
    """Blur each view with its `sigma`, without padding: each side shrinks by twice `radius`."""
    kernel_1d = (-0.5 * (torch.arange(-radius, radius + 1, device=views.device) / sigma).square()).softmax(1)
    kernels = (kernel_1d[:, None, :, None] * kernel_1d[:, None, None, :]).repeat_interleave(
        views.shape[1], dim=0
    )
    return F.conv2d(views.flatten(0, 1), kernels, groups=len(kernels)).unflatten(0, views.shape[:2])
