"""A rate limit on adaptation, for streams in which every image must be predicted."""

from dataclasses import dataclass


@dataclass
class Budget:
    """A token bucket. While `credit` is negative, batches are predicted without an update.

    Attributes:
        allowance: The credit earned per image, in seconds or in forward passes.
        credit: The current balance, in the same unit.
    """

    allowance: float
    credit: float = 0.0

    @property
    def allows_update(self) -> bool:
        """Whether the next batch may be adapted to."""
        return self.credit >= 0

    def spend(self, image_count: int, cost: float) -> None:
        """Account for a batch of `image_count` images whose processing took `cost`."""
        # Clamped, so that neither idle time nor overload accumulates without bound.
        earned = image_count * self.allowance
        floor = min(self.credit, -cost)
        self.credit = min(max(self.credit + earned - cost, floor), earned)
