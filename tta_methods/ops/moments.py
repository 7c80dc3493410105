"""Means and standard deviations of features, for a batch or a stream."""

import torch
from torch import Tensor


def compute_moments(rows: Tensor) -> Tensor:
    """Return the means and unbiased standard deviations of `rows`, `(N, D)`, as `(2, D)`. One row gives 0."""
    return torch.stack([rows.mean(0), rows.std(0, correction=int(len(rows) > 1))])


def compute_moment_distances(rows: Tensor, moments: Tensor) -> Tensor:
    """Return the L2 distances between the moments of a batch and reference moments.

    Args:
        rows: Shape `(N, D)`.
        moments: Shape `(..., 2, D)`, as from `compute_moments`.

    Returns:
        Shape `(..., 2)`, or `(..., 1)` for a single row, which is compared by its mean alone.
    """
    if len(rows) == 1:
        return (rows - moments[..., :1, :]).norm(dim=-1)
    return (compute_moments(rows) - moments).norm(dim=-1)


class RunningMoments:
    """Accumulate per-column moments with Chan's parallel update, in float64 on the CPU."""

    def __init__(self) -> None:
        self.row_count = 0
        self.mean = self.squared_deviation_sum = torch.zeros((), dtype=torch.float64)

    def add_rows(self, rows: Tensor) -> None:
        """Add `rows`, shape `(N, D)`, where N may be 0. No reference to their storage is kept."""
        if not len(rows):
            return
        rows = rows.detach().cpu().double()
        batch_mean, batch_weight = rows.mean(0), len(rows) / (self.row_count + len(rows))
        delta = batch_mean - self.mean
        self.squared_deviation_sum = (
            self.squared_deviation_sum
            + (rows - batch_mean).square().sum(0)
            + delta.square() * self.row_count * batch_weight
        )
        self.mean = self.mean + delta * batch_weight
        self.row_count += len(rows)

    def compute_moments(self) -> Tensor:
        """Return the means and unbiased standard deviations, shape `(2, D)`, in float32."""
        variance = self.squared_deviation_sum / max(1, self.row_count - 1)
        return torch.stack([self.mean, variance.sqrt()]).float()
