"""FOA: forward-only adaptation."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.models.backbones.vit import ViT
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.ops.cma import CMA
from tta_methods.ops.losses import entropy
from tta_methods.ops.moments import RunningMoments, compute_moment_distances
from tta_methods.ops.statistics_collectors import CLASS_TOKEN_MOMENTS
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import (
    AtLeastTwo,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Settings,
    SourceUse,
    setting,
)

REFERENCE_BATCH_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class FOASettings(Settings):
    """Settings of `FOA`."""

    prompts: Annotated[Count, Field(le=16)] = setting(
        3, "Number of prompt tokens. The search's memory is quadratic in it."
    )
    population: AtLeastTwo = setting(27, "Population size of CMA-ES.")
    step_size: Positive = setting(1.0, "Initial step size of CMA-ES.")
    discrepancy_weight: NonNegative = setting(0.4, "Weight λ of the feature discrepancy in the fitness.")
    decay: Fraction = setting(0.9, "EMA decay of the mean feature.")
    source_images: AtLeastTwo = setting(50_000, "Maximum number of source images for the feature statistics.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"discrepancy_weight": self.discrepancy_weight * factor}

    def source_use(self) -> SourceUse:
        return "required"


@register("foa")
class FOA(TTAMethod):
    """Searches with CMA-ES for prompts that give low entropy and the source's feature statistics."""

    citation = Citation("Niu et al.", "Test-Time Model Adaptation with Only Forward Passes", "ICML", "2024")
    settings_class = FOASettings
    cost = "28 F"
    writes_only_through_ops = True
    needs_patches = True
    needs_class_token = True
    needs_head = True
    accepts_source_statistics = True
    branches_on_host = True
    predicts_after_adapting = True
    settings: FOASettings
    model: ViT
    best_prompts: Tensor
    source_moments: Tensor  # means and standard deviations of all blocks' class tokens
    source_mean: Tensor
    feature_mean_ema: Tensor

    def setup(self) -> None:
        settings = self.settings
        model = self.model
        self.search = CMA(settings.prompts * model.width, settings.population, settings.step_size)
        self.with_buffers = [self.search]
        self.register_buffer("best_prompts", model.create_initial_prompts(settings.prompts))
        self.register_buffer("source_moments", torch.zeros(2, len(model.encoder.blocks) * model.width))
        for name in ("source_mean", "feature_mean_ema"):
            self.register_buffer(name, torch.zeros(model.head.in_features))

    def learn_from_source(self, source: SourceData) -> None:
        token_moments = RunningMoments()
        feature_moments = RunningMoments()
        for images, _ in source.batches(self.settings.source_images):
            output, class_tokens = self.model.forward_with_prompts(images, self.best_prompts[:0])
            token_moments.add_rows(torch.cat(class_tokens, 1))
            feature_moments.add_rows(output.feature)
        self.source_moments.copy_(token_moments.compute_moments())
        self.source_mean.copy_(feature_moments.compute_moments()[0])

    def learn_from_statistics(self, statistics: SourceStatistics) -> bool:
        if CLASS_TOKEN_MOMENTS not in statistics.extras or statistics.feature_mean is None:
            return False
        self.source_moments.copy_(statistics.extras[CLASS_TOKEN_MOMENTS])
        self.source_mean.copy_(statistics.feature_mean)
        return True

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        prompts = torch.cat([self.search.ask(self.generator), self.best_prompts.view(1, -1)])
        evaluations = [self.evaluate_prompt(images, prompt) for prompt in prompts]
        fitness, features = map(torch.stack, zip(*evaluations, strict=True))
        self.finite.require(fitness.isfinite())
        best_index = fitness.argmin()
        is_first_batch = self.search.generation == 0
        logits = self.classify_shifted_features(features[best_index])
        self.best_prompts.copy_(prompts[best_index].view_as(self.best_prompts))
        self.feature_mean_ema.lerp_(features.mean((0, 1)), torch.where(is_first_batch, 1, 1 - settings.decay))
        self.search.tell(prompts, fitness)
        self.log("fitness", fitness[best_index])
        return logits

    def answer(self, images: Tensor) -> Tensor:
        return self.classify_shifted_features(
            self.model.forward_with_prompts(images, self.best_prompts)[0].feature
        )

    def evaluate_prompt(self, images: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fitness of the flat `prompt` on `images` (lower is better), and the features."""
        output, tokens = self.model.forward_with_prompts(images, prompt.view_as(self.best_prompts))
        discrepancy = (
            compute_moment_distances(torch.cat(tokens, 1), self.source_moments).square().sum()
            * len(images)
            / REFERENCE_BATCH_SIZE
        )
        return entropy(output.logits).sum() + self.settings.discrepancy_weight * discrepancy, output.feature

    def classify_shifted_features(self, features: Tensor) -> Tensor:
        """Return the logits of `features`, shape `(B, D)`, after the back-to-source activation shift."""
        shift = (self.source_mean - self.feature_mean_ema) * (self.search.generation > 0)
        return self.model.classify_features(features + shift)
