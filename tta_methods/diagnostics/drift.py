"""Drift detection: permutation tests of the maximum mean discrepancy (MMD) from reference images."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from tta_methods.diagnostics.prediction_cache import Features
from tta_methods.models.backbones.backbone import convert_to_grayscale
from tta_methods.models.input_correction import compute_intensity_quantiles
from tta_methods.runtime.generator import convert_uniform_to_normal

FALSE_ALARM_RATE = 0.01  # family-wise, over all the tests on one stream
PERMUTATION_COUNT = 4_999
MAX_WINDOW_COUNT = 10
MIN_WINDOW_IMAGES = 100
MAX_TESTED_IMAGES = 200  # per window
FREQUENCY_BAND_COUNT = 10
COVARIANCE_RIDGE = 0.01
FLAT_GRADIENT_THRESHOLD = 0.5 / 255


@dataclass(frozen=True)
class DriftWindow:
    """The drift scores of the images from `start` to `stop`, on embeddings and on pixel statistics.

    A score is the MMD, scaled so that its mean under the null hypothesis is 0 and its critical value is 1.
    """

    start: int
    stop: int
    embedding_score: float
    pixel_score: float

    @property
    def has_drifted(self) -> bool:
        """Whether either test is significant."""
        return max(self.embedding_score, self.pixel_score) > 1


def detect_drift(stream: Features, reference: Features) -> list[DriftWindow]:
    """Test `stream` against `reference`. Return the whole stream's window, then a long stream's parts."""
    image_count = len(stream.embeddings)
    window_count = min(MAX_WINDOW_COUNT, image_count // MIN_WINDOW_IMAGES)
    edges = np.linspace(0, image_count, 1 + window_count).round().astype(int).tolist()
    ranges = list(dict.fromkeys([(0, image_count), *pairwise(edges)]))
    significance_level = FALSE_ALARM_RATE / (len(Features._fields) * len(ranges))  # Bonferroni
    windows = []
    for start, stop in ranges:
        indices = np.linspace(start, stop - 1, min(MAX_TESTED_IMAGES, stop - start)).round().astype(int)
        embeddings, pixel_statistics = (
            torch.from_numpy(np.concatenate([stream_rows[indices], reference_rows])).float()
            for stream_rows, reference_rows in zip(stream, reference, strict=True)
        )
        weights = _get_permutation_weights(len(indices), len(embeddings))
        discrepancies = (
            ((weights @ _compute_gaussian_kernel(embeddings)) * weights).sum(1),
            (weights @ _whiten_normal_scores(pixel_statistics)).square().sum(1),
        )
        scores = (_compute_drift_score(values, significance_level) for values in discrepancies)
        windows.append(DriftWindow(start, stop, *scores))
    return windows


def compute_pixel_statistics(images: Tensor) -> Tensor:
    """Return color, intensity and spectral statistics, `(N, D)`, of `images`, `(N, 3, H, W)`.

    The embeddings of a robust model are largely invariant to these.
    """
    luminance = convert_to_grayscale(images)[:, 0]
    chrominance = images[:, 0] - images[:, 2]
    gradients = [luminance.diff(dim=axis).abs().flatten(1) for axis in (1, 2)]
    scalars = [
        (images.amax(1) - images.amin(1)).mean((1, 2)),
        *(gradient.mean(1) for gradient in gradients),
        *((gradient < FLAT_GRADIENT_THRESHOLD).float().mean(1) for gradient in gradients),
        (gradients[0] + 1e-3).log().mean(1),
    ]
    vectors = [
        images.mean((2, 3)),
        images.std((2, 3)),
        compute_intensity_quantiles(images, is_traceable=False),
        _compute_spectral_slopes(luminance),
        _compute_spectral_slopes(chrominance),
    ]
    return torch.cat([*vectors, torch.stack(scalars, 1)], 1)


def _compute_spectral_slopes(planes: Tensor) -> Tensor:
    """Return the log ratio of the power in each radial frequency band to that in the next lower band."""
    height, width = planes.shape[1:]
    radii = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width)).flatten().to(planes.device)
    bands = (radii * 2).sqrt().mul(FREQUENCY_BAND_COUNT).long().clamp(max=FREQUENCY_BAND_COUNT)
    power = torch.view_as_real(torch.fft.rfft2(planes - planes.mean((1, 2), keepdim=True))).square().sum(3)
    band_power = planes.new_zeros(len(planes), FREQUENCY_BAND_COUNT + 1).index_add(1, bands, power.flatten(1))
    return (band_power + 1e-6).log().diff()


def _compute_gaussian_kernel(rows: Tensor) -> Tensor:
    squared_distances = torch.cdist(rows, rows).square()
    return (-squared_distances / squared_distances.median().clamp(min=1e-12)).exp()


def _whiten_normal_scores(rows: Tensor) -> Tensor:
    """With a linear kernel on the result, shaped as `rows`, the MMD is Hotelling's statistic."""
    columns = rows.T.contiguous()
    sorted_columns = rows.T.sort().values.contiguous()
    ranks = sum(torch.searchsorted(sorted_columns, columns, right=right) for right in (False, True)) / 2
    scores = convert_uniform_to_normal(torch.as_tensor(ranks) / len(rows))
    factor = torch.linalg.cholesky(scores.cov() + COVARIANCE_RIDGE * torch.eye(len(scores)))
    return torch.linalg.solve_triangular(factor, scores, upper=False).T


def _compute_drift_score(discrepancies: Tensor, significance_level: float) -> float:
    """Return the scaled MMD, given `discrepancies` for the observed split and then for each permutation."""
    null_distribution = discrepancies[1:].sort(descending=True).values
    critical_value = null_distribution[math.floor(significance_level * len(discrepancies)) - 1]
    null_mean = null_distribution.mean()
    return float((discrepancies[0] - null_mean) / (critical_value - null_mean + 1e-6))


@cache
def _get_permutation_weights(stream_count: int, total_count: int) -> Tensor:
    """Return the weights of the observed split, followed by those of random permutations."""
    is_stream = np.arange(total_count) < stream_count
    weights = np.where(is_stream, 1 / stream_count, -1 / (total_count - stream_count)).astype(np.float32)
    permuted = np.random.default_rng(0).permuted(np.tile(weights, (PERMUTATION_COUNT, 1)), axis=1)
    return torch.from_numpy(np.vstack([weights, permuted]))
