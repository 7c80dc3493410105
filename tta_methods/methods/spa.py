"""SPA: self-bootstrapping from an image to two degraded views of it."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.feature_predictor import FeaturePredictor
from tta_methods.ops.losses import kl_divergence, masked_mean
from tta_methods.registry import register
from tta_methods.settings import Fraction, NonNegative, OptimSettings, setting

LOW_FREQUENCY_FRACTION = 0.2  # of each side of the spectrum
NOISE_GRID_SIZE = 14  # cells per side: 16-pixel patches at 224 pixels


@dataclass(frozen=True, kw_only=True)
class SPASettings(OptimSettings):
    """Settings of `SPA`. The defaults are the published ones for ViT-B."""

    lr: NonNegative = setting(1e-2, "Learning rate of the norm layers.")
    nesterov: bool = setting(False, "Whether SGD uses Nesterov momentum.")
    predictor_lr: NonNegative = setting(5e-2, "Learning rate of the predictor.")
    frequency_mask_ratio: Fraction = setting(0.2, "Probability of zeroing each low-frequency amplitude.")
    noise_ratio: Annotated[float, Field(gt=0, le=1)] = setting(0.4, "Mean weight of the noise in its view.")
    noise_step_size: NonNegative = setting(1.0, "Step size of the gradient ascent on the noise weights.")


@register("spa")
class SPA(TTAMethod):
    """Trains the predictions on a frequency-masked and on a noisy view toward the one on the image."""

    citation = Citation("Niu et al.", "Self-Bootstrapping for Versatile Test-Time Adaptation", "ICML", "2025")
    settings_class = SPASettings
    cost = "3 F + 2 B"
    writes_only_through_ops = True
    needs_head = True
    predicts_with = "model"
    settings: SPASettings

    def setup(self) -> None:
        settings = self.settings
        self.model.use_batch_statistics()
        self.predictor = FeaturePredictor(self.model)
        shape = (1, 1, NOISE_GRID_SIZE, NOISE_GRID_SIZE)
        self.noise_amplitudes = nn.Parameter(torch.full(shape, math.sqrt(settings.noise_ratio)))
        self.optimize(self.model.norm_parameters())
        self.optimize(self.predictor.parameters(), settings.predictor_lr)
        self.optimize([self.noise_amplitudes], settings.noise_step_size)

    def step(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            target = self.model.logits(images)
        centered = 2 * images - 1  # the views are defined on pixels in [-1, 1]
        views = self.mask_low_frequencies(centered), self.add_noise(centered)
        frequency_loss, noise_loss = (self.compute_view_loss((view + 1) / 2, target) for view in views)
        self.update(frequency_loss + noise_loss)
        self.project_noise_amplitudes()
        return target

    def compute_view_loss(self, view: Tensor, target: Tensor) -> Tensor:
        """Return the mean KL divergence from the logits `target`, where `view` lowers the confidence."""
        logits = self.predictor(self.model, self.model(view, tokens=False).feature)
        is_less_confident = logits.softmax(1).amax(1) < target.softmax(1).amax(1)
        return masked_mean(kl_divergence(target, logits), is_less_confident)

    def mask_low_frequencies(self, images: Tensor) -> Tensor:
        """Return `images` without random conjugate pairs of their low-frequency Fourier coefficients."""
        (rows, is_low_row), (columns, is_low_column) = (
            _compute_frequencies(size, images.device) for size in images.shape[2:]
        )
        is_first_of_pair = (rows[:, None] < 0) | (rows[:, None] == 0) & (columns >= 0)
        is_dropped = self.generator.uniform(*images.shape) < self.settings.frequency_mask_ratio
        is_dropped &= is_low_row[:, None] & is_low_column & is_first_of_pair
        is_dropped = is_dropped | is_dropped.flip(2, 3).roll((1, 1), (2, 3))
        return torch.fft.ifft2(torch.fft.fft2(images) * ~is_dropped).real

    def add_noise(self, images: Tensor) -> Tensor:
        """Return `images`, in [-1, 1], blended with one noise image by the learned weight of each cell."""
        amplitudes = 2 * self.noise_amplitudes.detach() - self.noise_amplitudes  # reverses the gradient
        weights = F.interpolate(amplitudes.square(), images.shape[2:])
        return images.lerp(self.generator.normal(1, *images.shape[1:]), weights).clamp(-1, 1)

    @torch.no_grad()
    def project_noise_amplitudes(self) -> None:
        """Rescale the amplitudes to a mean square of `noise_ratio`, and clamp them to [-1, 1]."""
        amplitudes = self.noise_amplitudes
        projected = amplitudes * (self.settings.noise_ratio / amplitudes.square().mean()).sqrt()
        amplitudes.copy_(torch.where(self.finite.tripped.bool(), amplitudes, projected.clamp(-1, 1)))


def _compute_frequencies(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the signed frequency of each FFT index along a side of `size`, and whether it is low."""
    frequencies = (torch.arange(size, device=device) + size // 2) % size - size // 2
    window_size = max(1, int(size * LOW_FREQUENCY_FRACTION))
    return frequencies, (frequencies >= -(window_size // 2)) & (frequencies < (window_size + 1) // 2)
