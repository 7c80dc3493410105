"""Keeps non-finite values out of a method's state, without synchronizing with the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tta_methods.runtime.engine import can_read_without_sync


class FiniteCheck(nn.Module):
    """The flag that makes every update of a step a no-op, like AMP's `found_inf`.

    Attributes:
        tripped: 1 from the first non-finite value of a step to its end, and throughout a dry run.
        skipped: The number of steps that were skipped, dry runs excluded.
    """

    tripped: Tensor
    skipped: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("tripped", torch.zeros(()), persistent=False)
        self.register_buffer("skipped", torch.zeros(()), persistent=False)

    def require(self, condition: Tensor) -> None:
        """Skip the step unless every element of the boolean `condition` is true."""
        self.tripped.masked_fill_(~condition.all(), 1)

    def require_finite(self, tensors: Sequence[Tensor]) -> None:
        """Skip the step unless the total norm of `tensors` is finite."""
        for dtype in dict.fromkeys(
            tensor.dtype for tensor in tensors
        ):  # a mixed list costs a kernel per tensor
            self.require(
                nn.utils.get_total_norm([tensor for tensor in tensors if tensor.dtype == dtype]).isfinite()
            )

    def get_skip_flag(self, condition: Tensor | None) -> Tensor:
        """Return a scalar that is 1 if the step is skipped or `condition` is false."""
        return self.tripped if condition is None else self.tripped.masked_fill(~condition, 1)

    @contextmanager
    def step(self, *modules: nn.Module, dry_run: bool = False) -> Iterator[None]:
        """Enclose one step. If it is skipped or raises, the direct buffers of `modules` are rolled back.

        If `dry_run` is true, `tripped` is set on entry, so no parameter or buffer changes.
        """
        self.tripped.fill_(dry_run)
        saved_buffers = [
            (module, name, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            yield
            self.skipped.add_(self.tripped, alpha=int(not dry_run))
        except BaseException:
            self.tripped.fill_(1)
            raise
        finally:
            is_accepted = can_read_without_sync(self.tripped) and not self.tripped
            for module, name, value in saved_buffers:
                buffer = module.get_buffer(name).detach_()  # by name, since the step may have rebound it
                if is_accepted:
                    continue
                if buffer.shape == value.shape:
                    buffer.copy_(torch.where(self.tripped.bool(), value, buffer))
                elif self.tripped:
                    setattr(module, name, value)
