"""CMA-ES, as in Hansen's tutorial (2016), without negative weights. All its state is in buffers."""

import math

import torch
from torch import Tensor, nn

from tta_methods.runtime.generator import Generator


class CMA(nn.Module):
    """Derivative-free minimizer with an ask/tell interface. It starts at 0.

    Args:
        dimensions: The size of a solution.
        population: The number of solutions per generation.
        step_size: The initial standard deviation σ.
    """

    mean: Tensor
    step_size: Tensor
    covariance: Tensor
    cholesky_factor: Tensor
    covariance_path: Tensor
    step_size_path: Tensor
    generation: Tensor
    weights: Tensor

    def __init__(self, dimensions: int, population: int, step_size: float) -> None:
        super().__init__()
        n = dimensions
        self.population = population
        weights = math.log((population + 1) / 2) - torch.arange(1, population // 2 + 1).log()
        self.register_buffer("weights", weights / weights.sum(), persistent=False)
        self.mu_eff = mu_eff = float(1 / self.weights.square().sum())
        self.covariance_path_rate = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        self.step_size_path_rate = (mu_eff + 2) / (n + mu_eff + 5)
        self.damping = 1 + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + self.step_size_path_rate
        self.rank_one_rate = 2 / ((n + 1.3) ** 2 + mu_eff)
        self.rank_mu_rate = min(
            1 - self.rank_one_rate, 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff)
        )
        self.expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
        self.factorization_interval = max(
            1, int(1 / (10 * n * (self.rank_one_rate + self.rank_mu_rate)))
        )  # generations
        for name in ("mean", "covariance_path", "step_size_path"):
            self.register_buffer(name, torch.zeros(n))
        for name in ("covariance", "cholesky_factor"):
            self.register_buffer(name, torch.eye(n))
        self.register_buffer("step_size", torch.tensor(step_size))
        self.register_buffer("generation", torch.tensor(0))

    def ask(self, generator: Generator) -> Tensor:
        """Sample a generation with `generator`, shape `(population, dimensions)`."""
        return (
            self.mean
            + self.step_size * generator.normal(self.population, len(self.mean)) @ self.cholesky_factor.T
        )

    def tell(self, points: Tensor, values: Tensor) -> None:
        """Update the search distribution.

        Args:
            points: Shape `(N, dimensions)`. Injected solutions are allowed; their step length is clipped.
            values: Their objective values, shape `(N,)`.
        """
        n = len(self.mean)
        steps = (points[values.argsort(stable=True)[: len(self.weights)]] - self.mean) / self.step_size
        whitened = torch.linalg.solve_triangular(self.cholesky_factor, steps.T, upper=False).T
        shrink = ((math.sqrt(n) + 2 * n / (n + 2)) / whitened.norm(dim=1, keepdim=True)).clamp(max=1)
        steps = shrink * steps
        whitened = shrink * whitened
        self.mean += self.step_size * self.weights @ steps
        self.generation += 1

        self._update_path(self.step_size_path, self.step_size_path_rate, self.weights @ whitened)
        relative_norm = self.step_size_path.norm() / self.expected_norm
        h_sigma = relative_norm / (
            1 - (1 - self.step_size_path_rate) ** (2 * self.generation)
        ).sqrt() < 1.4 + 2 / (n + 1)
        self._update_path(self.covariance_path, self.covariance_path_rate, h_sigma * self.weights @ steps)
        variance_correction = (
            ~h_sigma * self.rank_one_rate * self.covariance_path_rate * (2 - self.covariance_path_rate)
        )
        self.covariance *= 1 + variance_correction - self.rank_one_rate - self.rank_mu_rate
        self.covariance.addr_(self.covariance_path, self.covariance_path, alpha=self.rank_one_rate)
        self.covariance.addmm_(steps.T * self.weights, steps, alpha=self.rank_mu_rate)
        self.step_size *= (self.step_size_path_rate / self.damping * (relative_norm - 1)).exp()
        if self.generation % self.factorization_interval == 0:
            factor, error_code = torch.linalg.cholesky_ex(self.covariance)
            self.cholesky_factor.copy_(torch.where(error_code > 0, self.cholesky_factor, factor))

    def _update_path(self, path: Tensor, rate: float, step: Tensor) -> None:
        path.mul_(1 - rate).add_(step, alpha=math.sqrt(rate * (2 - rate) * self.mu_eff))
