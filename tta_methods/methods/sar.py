"""SAR: sharpness-aware and reliable entropy minimization."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.ema import clone_frozen_parameters
from tta_methods.ops.losses import entropy, masked_mean
from tta_methods.registry import register
from tta_methods.settings import NonNegative, OptimSettings, setting

LOSS_DECAY = 0.9
LOSS_MOMENTUM = 0.1


@dataclass(frozen=True, kw_only=True)
class SARSettings(OptimSettings):
    """The defaults are those published for a ViT at batch 64."""

    lr: NonNegative = setting(1e-3, "Learning rate.")
    nesterov: bool = setting(False, "Use Nesterov momentum in SGD.")
    entropy_margin: NonNegative = setting(
        0.4, "Entropy threshold E₀ for reliable samples, as a fraction of ln C."
    )
    radius: NonNegative = setting(0.05, "Radius ρ of the sharpness-aware perturbation.")
    recovery_loss: NonNegative = setting(0.2, "Reset the model when the running loss falls below this value.")


@register("sar")
class SAR(TTAMethod):
    """Sharpness-aware entropy minimization on reliable samples, with a reset on collapse."""

    citation = Citation(
        "Niu et al.", "Towards Stable Test-Time Adaptation in Dynamic Wild World", "ICLR", "2023"
    )
    settings_class = SARSettings
    cost = "2 F + 2 B"
    writes_only_through_ops = True
    predicts_with = "model"
    settings: SARSettings
    running_loss: Tensor  # infinite until a sample is reliable

    def setup(self) -> None:
        self.model.use_batch_statistics()
        self.trained_parameters = self.model.get_lower_norm_parameters()
        self.optimize(self.trained_parameters)
        self.source_weights = clone_frozen_parameters(self.trained_parameters)
        self.register_buffer("running_loss", torch.full((), torch.inf))

    def step(self, images: Tensor) -> Tensor:
        settings = self.settings
        logits = self.model.logits(images)
        entropies = entropy(logits)
        margin = settings.entropy_margin * math.log(logits.shape[1])
        is_reliable = entropies < margin
        gradients = torch.autograd.grad(
            masked_mean(entropies, is_reliable), self.trained_parameters, materialize_grads=True
        )
        scale = settings.radius / (nn.utils.get_total_norm(gradients) + 1e-12)

        # The second pass sees θ + ε without θ being overwritten. Its gradient still reaches θ.
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        perturbed = {
            names[parameter]: parameter + scale * gradient
            for parameter, gradient in zip(self.trained_parameters, gradients, strict=True)
        }
        entropies = entropy(
            torch.func.functional_call(self.model, perturbed, images, {"tokens": False}).logits
        )
        is_reliable = is_reliable & (entropies < margin)
        loss = masked_mean(entropies, is_reliable)
        self.update(loss)

        running_loss = torch.where(
            self.running_loss.isinf(), loss, LOSS_DECAY * self.running_loss + LOSS_MOMENTUM * loss
        )
        self.running_loss.copy_(torch.where(is_reliable.any(), running_loss.detach(), self.running_loss))
        self.reset_on_collapse((self.running_loss < settings.recovery_loss) & (self.finite.tripped == 0))
        return logits

    @torch.no_grad()
    def reset_on_collapse(self, has_collapsed: Tensor) -> None:
        """Reset the weights, the optimizer and the running loss if the scalar `has_collapsed` is true."""
        for parameter, source in zip(self.trained_parameters, self.source_weights, strict=True):
            parameter.copy_(torch.where(has_collapsed, source, parameter))
        for moment in self.optimizers.buffers():
            moment.masked_fill_(has_collapsed, 0)
        self.running_loss.masked_fill_(has_collapsed, torch.inf)
