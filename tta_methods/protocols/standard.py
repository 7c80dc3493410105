"""The protocols of CoTTA (Wang et al., 2022) and of Döbler et al.'s benchmark."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tta_methods.data.dataset import Domain
from tta_methods.errors import InputError
from tta_methods.protocols.base import Segment, StreamProtocol, register_protocol


class SeveritySchedule(NamedTuple):
    """The severities of one run from a fresh method: of its `first` corruption, and of each `later` one."""

    first: Sequence[int]
    later: Sequence[int]


@register_protocol("continual")
class Continual(StreamProtocol):
    """The corruptions in turn, with no reset."""

    def plan_segments(self) -> Iterator[Segment]:
        shifts = list(product(range(1, self.rounds + 1), self.group_corruptions()))
        for schedule_index, schedule in enumerate(self.list_severity_schedules()):
            for shift_index, (round_number, corruptions) in enumerate(shifts):
                reset = self.resets_each_shift if shift_index else schedule_index > 0
                for index, severity in enumerate(schedule.later if shift_index else schedule.first):
                    domains = [Domain(corruption, severity) for corruption in corruptions]
                    yield Segment(domains, round_number, reset=reset and index == 0)

    def group_corruptions(self) -> list[Sequence[str]]:
        """Return the corruptions of each shift. Those of one shift share a segment."""
        return [[corruption] for corruption in self.corruptions]

    def list_severity_schedules(self) -> list[SeveritySchedule]:
        """Return one schedule per run. The method is reset between two runs."""
        if self.severity_loop == "inner":
            return [SeveritySchedule(self.severities, self.severities)]
        return [SeveritySchedule([severity], [severity]) for severity in self.severities]


@register_protocol("gradual")
class Gradual(Continual):
    """The severity of each corruption ramps up to its peak and down again."""

    def list_severity_schedules(self) -> list[SeveritySchedule]:
        if len(self.severities) != 1:
            raise InputError(
                f"SETTING {self.name} takes one CORRUPTION.SEVERITY, the peak of the ramp; "
                f"got {list(self.severities)}."
            )
        ramp_down = list(range(self.severities[0], 0, -1))
        ramp = [*range(1, self.severities[0]), *ramp_down]
        return [SeveritySchedule(ramp if self.full_ramp else ramp_down, ramp)]


@register_protocol("reset_each_shift")
class ResetEachShift(Continual):
    """A reset before each corruption."""

    resets_each_shift = True


@register_protocol("mixed_domains")
class MixedDomains(Continual):
    """All corruptions shuffled into one segment."""

    shuffles = True

    def group_corruptions(self) -> list[Sequence[str]]:
        return [self.corruptions]


@register_protocol("correlated")
class Correlated(Continual):
    """`continual`, with each segment ordered by label."""

    orders_by_label = True


@register_protocol("gradual_correlated")
class GradualCorrelated(Gradual):
    """`gradual`, with each segment ordered by label."""

    orders_by_label = True


@register_protocol("reset_each_shift_correlated")
class ResetEachShiftCorrelated(ResetEachShift):
    """`reset_each_shift`, with each segment ordered by label."""

    orders_by_label = True


@register_protocol("mixed_domains_correlated")
class MixedDomainsCorrelated(MixedDomains):
    """`mixed_domains`, with each segment ordered by label."""

    orders_by_label = True
