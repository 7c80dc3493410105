"""The SGD step, the teacher's EMA and both bf16 casts, fused into one pass over a weight's memory."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from tta_methods.runtime.bf16_copies import get_bf16_copy, has_bf16_copy, mark_fresh
from tta_methods.runtime.engine import compilable


class EmaTarget(NamedTuple):
    """The tensor `average` that follows a weight with the given `decay`."""

    average: Tensor
    decay: float


def apply_fused_update(
    weight: Tensor, momentum: Tensor, ema_target: EmaTarget, skip: Tensor, options: dict
) -> bool:
    """Apply the gradient of a weight's bf16 copy, and update its moving average.

    Args:
        weight: The fp32 parameter.
        momentum: Its momentum buffer.
        ema_target: Its moving average.
        skip: A scalar; nothing changes if it is 1.
        options: Keywords for `torch.optim.sgd.sgd`.

    Returns:
        False, with nothing changed, if the weight does not support the fused update.
    """
    copy = get_bf16_copy(weight)
    average = ema_target.average
    if not (has_bf16_copy(weight) and has_bf16_copy(average) and weight.ndim == 2 and options["momentum"]):
        return False
    if weight.grad is not None or copy.grad is None:
        return False
    tensors = (weight, copy, copy.grad, momentum, average, get_bf16_copy(average))
    _update_tensors([tensor.detach().view(-1) for tensor in tensors], ema_target.decay, skip, options)
    copy.grad = None
    mark_fresh(weight)
    mark_fresh(average)
    return True


@compilable
def _update_tensors(tensors: list[Tensor], decay: float, skip: Tensor, options: dict) -> None:
    weight, copy, gradient, momentum, average, average_copy = tensors
    new_weight, new_momentum = weight.clone(), momentum.clone()
    sgd([new_weight], [gradient.float()], [new_momentum], foreach=False, fused=False, **options)
    new_average = average.lerp(new_weight, 1 - decay)
    for old, new in ((weight, new_weight), (momentum, new_momentum), (average, new_average)):
        old.copy_(torch.where(skip > 0, old, new))
    copy.copy_(weight)
    average_copy.copy_(average)
