"""CMF: continual momentum filtering."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from tta_methods.citations import Citation
from tta_methods.methods.roid import ROID, ROIDSettings
from tta_methods.registry import register
from tta_methods.settings import BelowOne, Fraction, setting

VIT_B_NORM_WEIGHT_COUNT = 38_400
# Bounds on one minus the Kalman gain. Above the maximum it is rounded to 1.
MIN_RETENTION = 0.89
MAX_RETENTION = 0.9999


@dataclass(frozen=True, kw_only=True)
class CMFSettings(ROIDSettings):
    """Settings of `CMF`. Here `source_decay` applies to the hidden state."""

    hidden_decay: Fraction = setting(0.99, "Decay of the trained weights toward the hidden state, per step.")
    noise: BelowOne = setting(
        0.005, "Process noise q for a ViT-B; it scales with the number of trained weights."
    )


@register("cmf")
class CMF(ROID):
    """ROID, with its weights averaged toward a Kalman-filtered state in place of the source's."""

    citation = Citation("Lee and Chang", "Continual Momentum Filtering on Parameter Space", "ICLR", "2024")
    settings_class = CMFSettings
    writes_only_through_ops = True
    version = 1
    settings: CMFSettings
    hidden_weights: Tensor
    variance: Tensor

    def setup(self) -> None:
        super().setup()
        self.register_buffer("hidden_weights", parameters_to_vector(self.source_weights))
        self.register_buffer("variance", torch.zeros(()))

    @torch.no_grad()
    def ensemble_weights(self) -> None:
        """Run one Kalman step on the hidden state, then move the trained weights toward it."""
        settings = self.settings
        weights = parameters_to_vector(self.trained_parameters)
        noise = settings.noise * len(weights) / VIT_B_NORM_WEIGHT_COUNT
        self.hidden_weights.lerp_(parameters_to_vector(self.source_weights), 1 - settings.source_decay)
        self.variance.mul_(settings.source_decay**2).add_(noise)
        retention = ((1 - noise) / (self.variance + 1 - noise)).clamp(min=MIN_RETENTION)
        retention = retention.masked_fill(retention >= MAX_RETENTION, 1)
        self.variance.mul_(retention)
        self.hidden_weights.lerp_(weights, 1 - retention)
        chunks = self.hidden_weights.split([parameter.numel() for parameter in self.trained_parameters])
        hidden_weights = [
            chunk.view_as(parameter).clone()
            for chunk, parameter in zip(chunks, self.trained_parameters, strict=True)
        ]
        self.moving_average(self.trained_parameters, hidden_weights, settings.hidden_decay).update()
