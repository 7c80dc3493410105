"""The interface and the registry of evaluation protocols."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tta_methods.data.dataset import Domain
from tta_methods.plugins import Registry


@dataclass(frozen=True)
class Segment:
    """One pass over the images of one or more domains.

    Attributes:
        domains: `(corruption, severity)` pairs. A data set ignores the severity of a natural domain.
        round: The pass over the sequence of corruptions that the segment is reported under, from 1.
        reset: Whether the method is reset before the segment.
    """

    domains: Sequence[Domain]
    round: int = 1
    reset: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "domains", tuple(Domain(*domain) for domain in self.domains))

    @property
    def name(self) -> str:
        """The label in logs, such as `fog 5`, `mixed 5` or `sketch`."""
        corruption, severity = self.domains[0]
        name = corruption if len(self.domains) == 1 else "mixed"
        return f"{name} {severity}" if severity else name


@dataclass(frozen=True, kw_only=True)
class StreamProtocol(ABC):
    """Base class for evaluation protocols. Subclasses implement `plan_segments`.

    Attributes:
        corruptions: `CORRUPTION.TYPE` in the order of `CORRUPTION.ORDER`, or the data set's domains.
        severities: `CORRUPTION.SEVERITY`.
        rounds: `CORRUPTION.ROUNDS`.
        full_ramp: `CORRUPTION.FULL_RAMP`.
        severity_loop: `CORRUPTION.SEVERITY_LOOP`.
    """

    name: ClassVar[str]
    # Whether the images of each segment are shuffled by RNG_SEED, which interleaves its domains.
    shuffles: ClassVar[bool] = False
    # Whether the images of each segment are ordered by label, as TEST.DELTA_DIRICHLET specifies.
    orders_by_label: ClassVar[bool] = False
    # Whether no state outlasts a corruption, so that `tune` gains nothing from a longer stream.
    resets_each_shift: ClassVar[bool] = False

    corruptions: Sequence[str]
    severities: Sequence[int]
    rounds: int
    full_ramp: bool
    severity_loop: str

    @abstractmethod
    def plan_segments(self) -> Iterable[Segment]:
        """Return or yield the segments of the stream, in order."""


PROTOCOLS: Registry[StreamProtocol] = Registry("SETTING", "tta_methods.protocols", "tta_methods.protocols")
register_protocol = PROTOCOLS.register
