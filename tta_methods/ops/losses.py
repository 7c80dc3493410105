"""Per-sample losses on logits. The class dimension is 1 by default, so they also take `(B, C, H, W)`."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]  # takes the target's logits, then the prediction's


def cross_entropy(target: Tensor, logits: Tensor, dim: int = 1) -> Tensor:
    """Return −Σ softmax(`target`) · log softmax(`logits`), summed over `dim`."""
    return -(target.softmax(dim) * logits.log_softmax(dim)).sum(dim)


def symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean of the cross-entropies between the logits `first` and `second`, in both directions."""
    return (cross_entropy(first, second) + cross_entropy(second, first)) / 2


def kl_divergence(target: Tensor, logits: Tensor) -> Tensor:
    """Return KL(softmax(`target`) ‖ softmax(`logits`))."""
    return cross_entropy(target, logits) - entropy(target)


def hard_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` against the argmax of `target`."""
    return F.cross_entropy(logits, target.detach().max(1).indices, reduction="none")  # argmax is slow on maps


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of softmax(`logits`)."""
    return cross_entropy(logits, logits)


def marginal_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the mean of softmax(`logits`), shape `(N, C)`, over its rows."""
    return entropy(logits.log_softmax(1).logsumexp(0, keepdim=True))[0]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is false everywhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def mean_or_zero(values: Tensor) -> Tensor:
    """Return the mean of `values`, or 0 if there are none."""
    return values.sum() / max(values.numel(), 1)
