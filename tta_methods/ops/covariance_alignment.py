"""Whitening with a stream's running covariance, followed by coloring with the source's."""

import torch
from torch import Tensor, nn

from tta_methods.ops.statistics_collectors import compute_mean_and_scatter

RIDGE = 1e-5  # added to each covariance, and the floor of its eigenvalues
DRIFT_MOMENTUM = 0.2
MIN_DRIFT = 1e-6


def compute_matrix_power(matrices: Tensor, exponent: float) -> Tensor:
    """Return the symmetric `matrices`, shape `(G, D, D)`, to the power `exponent`."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))  # it raises on NaN
    return (eigenvectors * eigenvalues.clamp(min=RIDGE).pow(exponent)[:, None]) @ eigenvectors.mT


class CovarianceAlignment(nn.Module):
    """PEA's alignment of one block, whose channels form G groups of D. It synchronizes with the host.

    Args:
        source_mean: Shape `(G, 1, D)`.
        source_covariance: Shape `(G, D, D)`.
        momentum: The weight of a batch in the stream's mean and covariance.
        jump_ratio: A batch replaces them if it moves the mean by this multiple of the average drift.
    """

    source_mean: Tensor
    source_variance: Tensor
    source_root: Tensor
    mean: Tensor
    covariance: Tensor
    drift_ema: Tensor  # of the mean absolute difference between a batch's mean and `mean`
    has_estimate: Tensor

    def __init__(
        self, source_mean: Tensor, source_covariance: Tensor, momentum: float, jump_ratio: float
    ) -> None:
        super().__init__()
        self.momentum, self.jump_ratio = momentum, jump_ratio
        ridge = RIDGE * torch.eye(source_mean.shape[2])
        self.register_buffer("source_mean", source_mean.clone())
        self.register_buffer("source_variance", source_covariance.diagonal(0, 1, 2).clone())
        self.register_buffer("source_root", compute_matrix_power(source_covariance + ridge, 0.5))
        self.register_buffer("mean", torch.zeros_like(source_mean))
        self.register_buffer("covariance", torch.zeros_like(source_covariance))
        self.register_buffer("drift_ema", torch.zeros(()))
        self.register_buffer("has_estimate", torch.tensor(False))

    def compute_source_distance(self, groups: Tensor) -> Tensor:
        """Return the L2 distances of the means and variances of `groups`, `(G, N, D)`, from the source's."""
        variance, mean = torch.var_mean(groups, 1, correction=int(groups.shape[1] > 1))
        return (mean - self.source_mean[:, 0]).norm() + (variance - self.source_variance).norm()

    def restart(self) -> None:
        """Discard the stream's statistics, so that the next batch replaces them."""
        self.has_estimate.fill_(False)
        self.drift_ema.zero_()

    def forward(self, groups: Tensor, weight: float) -> Tensor:
        """Add `groups`, shape `(G, N, D)`, to the stream's statistics, and return it aligned by `weight`."""
        identity = torch.eye(groups.shape[2], device=groups.device)
        mean, scatter = compute_mean_and_scatter(groups)
        self._update(mean, scatter / max(1, groups.shape[1] - 1) + RIDGE * identity)
        with torch.autocast(groups.device.type, enabled=False):
            transform = compute_matrix_power(self.covariance, -0.5) @ self.source_root
            offset = self.mean.lerp(self.source_mean, weight)
            return torch.baddbmm(offset, groups - self.mean, identity.lerp(transform, weight))

    def _update(self, mean: Tensor, covariance: Tensor) -> None:
        momentum = 1.0
        if self.has_estimate:
            drift = (mean - self.mean).abs().mean()
            self.drift_ema.lerp_(drift, DRIFT_MOMENTUM)
            if not (drift > self.jump_ratio * self.drift_ema and self.drift_ema > MIN_DRIFT):
                momentum = self.momentum
        self.mean.lerp_(mean, momentum)
        self.covariance.lerp_(covariance, momentum)
        self.has_estimate.fill_(True)
