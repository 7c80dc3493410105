"""DPCore: a dynamic prompt coreset."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.models.backbones.vit import ViT
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.ops.moments import RunningMoments, compute_moment_distances, compute_moments
from tta_methods.ops.statistics_collectors import CONFIDENT_FEATURE_MOMENTS, is_confident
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

PROMPT_WEIGHT_DECAY = 0.01


@dataclass(frozen=True, kw_only=True)
class DPCoreSettings(Settings):
    """Settings of `DPCore`."""

    lr: NonNegative = setting(0.1, "Learning rate of AdamW, which restarts on each batch.")
    prompts: Count = setting(8, "Number of prompt tokens.")
    first_steps: Count = setting(50, "Gradient steps on a batch from a new domain.")
    threshold: NonNegative = setting(
        0.8, "A domain is known if the coreset's prompt cuts the distance to this fraction."
    )
    temperature: Positive = setting(3.0, "Temperature of the coreset weights.")
    blend: Fraction = setting(0.999, "Rate at which a known domain's batch updates the coreset.")
    source_images: AtLeastTwo = setting(300, "Maximum number of source images for the feature statistics.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"lr": self.lr * factor}

    def source_use(self) -> SourceUse:
        return "required"


@register("dpcore")
class DPCore(TTAMethod):
    """Keeps a prompt per domain, trained to align the features with the source statistics."""

    citation = Citation(
        "Zhang et al.", "DPCore: Dynamic Prompt Coreset for Continual Test-Time Adaptation", "ICML", "2025"
    )
    settings_class = DPCoreSettings
    cost = "3 F + 1 B, or 52 F + 50 B on a new domain"
    writes_only_through_ops = True
    needs_patches = True
    needs_class_token = True
    needs_head = True
    accepts_source_statistics = True
    branches_on_host = True
    predicts_after_adapting = True
    growing_buffers = ("domain_moments", "domain_prompts")
    settings: DPCoreSettings
    model: ViT
    initial_prompts: Tensor
    source_moments: Tensor  # the source features' means and standard deviations
    domain_moments: Tensor  # of each domain's features without a prompt
    domain_prompts: Tensor

    def setup(self) -> None:
        self.register_buffer("initial_prompts", self.model.create_initial_prompts(self.settings.prompts))
        self.register_buffer("source_moments", torch.zeros(2, self.model.head.in_features))
        self.register_buffer("domain_moments", self.source_moments[None][:0].clone())
        self.register_buffer("domain_prompts", self.initial_prompts[None][:0].clone())

    def learn_from_source(self, source: SourceData) -> None:
        """Use the first `source_images` low-entropy images of `source`; with under two, any images."""
        max_count = self.settings.source_images
        confident = RunningMoments()
        fallback = RunningMoments()
        for images, _ in source.batches(100 * max_count):
            output = self.model(images, tokens=False)
            confident.add_rows(output.feature[is_confident(output.logits)][: max_count - confident.row_count])
            fallback.add_rows(output.feature[: max_count - fallback.row_count])
            if confident.row_count == max_count:
                break
        self.source_moments.copy_((confident if confident.row_count > 1 else fallback).compute_moments())

    def learn_from_statistics(self, statistics: SourceStatistics) -> bool:
        """Use the low-entropy images' moments in `statistics`; if it has none, those of all images."""
        if statistics.feature_mean is None or statistics.feature_std is None:
            return False
        overall_moments = torch.stack([statistics.feature_mean, statistics.feature_std])
        self.source_moments.copy_(statistics.extras.get(CONFIDENT_FEATURE_MOMENTS, overall_moments))
        return True

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        features = self.model(images, tokens=False).feature
        weights, prompt = self.retrieve_prompt(features)
        is_known_domain = len(weights) and (
            self.compute_source_distance(self.model.forward_with_prompts(images, prompt)[0].feature)
            < settings.threshold * self.compute_source_distance(features)
        )
        if is_known_domain:
            logits, prompt = self.train_prompt(prompt, 1, images)
            self.domain_moments.lerp_(compute_moments(features), settings.blend * weights)
            self.domain_prompts.lerp_(prompt, settings.blend * weights)
        else:
            logits, prompt = self.train_prompt(self.initial_prompts, settings.first_steps, images)
            self.domain_moments = torch.cat([self.domain_moments, compute_moments(features)[None]])
            self.domain_prompts = torch.cat([self.domain_prompts, prompt[None]])
        self.log("domains", images.new_full((), len(self.domain_prompts)))
        return logits

    def answer(self, images: Tensor) -> Tensor:
        output = self.model(images, tokens=False)
        if not len(self.domain_prompts):
            return output.logits
        _, prompt = self.retrieve_prompt(output.feature)
        return self.model.forward_with_prompts(images, prompt)[0].logits

    def retrieve_prompt(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the K domains' weights for `features`, shape `(K, 1, 1)`, and the weighted mean prompt."""
        distances = compute_moment_distances(features, self.domain_moments).sum(1)
        weights = (-distances / self.settings.temperature).softmax(0)[:, None, None]
        return weights, (weights * self.domain_prompts).sum(0)

    def compute_source_distance(self, features: Tensor) -> Tensor:
        """Return the distance of the moments of `features`, shape `(B, D)`, from the source's."""
        return compute_moment_distances(features, self.source_moments).sum()

    def train_prompt(self, initial_prompt: Tensor, step_count: int, images: Tensor) -> tuple[Tensor, Tensor]:
        """Train `initial_prompt` on `images` for `step_count` steps; return the last logits and prompt."""
        prompt = initial_prompt.clone().requires_grad_()
        optimizer = torch.optim.AdamW([prompt], self.settings.lr, weight_decay=PROMPT_WEIGHT_DECAY)
        for _ in range(step_count):
            output, _ = self.model.forward_with_prompts(images, prompt)
            optimizer.zero_grad()
            loss = self.compute_source_distance(output.feature)
            loss.backward()
            optimizer.step()
        self.last_loss = loss.detach()
        self.finite.require_finite([self.last_loss, prompt])
        return output.logits, prompt.detach()
