"""Logit centering: subtract the bias that a shift adds to a classifier's mean logits."""

import torch
from torch import Tensor, nn

MIN_BIAS_RATIO = 0.15  # Variance of a significant bias over the classes, relative to that of the logits.
EXCLUDED_CLASS_PENALTY = 1e4


class LogitCentering(nn.Module):
    """Estimates the bias as the running mean of the logits, less their expected mean under `class_prior`.

    Args:
        class_prior: Class frequencies of the stream, shape `(num_classes,)`. A class with frequency 0 is
            never predicted.
        class_logit_means: The source's mean logits per class, shape `(num_classes, num_classes)`. Without
            them, a class is assumed to raise only its own logit, by the stream's mean margin.
        shrinkage: A bias whose variance is below this fraction of the logits' variance counts as noise.
    """

    logit_mean_ema: Tensor
    logit_variance_ema: Tensor
    margin_ema: Tensor  # Of the top logit over the mean logit.
    ema_weight: Tensor  # The averages start at zero, so their weights sum to less than 1.
    class_prior: Tensor
    source_logit_mean: Tensor | None
    uniform_logit_mean: Tensor | None

    def __init__(self, class_prior: Tensor, class_logit_means: Tensor | None, shrinkage: float) -> None:
        super().__init__()
        self.shrinkage = shrinkage
        self.register_buffer("logit_mean_ema", torch.zeros(len(class_prior)))
        for name in ("logit_variance_ema", "margin_ema", "ema_weight"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("class_prior", class_prior.clone(), persistent=False)
        source_logit_mean = None if class_logit_means is None else class_prior @ class_logit_means
        self.register_buffer("source_logit_mean", source_logit_mean, persistent=False)
        uniform_logit_mean = None if class_logit_means is None else class_logit_means.mean(0)
        self.register_buffer("uniform_logit_mean", uniform_logit_mean, persistent=False)

    def update(self, logits: Tensor, momentum: float, is_shifted: Tensor) -> Tensor:
        """Add `logits`, shape `(N, num_classes)`, with the weight `momentum`; subtract the bias.

        `is_shifted` is as for `compute_bias`.
        """
        self.logit_mean_ema.lerp_(logits.mean(0), momentum)
        self.margin_ema.lerp_((logits.amax(1) - logits.mean(1)).mean(), momentum)
        self.ema_weight.mul_(1 - momentum).add_(momentum)
        self.logit_variance_ema.lerp_((logits - self.logit_mean_ema).var(1).mean(), momentum)
        return logits - self.compute_bias(is_shifted)

    def compute_bias(self, is_shifted: Tensor | bool) -> Tensor:
        """Return the estimated bias, shape `(num_classes,)`.

        If `is_shifted`, it includes the source's mean under a uniform prior, which a shift does not preserve.
        """
        if self.source_logit_mean is not None and self.uniform_logit_mean is not None:
            expected = self.source_logit_mean - self.uniform_logit_mean * is_shifted
            return self.logit_mean_ema - self.ema_weight * expected
        num_classes = len(self.class_prior)
        return self.logit_mean_ema - self.margin_ema * (num_classes * self.class_prior - 1) / (
            num_classes - 1
        )

    @property
    def has_significant_bias(self) -> Tensor:
        """Whether the bias exceeds what sampling noise and the error of the expected mean explain."""
        return self.compute_bias(False).var() > MIN_BIAS_RATIO * self.logit_variance_ema

    def compute_correction(self, enabled: Tensor, is_shifted: Tensor) -> Tensor:
        """Return the vector to subtract from the logits. If `enabled`, it has the bias for `is_shifted`."""
        bias = self.compute_bias(is_shifted)
        noise_fraction = self.shrinkage * self.logit_variance_ema / (bias.var() + 1e-30)
        return bias * (1 - noise_fraction).clamp(min=0) * enabled + EXCLUDED_CLASS_PENALTY * (
            self.class_prior == 0
        )
