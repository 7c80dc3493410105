"""SVDP: sparse visual domain prompts."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.citations import Citation
from tta_methods.methods.cotta import CoTTA, TeacherSettings
from tta_methods.models.backbones.backbone import capture_inputs
from tta_methods.models.backbones.segmenter import Segmenter
from tta_methods.ops.losses import hard_cross_entropy
from tta_methods.ops.scales import NEAR_SCALES, forward_multi_scale
from tta_methods.registry import register
from tta_methods.settings import AtLeastTwo, BelowOne, Count, Fraction, NonNegative, OptimizerName, setting

DROPOUT_PROBABILITY = 0.5


@dataclass(frozen=True, kw_only=True)
class SVDPSettings(TeacherSettings):
    """The defaults are the first of the two released settings for ACDC."""

    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    threshold: Fraction = setting(0.69, "Use the mean over views below this source confidence.")
    restore: BelowOne = setting(0.01, "Probability that stochastic restore resets a weight at each step.")
    prompt_lr: NonNegative = setting(1e-4, "Learning rate of the prompt.")
    prompt_pixels: Count = setting(518, "Number of prompt pixels; 518 is a thousandth of 960 × 540.")
    dropout_runs: AtLeastTwo = setting(10, "Dropout samples for the uncertainty.")
    prompt_ema_uncertainty_weight: Fraction = setting(
        0.1, "κ: the EMA decay of the teacher's prompt is ema − κ · mean uncertainty."
    )

    presets: ClassVar = {"segmentation": {"lr": 1e-5, "prompt_pixels": 49, "scales": NEAR_SCALES}}


@register("svdp")
class SVDP(CoTTA):
    """CoTTA for segmentation, with a learned prompt on the most uncertain pixels."""

    citation = Citation(
        "Yang et al.",
        "Exploring Sparse Visual Prompt for Cross-Domain Semantic Segmentation",
        "arXiv 2303.09792",
        "",
    )
    settings_class = SVDPSettings
    cost = "1 B, and 1 F for each view and each dropout run"
    writes_only_through_ops = True
    classifies = False
    settings: SVDPSettings
    teacher: Segmenter
    teacher_prompt: Tensor

    def setup(self) -> None:
        super().setup()
        self.predicts_with = None
        self.prompt = nn.Parameter(torch.randn(len(self.model.mean), self.settings.prompt_pixels))
        self.register_buffer("teacher_prompt", self.prompt.detach().clone())
        self.optimize([self.prompt], self.settings.prompt_lr)

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        uncertainty = self.compute_uncertainty(images)
        transform = partial(self.apply_prompt, self.teacher_prompt, uncertainty)
        target = self.compute_pixel_target(
            images, forward_multi_scale(self.teacher, images, settings.scales, transform)
        )

        logits = self.model.logits(self.apply_prompt(self.prompt, uncertainty, images))
        self.update(hard_cross_entropy(target, logits).mean(), then=self.ema)
        self.teacher_prompt.lerp_(
            self.prompt.detach(),
            (1 - settings.ema + settings.prompt_ema_uncertainty_weight * uncertainty.mean()).clamp(max=1),
        )
        self.restore()
        return target

    def compute_uncertainty(self, images: Tensor) -> Tensor:
        """Return the MC dropout variance for `images`, summed over classes, shape `(B, 1, h, w)`."""
        classifier = self.teacher.head
        samples = []
        with capture_inputs([classifier]) as inputs:
            self.teacher.logits(images)
        features = inputs[0].float() / (1 - DROPOUT_PROBABILITY)
        for _ in range(self.settings.dropout_runs):
            samples.append(
                classifier(
                    features * (self.generator.uniform(*features.shape) > DROPOUT_PROBABILITY)
                ).softmax(1)
            )
        return torch.stack(samples).var(0, correction=0).sum(1, keepdim=True)

    def apply_prompt(self, prompt: Tensor, uncertainty: Tensor, images: Tensor) -> Tensor:
        """Return `images` with `prompt` added to the most uncertain pixels, in order of rising uncertainty.

        Args:
            prompt: Shape `(C, prompt_pixels)`, in normalized units.
            uncertainty: Shape `(B, 1, h, w)`.
            images: Shape `(B, C, H, W)`.
        """
        scores = F.interpolate(uncertainty, images.shape[2:], mode="bicubic").flatten(2)
        pixel_indices = (
            scores.topk(min(prompt.shape[1], scores.shape[2])).indices.flip(2).expand(-1, len(prompt), -1)
        )
        colors = (prompt * self.model.std[..., 0])[:, -pixel_indices.shape[2] :].expand_as(pixel_indices)
        return images.flatten(2).scatter_add(2, pixel_indices, colors).view_as(images)
