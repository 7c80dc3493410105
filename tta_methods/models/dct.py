"""The orthonormal two-dimensional DCT-II of images, and its inverse.

Two matrix products are fastest for small images and on a GPU, and they export to ONNX. Their cost per pixel
grows with the image's side, so large images on a CPU take Makhoul's FFT algorithm.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_FFT_SIDE_SUM = 1280  # height + width


def build_dct_matrix(size: int, device: torch.device) -> Tensor:
    """Return the orthonormal DCT-II matrix of shape `(size, size)` on `device`."""
    index = torch.arange(size, device=device)
    phase = index[:, None] * (2 * index + 1) % (4 * size)  # Reduced as integers, so that fp32 suffices.
    return torch.cos(math.pi / (2 * size) * phase) * ((1 + (index[:, None] > 0)) / size).sqrt()


def compute_dct(images: Tensor, row_dct: Tensor, column_dct: Tensor) -> Tensor:
    """Return the spectrum of `images`, given the DCT matrices `row_dct` and `column_dct` of their sides."""
    if not _prefers_fft(images):
        return row_dct @ images @ column_dct.T
    return _transform_last_axis(_transform_last_axis(images.mT).mT)


def compute_inverse_dct(spectrum: Tensor, row_dct: Tensor, column_dct: Tensor) -> Tensor:
    """Return the images whose `compute_dct` with `row_dct` and `column_dct` is `spectrum`."""
    if not _prefers_fft(spectrum):
        return row_dct.T @ spectrum @ column_dct
    return _invert_last_axis(_invert_last_axis(spectrum.mT).mT)


def _prefers_fft(values: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return values.is_cpu and values.dtype == torch.float32 and sum(values.shape[-2:]) >= MIN_FFT_SIDE_SUM


def _compute_twiddle_factors(size: int) -> Tensor:
    """Return s_k · exp(−iπk / 2·size) for k up to size / 2, where s_k makes the transform orthonormal."""
    index = torch.arange(size // 2 + 1, dtype=torch.float32)
    return torch.polar(((1 + (index > 0)) / size).sqrt(), -math.pi / (2 * size) * index)


def _transform_last_axis(values: Tensor) -> Tensor:
    size = values.shape[-1]
    reordered = torch.cat([values[..., ::2], values[..., 1::2].flip(-1)], dim=-1)
    rotated = torch.fft.rfft(reordered) * _compute_twiddle_factors(size)  # X[k] − i·X[size − k]
    return torch.cat([rotated.real, -rotated.imag[..., 1 : (size + 1) // 2].flip(-1)], dim=-1)


def _invert_last_axis(spectrum: Tensor) -> Tensor:
    size = spectrum.shape[-1]
    even_count = (size + 1) // 2
    mirrored = F.pad(-spectrum[..., even_count:].flip(-1), (1, 0))
    rotated = torch.complex(spectrum[..., : size // 2 + 1], mirrored)
    reordered = torch.fft.irfft(rotated * _compute_twiddle_factors(size).reciprocal(), size)
    values = torch.empty_like(reordered)
    values[..., ::2] = reordered[..., :even_count]
    values[..., 1::2] = reordered[..., even_count:].flip(-1)
    return values
