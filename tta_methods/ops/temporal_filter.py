"""Temporal smoothing of the predictions on a stream whose consecutive images share a class, as in a video."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.runtime.engine import can_read_without_sync

MIN_REFERENCE_LAG = 10  # images
MAX_REFERENCE_LAG = 17
EMA_DECAY = 1 - 1 / 64  # per image
SHUFFLED_CORRELATION = 0.5
ACTIVATION_THRESHOLD = 0.6
SELF_TRANSITION_PROBABILITY = 0.9


class TemporalHMMFilter(nn.Module):
    """A hidden Markov filter on logits, active only while the stream is temporally correlated.

    `temporal_correlation` is the running fraction of reference images, 10 to 17 images back, whose logits
    are less similar to an image's than its predecessor's are. A domain's bias affects both similarities, so
    it does not activate the filter. List the module in the method's `with_buffers`.

    Args:
        num_classes: The number of logits per image.
    """

    recent_logits: Tensor  # centered and L2-normalized
    temporal_correlation: Tensor
    mean_probabilities: Tensor
    belief: Tensor  # the posterior over the previous image's class

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("recent_logits", torch.zeros(MAX_REFERENCE_LAG, num_classes))
        self.register_buffer("temporal_correlation", torch.tensor(SHUFFLED_CORRELATION))
        self.register_buffer("mean_probabilities", torch.full((num_classes,), 1 / num_classes))
        self.register_buffer("belief", self.mean_probabilities.clone())

    @property
    def is_active(self) -> Tensor:
        """Whether the filter changes the logits, as a boolean scalar."""
        return self.temporal_correlation > ACTIVATION_THRESHOLD

    def forward(self, logits: Tensor) -> Tensor:
        """Update the state with `logits`, shape `(B, C)` in stream order, and return the filtered logits."""
        momentum = 1 - EMA_DECAY ** len(logits)
        self._update_correlation(logits, momentum)
        probabilities = logits.softmax(1)
        self.mean_probabilities.lerp_(probabilities.mean(0), momentum)
        if can_read_without_sync(logits) and not self.is_active:
            self.belief.copy_(probabilities[-1])
            return logits

        # Dividing by the mean prediction keeps the model's bias from compounding with each image.
        # The second term keeps a rare error from persisting where one class dominates the stream.
        marginal = self.mean_probabilities + self.mean_probabilities.square().sum()
        filtered = []
        for row in logits:
            prior = SELF_TRANSITION_PROBABILITY * self.belief / marginal + 1 - SELF_TRANSITION_PROBABILITY
            filtered.append(row + prior.log())
            self.belief.copy_(torch.where(self.is_active, filtered[-1], row).softmax(0))
        return torch.where(self.is_active, torch.stack(filtered), logits)

    def _update_correlation(self, logits: Tensor, momentum: float) -> None:
        rows = torch.cat([self.recent_logits, F.normalize(logits - logits.mean(1, keepdim=True), dim=1)])
        history = rows[:-1].unfold(0, MAX_REFERENCE_LAG, 1)  # (B, C, MAX_REFERENCE_LAG), predecessor last
        similarities = (rows[MAX_REFERENCE_LAG:, :, None] * history).sum(1)
        has_full_history = history[:, :, :1].any(1)
        signs = (similarities[:, -1:] - similarities[:, : 1 - MIN_REFERENCE_LAG]).sign() * has_full_history
        self.temporal_correlation.lerp_((1 + signs.mean()) / 2, momentum)
        self.recent_logits.copy_(rows[-MAX_REFERENCE_LAG:])
