"""LAME: Laplacian-adjusted maximum-likelihood estimation."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.registry import register
from tta_methods.runtime.engine import can_read_without_sync
from tta_methods.settings import Count, Settings, setting


@dataclass(frozen=True, kw_only=True)
class LAMESettings(Settings):
    """Settings of `LAME`."""

    affinity: Literal["rbf", "knn", "linear"] = setting("rbf", "Affinity kernel: rbf, knn or linear.")
    neighbours: Count = setting(5, "Number of nearest neighbors, for rbf and knn.")
    symmetric: bool = setting(False, "Symmetrize the affinity matrix.")
    iterations: Count = setting(100, "Maximum number of fixed-point iterations.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {} if self.affinity == "linear" else {"neighbours": max(1, round(self.neighbours * factor))}


@register("lame")
class LAME(TTAMethod):
    """Gives images with similar features similar predictions, without training. For class-sorted streams."""

    citation = Citation("Boudiaf et al.", "Parameter-free Online Test-time Adaptation", "CVPR", "2022")
    settings_class = LAMESettings
    cost = "1 F"
    writes_only_through_ops = True
    needs_head = True
    settings: LAMESettings

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        output = self.model(images, tokens=False)
        log_probabilities = (output.logits.softmax(1) + 1e-10).log()
        affinities = self.compute_affinities(F.normalize(output.feature))
        affinities = (affinities + affinities.T) / 2 if settings.symmetric else affinities
        logits = log_probabilities
        for _ in range(settings.iterations):
            previous_logits = logits
            logits = log_probabilities.addmm(affinities, logits.softmax(1))
            if can_read_without_sync(logits) and logits.equal(previous_logits):
                break
        return logits

    def compute_affinities(self, features: Tensor) -> Tensor:
        """Return the `(B, B)` affinities of the L2-normalized `features`, shape `(B, D)`."""
        settings = self.settings
        if settings.affinity == "linear":
            return features @ features.T
        distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.sort(dim=1, stable=True)  # column 0 is the image itself
        if settings.affinity == "knn":
            return torch.zeros_like(distances).scatter(1, nearest.indices[:, 1 : 1 + settings.neighbours], 1)
        bandwidth = nearest.values[:, : settings.neighbours][:, -1].mean().clamp(min=1e-12)
        return (-(distances / bandwidth).square() / 2).exp()
