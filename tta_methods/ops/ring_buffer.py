"""A fixed-length queue in which new rows overwrite the oldest."""

import torch
from torch import Tensor, nn


class RingBuffer(nn.Module):
    """A queue that skips its writes on a flag, since rolling back a step would copy all of it.

    Args:
        **columns: The initial content of each column, all of the same length.
    """

    push_count: Tensor

    def __init__(self, **columns: Tensor) -> None:
        super().__init__()
        self.length = len(next(iter(columns.values())))
        self.register_buffer("push_count", torch.tensor(0))
        for name, column in columns.items():
            self.register_buffer(name, column)

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    @property
    def is_filled(self) -> Tensor:
        """Whether each row has been written, shape `(length,)`."""
        return torch.arange(self.length, device=self.push_count.device) < self.push_count

    @torch.no_grad()
    def push(self, skip: Tensor, **columns: Tensor) -> None:
        """Append the rows in `columns`, unless the scalar `skip` is 1."""
        row_count = len(next(iter(columns.values())))
        indices = (self.push_count + torch.arange(row_count, device=skip.device))[
            -self.length :
        ] % self.length
        for name, rows in columns.items():
            self[name].index_copy_(
                0, indices, torch.where(skip > 0, self[name][indices], rows[-self.length :])
            )
        self.push_count += row_count * (skip == 0)
