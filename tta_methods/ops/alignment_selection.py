"""Label-free, online selection among alignments of a stream, scored on a fraction of its images."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.ops.losses import entropy

MIN_SAMPLE_COUNT = 8  # Scored images that a decision needs, and the smallest probe of a large batch.
PROBE_RATE = 1 / 8  # Fraction of the images that are probed.
MEMORY_IMAGES = 64  # Time constant of the evidence, in images of the stream.
# If the caller detects changes of domain, evidence stays valid for longer.
RESTARTED_PROBE_RATE = 1 / 16
RESTARTED_MEMORY_IMAGES = 256
UNDECIDED_PROBE_RATE = 1 / 2  # While a gain is within noise of the margin, for the first samples.
MAX_UNDECIDED_SAMPLE_COUNT = 24
UNDECIDED_STANDARD_ERRORS = 1.5
EXIT_MARGIN_RATIO = 0.5  # Hysteresis: the selected candidate needs only this fraction of the margin.


def compute_centroid_similarity(features: Tensor, centroids: Tensor) -> Tensor:
    """Return each image's cosine similarity to its nearest source centroid, shape `(batch,)`.

    `features`, shape `(batch, width)`, are not centered: features that a shift collapses toward zero would
    then all resemble one centroid. `centroids` are unit vectors, shape `(centroid_count, width)`.
    """
    return (F.normalize(features, dim=1) @ centroids.T).amax(1)


def compute_certainty(logits: Tensor) -> Tensor:
    """Return 1 − entropy / log(num_classes) of `logits`, shape `(batch,)`, averaged over any pixels."""
    return 1 - entropy(logits).view(len(logits), -1).mean(1) / math.log(logits.shape[1])


class AlignmentSelection(nn.Module):
    """Selects the candidate whose score exceeds that of candidate 0, the unaligned model, by most.

    A probe scores every candidate on the same images. A candidate is selected once its mean gain, less its
    standard error, exceeds `margin`. No method synchronizes with the host.

    Args:
        candidate_count: Number of candidates, including candidate 0.
        margin: The required gain, in units of the score.
        is_restarted: Whether the caller calls `restart` at each change of domain.
    """

    selected: Tensor
    mean_gain: Tensor  # Over candidate 0, per candidate.
    mean_square_gain: Tensor
    sample_weight: Tensor  # Of the evidence, which decays with the age of each sample.
    sample_count: Tensor  # Since the latest restart.
    probe_credit: Tensor  # Images that the budget allows to be probed.

    def __init__(self, candidate_count: int, margin: float, is_restarted: bool = False) -> None:
        super().__init__()
        self.margin = margin
        self.probe_rate = RESTARTED_PROBE_RATE if is_restarted else PROBE_RATE
        self.decay = 1 - 1 / (RESTARTED_MEMORY_IMAGES if is_restarted else MEMORY_IMAGES)
        self.register_buffer("selected", torch.tensor(0))
        for name in ("mean_gain", "mean_square_gain"):
            self.register_buffer(name, torch.zeros(candidate_count))
        for name in ("sample_weight", "sample_count", "probe_credit"):
            self.register_buffer(name, torch.zeros(()))

    @staticmethod
    def get_probe_size(batch_size: int) -> int:
        """Return the number of images of a batch of `batch_size` that a probe scores."""
        return min(batch_size, max(MIN_SAMPLE_COUNT, batch_size // 4))

    def is_probe_due(self, batch_size: int) -> Tensor:
        """Return whether the next batch, of `batch_size` images, is to be probed."""
        credit = self.probe_credit + self._get_probe_rate() * batch_size
        return (credit >= self.get_probe_size(batch_size)) | (self.sample_count < MIN_SAMPLE_COUNT)

    def restart(self, condition: Tensor) -> None:
        """Discard the evidence and select candidate 0 if the boolean `condition` holds."""
        for buffer in self.buffers():
            buffer.masked_fill_(condition, 0)

    def advance(self, batch_size: int) -> None:
        """Age the evidence by `batch_size` images, and earn their probe credit."""
        self.probe_credit.add_(self._get_probe_rate() * batch_size)
        self.sample_weight.mul_(self.decay**batch_size)

    def update(self, scores: Tensor) -> None:
        """Add a probe's `scores`, shape `(candidate_count, probe_size)`, and select a candidate."""
        gains, probe_size = scores - scores[0], scores.shape[1]
        self.probe_credit.sub_(probe_size).clamp_(min=0)
        self.sample_count.add_(probe_size)
        self.sample_weight.add_(probe_size)
        self.mean_gain.lerp_(gains.mean(1), probe_size / self.sample_weight)
        self.mean_square_gain.lerp_(gains.square().mean(1), probe_size / self.sample_weight)

        is_selected = torch.arange(len(gains), device=gains.device) == self.selected
        entry_gain = self.margin + self._compute_standard_error()
        required_gain = torch.where(is_selected, EXIT_MARGIN_RATIO * self.margin, entry_gain)
        is_eligible = (self.mean_gain > required_gain) & (self.sample_count >= MIN_SAMPLE_COUNT // 2)
        self.selected.copy_((self.mean_gain * is_eligible).argmax())

    def _compute_standard_error(self) -> Tensor:
        # Exponential weights that sum to w have about the variance of 2w equal weights.
        effective_count = torch.minimum(2 * self.sample_weight, self.sample_count)
        variance = (self.mean_square_gain - self.mean_gain.square()).clamp(min=0)
        return (variance / (effective_count - 1).clamp(min=1)).sqrt()

    def _get_probe_rate(self) -> Tensor:
        """Return the fraction of images to probe. It is higher while a gain is within noise of `margin`."""
        is_young = self.sample_count < MAX_UNDECIDED_SAMPLE_COUNT
        upper_gain = self.mean_gain + UNDECIDED_STANDARD_ERRORS * self._compute_standard_error() * is_young
        is_undecided = (self.selected == 0) & (upper_gain.max() > self.margin)
        rate = torch.where(is_young, UNDECIDED_PROBE_RATE, 2 * self.probe_rate)
        return torch.where(is_undecided, rate, self.probe_rate)
