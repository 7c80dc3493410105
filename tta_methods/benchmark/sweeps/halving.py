"""Successive halving: every trial runs the first rung of the tuning stream, and fewer run each later one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from tta_methods.benchmark.sweeps.grid import SweepRun, SweepRunFactory
from tta_methods.benchmark.sweeps.launch import get_log_directory
from tta_methods.benchmark.sweeps.trial import RUNG_FRACTIONS, delete_trial_state, read_trial_progress
from tta_methods.benchmark.sweeps.tuning import EXPONENT_STEP, Search
from tta_methods.console import logger

# The trials that run each rung after the first. With six trials, each rung costs half the stream.
SURVIVOR_COUNTS = (3, 2, 1)
# A shorter first rung would rank the trials by noise.
MIN_RUNG_IMAGES = 256
MIN_RUNG_BATCHES = 8
MIN_DEGRADATION_STANDARD_ERRORS = 2


@dataclass
class HalvingSearch(Search):
    """A search by successive halving. `errors` are projected to the whole stream.

    A short stream favors rates that collapse later, so the survivors of a rung are its best trial and the
    next lower exponents, whatever their errors.

    Attributes:
        rung: The index of the rung that the pending trials run to.
        rung_errors: The error on each completed rung, by exponent.
        candidates: The exponents that can still be selected, in ascending order.
        runs: The latest run of each trial, by exponent.
    """

    strategy: ClassVar[str] = "halving"
    rung: int = 0
    rung_errors: dict[float, list[float]] = field(default_factory=dict)
    candidates: list[float] = field(default_factory=list)
    runs: dict[float, SweepRun] = field(default_factory=dict)

    def list_candidates(self) -> Sequence[float]:
        return self.candidates if self.rung else sorted(self.errors)

    def get_stream_fraction(self, exponent: float) -> float:
        return RUNG_FRACTIONS[len(self.rung_errors[exponent]) - 1]

    def create_trial_run(self, exponent: float, factory: SweepRunFactory) -> SweepRun:
        run = super().create_trial_run(exponent, factory)
        label = f"{run.label} (rung {self.rung + 1} of {len(RUNG_FRACTIONS)})"
        return replace(run, label=label, rung=self.rung)

    def record_trials(self, runs: dict[float, SweepRun]) -> None:
        self.runs |= runs
        for exponent, run in runs.items():
            progress = read_trial_progress(get_log_directory(run))
            # Later rungs from an earlier command are ignored, so that it makes the same decisions again.
            self.rung_errors[exponent] = progress.errors[: self.rung + 1]
            self.errors[exponent] = project_error(self.rung_errors[exponent])
            self.protocol = progress.protocol
            if self.rung == len(SURVIVOR_COUNTS) and not self._has_degraded(exponent):
                self.candidates = [exponent]

    def promote_trials(self) -> Sequence[float]:
        if self.rung == len(SURVIVOR_COUNTS):
            return ()
        exponents = list(self.list_candidates())
        stop = exponents.index(self.best_exponent) + 1
        count = SURVIVOR_COUNTS[self.rung]
        survivors = exponents[max(0, stop - count) :][:count]
        self.rung += 1
        # The last trial's lower neighbor is selected if the last trial degrades on the rest of the stream.
        self.candidates = exponents[:stop] if self.rung == len(SURVIVOR_COUNTS) else survivors
        return survivors

    def delete_states(self) -> None:
        for run in self.runs.values():
            delete_trial_state(get_log_directory(run))

    def select_next_exponent(self) -> float:
        """Extend the range downward until the best trial has enough lower survivors, and then upward."""
        best, lowest, highest = self.best_exponent, min(self.errors), max(self.errors)
        if best < highest and best - lowest < (SURVIVOR_COUNTS[0] - 1) * EXPONENT_STEP:
            return lowest - EXPONENT_STEP
        return highest + EXPONENT_STEP

    def describe_trial(self, exponent: float) -> dict[str, Any]:
        return super().describe_trial(exponent) | {"rung_errors": self.rung_errors[exponent]}

    def _has_degraded(self, exponent: float) -> bool:
        """Whether the error rose in the last rung by more than sampling noise: the rungs' images differ."""
        error_rates = np.array(self.rung_errors[exponent][-2:]) / 100
        image_counts = np.diff(RUNG_FRACTIONS)[-2:] * sum(self.stream.image_counts)
        standard_error = np.sqrt((error_rates * (1 - error_rates) / image_counts).sum())
        return bool(error_rates[1] - error_rates[0] > MIN_DEGRADATION_STANDARD_ERRORS * standard_error)


def project_error(rung_errors: Sequence[float]) -> float:
    """Return the error on the whole stream, if the last of `rung_errors` holds for the remaining rungs."""
    weights = np.diff([0, *RUNG_FRACTIONS[: len(rung_errors) - 1], 1])
    return float(weights @ np.array(rung_errors))


def convert_to_halving(searches: Sequence[Search]) -> list[Search]:
    """Return `searches` as halving searches, or all unchanged if one's tuning stream cannot be split."""
    for search in searches:
        if reason := _get_unsupported_reason(search):
            logger.info(f"Running the full search, because the tuning stream of {search.label} {reason}.")
            return list(searches)
    return [HalvingSearch(**vars(search)) for search in searches]


def _get_unsupported_reason(search: Search) -> str:
    stream = search.stream
    if stream.has_resets:
        return "resets the method between segments"
    if search.build_trial_config(0).protocol.orders_by_label:
        return "is ordered by class"
    batch_size = search.cfg.test.batch_size
    min_rung_size = max(MIN_RUNG_IMAGES, MIN_RUNG_BATCHES * batch_size)
    min_total, min_per_domain = (round(size / RUNG_FRACTIONS[0]) for size in (min_rung_size, batch_size))
    total, smallest = sum(stream.image_counts), min(stream.image_counts)
    if total < min_total:
        return f"has {total:,} images, and successive halving needs {min_total:,}"
    if smallest < min_per_domain:
        return f"has a domain of {smallest:,} images, and successive halving needs {min_per_domain:,}"
    return ""
