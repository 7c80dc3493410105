"""VDP: visual domain prompts, reconstructed from the paper."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.augment import cotta_augment
from tta_methods.ops.ema import clone_frozen_parameters
from tta_methods.ops.losses import cross_entropy
from tta_methods.ops.masking import compute_fraction_count
from tta_methods.registry import register
from tta_methods.settings import Fraction, NonNegative, OptimizerName, OptimSettings, setting

PROMPT_SIDE = 32  # prompts are stored at this size, and resized to their region of the image
IMPORTANCE_DAMPING = 0.01  # ξ


@dataclass(frozen=True, kw_only=True)
class VDPSettings(OptimSettings):
    """Settings of `VDP`."""

    optimizer: OptimizerName = setting("Adam", "The optimizer: SGD, Adam or AdamW.")
    lr: NonNegative = setting(1e-3, "Learning rate.")
    coverage: Fraction = setting(0.25, "Fraction of the image's rows that each prompt covers.")
    ema: Fraction = setting(0.9, "EMA decay of the teacher.")
    penalty: NonNegative = setting(1.0, "Weight α of the homeostatic regularizer.")
    change_threshold: Fraction = setting(0.25, "S: a larger jump in mean confidence starts a new domain.")


@register("vdp")
class VDP(TTAMethod):
    """Two pixel prompts on a frozen network, one of them regularized toward past domains."""

    citation = Citation(
        "Gan et al.",
        "Decorate the Newcomers: Visual Domain Prompt for Continual Test Time Adaptation",
        "AAAI",
        "2023",
    )
    settings_class = VDPSettings
    cost = "2 F + 1 B"
    writes_only_through_ops = True
    reconstruction = True
    settings: VDPSettings
    anchor: Tensor  # θ*
    importance: Tensor  # Λ
    contribution: Tensor  # η
    confidence: Tensor

    def setup(self) -> None:
        shape = (1, len(self.model.mean), PROMPT_SIDE, PROMPT_SIDE)
        self.prompts = nn.ParameterList([torch.zeros(shape), torch.zeros(shape)])  # specific, agnostic
        self.teacher_prompts = clone_frozen_parameters(self.prompts)
        self.optimize(self.prompts)
        self.ema = self.moving_average(self.teacher_prompts, self.prompts, self.settings.ema)
        for name in ("anchor", "importance", "contribution"):
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("confidence", torch.zeros(()))

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        (specific, agnostic) = self.prompts
        target = self.model.logits(self.apply_prompts(images, *self.teacher_prompts))
        previous_prompt = agnostic.detach().clone()

        confidence = target.softmax(1).amax(1).mean()
        has_domain_changed = (confidence - self.confidence).abs() > settings.change_threshold
        self.confidence.copy_(confidence)
        self.importance += (
            has_domain_changed
            * self.contribution.relu()
            / ((previous_prompt - self.anchor).square() + IMPORTANCE_DAMPING)
        )
        self.contribution *= ~has_domain_changed
        self.anchor.copy_(torch.where(has_domain_changed, previous_prompt, self.anchor))

        probe = agnostic.clone()  # its gradient excludes the penalty's
        probe.retain_grad()
        logits = self.model.logits(self.apply_prompts(cotta_augment(images, self.generator), specific, probe))
        penalty = (self.importance * (agnostic - self.anchor).square()).sum()
        self.update(cross_entropy(target, logits).mean() + settings.penalty * penalty)
        self.contribution -= probe.grad * (agnostic.detach() - previous_prompt)
        self.ema.update()
        return target

    def apply_prompts(self, images: Tensor, specific: Tensor, agnostic: Tensor) -> Tensor:
        """Return `images` with the prompt `specific` added at the top and `agnostic` at the bottom."""
        height, width = images.shape[2:]
        row_count = max(1, compute_fraction_count(height, self.settings.coverage))
        top, bottom = (F.interpolate(prompt, (row_count, width)) for prompt in (specific, agnostic))
        return (
            images + F.pad(top, (0, 0, 0, height - row_count)) + F.pad(bottom, (0, 0, height - row_count, 0))
        )
