"""DOTA: online Gaussian discriminant analysis of the features, weighted by the model's predictions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.errors import InputError
from tta_methods.registry import register
from tta_methods.settings import NonNegative, Positive, Settings, setting

INITIAL_MEAN = 0.001
SHRINKAGE = 1e-4
MAX_SCATTER_BYTES = 4 * 2**30


@dataclass(frozen=True, kw_only=True)
class DOTASettings(Settings):
    """Settings of `DOTA`, as published for ImageNet."""

    max_weight: NonNegative = setting(0.2, "Upper bound η of the weight of the discriminant scores.")
    weight_per_sample: NonNegative = setting(0.005, "Growth ρ of that weight with the mean count of a class.")
    initial_variance: Positive = setting(0.002, "Initial variance σ² of each feature coordinate.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"max_weight": self.max_weight * factor, "weight_per_sample": self.weight_per_sample * factor}


class ClassGaussians(nn.Module):
    """A count, mean and scatter matrix for each of `num_classes`, for features of `width` and `variance`."""

    counts: Tensor
    means: Tensor
    scatters: Tensor  # the covariance times the count

    def __init__(self, num_classes: int, width: int, variance: float) -> None:
        super().__init__()
        if (byte_count := 4 * num_classes * width**2) > MAX_SCATTER_BYTES:
            raise InputError(
                f"dota needs {byte_count / 2**30:.1f} GiB for the covariances of {num_classes} classes of "
                f"{width} features; the limit is {MAX_SCATTER_BYTES >> 30} GiB."
            )
        self.register_buffer("counts", torch.ones(num_classes))
        self.register_buffer("means", torch.full((num_classes, width), INITIAL_MEAN))
        self.register_buffer("scatters", (variance * torch.eye(width)).repeat(num_classes, 1, 1))

    def compute_scores(self, features: Tensor) -> Tensor:
        """Return the linear discriminant of `features`, shape `(B, D)`, under the mean covariance."""
        covariance = torch.tensordot(1 / self.counts, self.scatters, 1) / len(self.counts)
        covariance = covariance.lerp(torch.eye(len(covariance), device=covariance.device), SHRINKAGE)
        weights = torch.linalg.solve(covariance, self.means.T)
        return features @ weights - (self.means.T * weights).sum(0) / 2

    def update_estimates(self, features: Tensor, weights: Tensor) -> None:
        """Add `features`, shape `(B, D)`, to each class with `weights`, shape `(B, C)`."""
        deviations = features - self.means[:, None]
        weighted = weights.T[..., None] * deviations
        self.scatters.baddbmm_(weighted.mT, deviations)
        self.counts += weights.sum(0)
        self.means += weighted.sum(1) / self.counts[:, None]


@register("dota")
class DOTA(TTAMethod):
    """Adds discriminant scores to the logits, then updates each class's Gaussian with the batch."""

    citation = Citation(
        "Han et al.", "DOTA: Distributional Test-Time Adaptation of Vision-Language Models", "NeurIPS", "2025"
    )
    settings_class = DOTASettings
    cost = "1 F"
    writes_only_through_ops = True
    branches_on_host = True  # the solver synchronizes
    needs_head = True
    takes_single_images = True
    settings: DOTASettings

    def setup(self) -> None:
        width = self.model.head.weight.shape[1]
        self.gaussians = ClassGaussians(self.model.num_classes, width, self.settings.initial_variance)

    def step(self, images: Tensor) -> Tensor:
        settings, gaussians = self.settings, self.gaussians
        output = self.model(images, tokens=False)
        features = F.normalize(output.feature)
        weight = (settings.weight_per_sample * gaussians.counts.mean()).clamp(max=settings.max_weight)
        logits = output.logits + weight * gaussians.compute_scores(features)
        self.finite.require(logits.isfinite())
        if not self.finite.tripped:  # a rollback would copy the scatter matrices in every step
            gaussians.update_estimates(features, output.logits.softmax(1))
        return logits
