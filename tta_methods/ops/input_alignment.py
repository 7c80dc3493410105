"""Input alignment: match a stream's color, contrast and power spectrum to those of the training images.

A camera changes these statistics far more than a change of the class prior does. The transform is a DCT,
which has no wrap-around artifacts.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tta_methods.errors import InputError
from tta_methods.models.dct import build_dct_matrix, compute_dct
from tta_methods.models.input_correction import InputCorrection
from tta_methods.models.source_statistics import InputStatistics

MAX_BAND_COUNT = 22  # Band k is centered on 2^(k/2) cycles per image.
DESCRIPTOR_ROWS = 2 + MAX_BAND_COUNT  # The mean, the log variance, and the log power of each band.
POWER_FLOOR = 1e-3 / 255**2  # Far below the quantization noise of 8-bit images.
RESAMPLED_BAND_COUNT = 2  # The power of the top octave depends on the resampling filter.
LOW_BAND_COUNT = 6  # These bands measure contrast independently of blur and noise.
MAX_DETAIL_GAIN = 5.0  # Relative to the contrast gain.
EXCESS_CONTRAST_RANGE = 0.1  # The log contrast excess at which the mean is no longer corrected.
COVARIANCE_RIDGE = 1e-3
MEMORY_IMAGES = 32
RECENT_IMAGES = 4
MIN_SHIFT_DISTANCE = 1.5  # Squared Mahalanobis distance; about that of one class from all classes.
SHIFT_EXIT_RATIO = 0.6  # Hysteresis: the fraction of the threshold at which a shift ends.
MIN_CHANGE_RATIO = 0.1  # Squared distance between two domains, relative to the scatter within one.
NOISE_MULTIPLE = 2.5  # A squared distance is significant at this multiple of its expected sampling noise.
MAX_SCATTER_GROWTH = 4.0  # Limits the contribution of one image, such as the first of a new domain.


def count_bands(height: int, width: int) -> int:
    """Return the number of half-octave bands up to the Nyquist frequency of a `height` × `width` image."""
    return max(1, min(MAX_BAND_COUNT, round(math.log2(height * width / 4)) + 1))


class _Basis(NamedTuple):
    row_dct: Tensor  # The orthonormal DCT-II matrix, shape (height, height).
    column_dct: Tensor
    band_weights: Tensor  # Triangular weights of each DCT coefficient, shape (band_count, height * width).


@torch.inference_mode(False)
def _build_basis(height: int, width: int, device: torch.device) -> _Basis:
    rows, columns = (torch.arange(size, device=device) / (2 * size) for size in (height, width))
    cycles = torch.hypot(rows[:, None], columns).flatten() * math.sqrt(height * width)
    bands = torch.arange(count_bands(height, width), device=device)[:, None]
    distances = (2 * cycles.log2()).clamp(0, len(bands) - 1) - bands
    weights = distances.abs_().neg_().add_(1).clamp_(min=0).mul_(cycles > 0)  # in place: 160 MB at 1080p
    return _Basis(build_dct_matrix(height, device), build_dct_matrix(width, device), weights)


_build_cached_basis = lru_cache(maxsize=2)(_build_basis)


def _get_basis(height: int, width: int, device: torch.device) -> _Basis:
    """Cache only on the CPU: a CUDA graph would keep reading a tensor that the cache has evicted."""
    return (_build_cached_basis if device.type == "cpu" else _build_basis)(height, width, device)


def compute_image_descriptors(images: Tensor) -> Tensor:
    """Return the mean, the log variance and the log band powers of each channel of `images`.

    Args:
        images: Shape `(batch, channels, height, width)`, in [0, 1].

    Returns:
        Shape `(batch, DESCRIPTOR_ROWS, channels)`. Rows of bands above the Nyquist frequency are zero.
    """
    height, width = images.shape[2:]
    basis = _get_basis(height, width, images.device)
    spectrum = compute_dct(images, basis.row_dct, basis.column_dct)
    power = spectrum.flatten(2).square() @ basis.band_weights.T / (height * width)
    log_power = (torch.cat([power.sum(2, keepdim=True), power], dim=2) + POWER_FLOOR).log()
    descriptors = torch.cat([spectrum[:, :, 0, :1] / math.sqrt(height * width), log_power], dim=2)
    return nn.functional.pad(descriptors, (0, DESCRIPTOR_ROWS - descriptors.shape[2])).mT


class StreamEstimate(nn.Module):
    """Running moments of a stream's descriptors since its latest change of domain.

    Args:
        source_mean: The initial mean, shape `(DESCRIPTOR_ROWS, channels)`.
        scatter: The initial expected squared Mahalanobis distance of one image from its domain's mean.
        persistent: Whether the buffers are part of the state.
    """

    mean: Tensor  # Over at most `MEMORY_IMAGES` images.
    recent_mean: Tensor  # Over about `RECENT_IMAGES` images, or one batch.
    last_descriptor: Tensor
    scatter: Tensor
    image_count: Tensor
    has_changed: Tensor  # Whether the latest batch started a new domain.
    is_shifted: Tensor  # Whether `mean` differs from the source's by more than a class prior explains.

    def __init__(self, source_mean: Tensor, scatter: Tensor, persistent: bool) -> None:
        super().__init__()
        for name in ("mean", "recent_mean", "last_descriptor"):
            self.register_buffer(name, source_mean.clone(), persistent)
        self.register_buffer("scatter", scatter.clone(), persistent)
        self.register_buffer("image_count", torch.zeros(()), persistent)
        for name in ("has_changed", "is_shifted"):
            self.register_buffer(name, torch.tensor(False), persistent)


class InputAlignment(nn.Module):
    """Estimates how a stream's images differ from the training images, and corrects the difference.

    `update` is `observe` followed by `commit`. `observe` changes no state, so a method can choose its branch
    from `pending` and commit inside its step. No method synchronizes with the host.

    Args:
        source: Statistics of the training images.
        strength: The corrected fraction of the difference, in log power and in the mean.
    """

    source_mean: Tensor
    whitening: Tensor

    def __init__(self, source: InputStatistics, strength: float = 0.85) -> None:
        super().__init__()
        self.strength, self.source_band_count = strength, source.band_count
        covariance, identity = source.covariance.double(), torch.eye(len(source.covariance)).double()
        # The factor is triangular, so its leading block whitens the leading rows of a descriptor.
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance + COVARIANCE_RIDGE * identity))
        scatter = (whitening @ covariance @ whitening.T).trace().clamp(min=1).float()
        self.register_buffer("source_mean", source.mean.clone(), persistent=False)
        self.register_buffer("whitening", whitening.float(), persistent=False)
        self.stream = StreamEstimate(source.mean, scatter, persistent=True)
        self.pending = StreamEstimate(source.mean, scatter, persistent=False)

    def update(self, images: Tensor) -> None:
        """Add `images`, shape `(batch, channels, height, width)`, to the stream's estimate."""
        self.observe(images)
        self.commit()

    @torch.no_grad()
    def observe(self, images: Tensor) -> None:
        """Write to `pending` the estimate with `images`, shape `(batch, channels, height, width)`."""
        if images.shape[1] != self.source_mean.shape[1]:
            raise InputError(
                f"The source statistics are of images with {self.source_mean.shape[1]} channels, "
                f"got {images.shape[1]}."
            )
        stream, pending, batch_size = self.stream, self.pending, len(images)
        descriptors = compute_image_descriptors(images)
        batch_mean, row_count = descriptors.mean(0), 2 + self.count_shared_bands(*images.shape[2:])

        # Successive differences estimate the scatter within a domain, at any batch size.
        steps = descriptors.diff(dim=0, prepend=stream.last_descriptor[None])
        scatter = (self._compute_distance(steps, row_count) / 2).minimum(MAX_SCATTER_GROWTH * stream.scatter)
        scatter = stream.scatter.lerp(scatter.mean(), 1 - (1 - 1 / MEMORY_IMAGES) ** batch_size).clamp(min=1)

        recent_mean = stream.recent_mean.lerp(batch_mean, min(1, batch_size / RECENT_IMAGES))
        noise = 1 / max(batch_size, RECENT_IMAGES) + 1 / stream.image_count.clamp(min=1)
        threshold = scatter * (MIN_CHANGE_RATIO + NOISE_MULTIPLE * noise)
        has_changed = self._compute_distance(recent_mean - stream.mean, row_count) > threshold

        image_count = stream.image_count * ~has_changed + batch_size
        image_count = image_count.clamp(max=max(MEMORY_IMAGES, batch_size))
        mean = stream.mean.lerp(batch_mean, batch_size / image_count)
        threshold = MIN_SHIFT_DISTANCE + NOISE_MULTIPLE * scatter / image_count
        threshold = torch.where(stream.is_shifted, SHIFT_EXIT_RATIO * threshold, threshold)

        pending.mean.copy_(mean)
        pending.recent_mean.copy_(torch.where(has_changed, batch_mean, recent_mean))
        pending.last_descriptor.copy_(descriptors[-1])
        pending.scatter.copy_(scatter)
        pending.image_count.copy_(image_count)
        pending.has_changed.copy_(has_changed)
        pending.is_shifted.copy_(self._compute_distance(mean - self.source_mean, row_count) > threshold)

    def commit(self) -> None:
        """Make the estimate of the latest `observe` the stream's."""
        for buffer, value in zip(self.stream.buffers(), self.pending.buffers(), strict=True):
            buffer.copy_(value)

    def forward(self, images: Tensor) -> Tensor:
        """Return `images`, shape `(batch, channels, height, width)`, with the present correction."""
        return self.build_correction(*images.shape[2:])(images)

    def build_correction(self, height: int, width: int) -> InputCorrection:
        """Return the present correction for images of `height` × `width` pixels, as a fixed module."""
        band_count = self.count_shared_bands(height, width)
        difference = self.strength * (self.source_mean - self.stream.mean)
        offset, log_contrast_gain, log_gain = (
            difference[0],
            difference[1] / 2,
            difference[2:][:band_count] / 2,
        )
        # A degraded camera loses contrast. An excess indicates other content, such as a white background.
        excess = -log_gain[:LOW_BAND_COUNT].mean().clamp(max=0)
        offset = offset * (1 - excess / EXCESS_CONTRAST_RANGE).clamp(min=0)
        log_contrast_gain = log_contrast_gain - log_contrast_gain.mean().clamp(max=0)
        log_gain = (log_gain + excess).minimum(log_contrast_gain + math.log(MAX_DETAIL_GAIN))
        row_dct, column_dct, weights = _get_basis(height, width, log_gain.device)
        log_gain = torch.cat([log_gain, log_gain[-1:].expand(len(weights) - band_count, -1)])
        gain = (log_gain.T @ weights).exp().view(-1, height, width)
        return InputCorrection(gain, offset.view(-1, 1, 1), row_dct, column_dct)

    def count_shared_bands(self, height: int, width: int) -> int:
        """Return the number of bands in which `height` × `width` images are comparable with the source's."""
        band_count = count_bands(height, width)
        if band_count == self.source_band_count:
            return band_count
        return max(1, min(band_count, self.source_band_count) - RESAMPLED_BAND_COUNT)

    def _compute_distance(self, differences: Tensor, row_count: int) -> Tensor:
        """Return the squared Mahalanobis norm of the first `row_count` rows of descriptor `differences`."""
        values = differences[..., :row_count, :].flatten(-2)
        return (values @ self.whitening[: values.shape[-1], : values.shape[-1]].T).square().sum(-1)
