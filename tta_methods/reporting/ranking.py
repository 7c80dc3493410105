"""Aggregate results into rankings: grouped by protocol, then by variant, then averaged over seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, lru_cache
from statistics import fmean, stdev
from typing import Any

from tta_methods.base import TTAMethod
from tta_methods.config.departures import get_departures
from tta_methods.errors import InputError, resolve_choice
from tta_methods.io.files import hash_values, normalize_json
from tta_methods.io.results import RunResult
from tta_methods.registry import METHODS
from tta_methods.reporting.flags import MODIFIED, list_flags
from tta_methods.reporting.intervals import RunPredictions, compute_paired_margin, load_run_predictions
from tta_methods.reporting.published import get_published_error
from tta_methods.tasks.task import TASKS, Task

SOURCE = "source"
MAX_LEGEND_LENGTH = 28
MAX_LEGEND_METHOD_LENGTH = 16
MAX_CACHED_PREDICTIONS = 16
# With the method's settings, these fields of a result distinguish the variants of a method.
VARIANT_FIELDS = (
    "batch_size",
    "steps",
    "episodic",
    "reset_after_updates",
    "precision",
    "used_source_data",
    "guard",
    "batch_norm",
    "engine",
    "method_version",
    "budget",
)


class Baselines:
    """The `runs` of one protocol that gains are measured against.

    A result is compared with the runs of the same seed and precision. Failing that, the seed takes
    precedence, because it can select the images.
    """

    def __init__(self, runs: Sequence[RunResult] = ()) -> None:
        self.runs = runs
        self._indices: dict[tuple, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            for key in self._list_keys(run):
                self._indices[key].append(index)
        self._errors = {
            key: fmean(runs[index].mean_error for index in indices) for key, indices in self._indices.items()
        }
        self._load = lru_cache(MAX_CACHED_PREDICTIONS)(lambda index: load_run_predictions(runs[index]))

    def compute_gain(self, result: RunResult) -> float | None:
        """Return the matching runs' mean error minus that of `result`, or None if there are no runs."""
        return self._errors[self._find_key(result)] - result.mean_error if self.runs else None

    def load_predictions(self, result: RunResult) -> RunPredictions | None:
        """Return the stored predictions of the first run that matches `result`, if any."""
        return self._load(self._indices[self._find_key(result)][0]) if self.runs else None

    def _find_key(self, result: RunResult) -> tuple:
        return next(key for key in self._list_keys(result) if key in self._indices)

    @staticmethod
    def _list_keys(result: RunResult) -> list[tuple]:
        return [(result.seed, result.precision), (result.seed, None), (None, result.precision), (None, None)]


@dataclass(frozen=True, eq=False)
class Entry:
    """One row of a ranking. Errors are in percent, and gains in points.

    Attributes:
        label: The method's name, with what distinguishes this variant from its others.
        runs: One run per seed.
        rank: The position in the ranking, from 1.
        baselines: The runs that `gain` is measured against.
        is_baseline: Whether `runs` are among those.
    """

    label: str
    runs: list[RunResult]
    rank: int = 0
    baselines: Baselines = field(default_factory=Baselines)
    is_baseline: bool = False

    @property
    def first_run(self) -> RunResult:
        """The run with the lowest seed, for the fields that all runs share."""
        return self.runs[0]

    @property
    def method(self) -> str:
        """The method's registered name."""
        return self.first_run.method

    @property
    def is_source(self) -> bool:
        """Whether this is the unadapted model."""
        return self.method == SOURCE

    @property
    def title(self) -> str:
        """`label`, with the method's name as its paper spells it."""
        class_name = getattr(find_method_class(self.method), "__name__", self.method)
        name = class_name if class_name.lower() == self.method.replace("_", "") else self.method
        return self._flag_departures(name + self.label.removeprefix(self.method))

    @cached_property
    def short_label(self) -> str:
        """`label`, abbreviated for a legend."""
        if len(self.label) <= MAX_LEGEND_LENGTH:
            return self._flag_departures(self.label)
        return self._flag_departures(f"{self.method[:MAX_LEGEND_METHOD_LENGTH]} (rank {self.rank})")

    @cached_property
    def options(self) -> dict[str, Any]:
        """The settings and `VARIANT_FIELDS` that define this variant."""
        return _get_options(self.first_run)

    @cached_property
    def flags(self) -> list[str]:
        """What a reader must know before comparing this row with another."""
        return list_flags(self.runs)

    @cached_property
    def error(self) -> float:
        """The mean error over seeds."""
        return fmean(run.mean_error for run in self.runs)

    @cached_property
    def domain_errors(self) -> dict[str, float]:
        """The mean error of each domain over its segments and then over seeds, in stream order."""
        return _average_by_key(
            item
            for run in self.runs
            for item in _average_by_key((row.corruption, row.error) for row in run.segments).items()
        )

    @cached_property
    def is_seed_independent(self) -> bool:
        """Whether there are several seeds, and they do not affect the result."""
        if len(self.runs) == 1:
            return False
        first = self.first_run
        are_equal = all(
            (run.mean_error, run.segments) == (first.mean_error, first.segments) for run in self.runs
        )
        return are_equal or not any(run.uses_seed for run in self.runs)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation of the error over seeds."""
        if len(self.runs) == 1 or self.is_seed_independent:
            return None
        return stdev(run.mean_error for run in self.runs)

    @property
    def gain(self) -> float | None:
        """The baseline's error minus this entry's."""
        return self.compute_mean(self.baselines.compute_gain)

    @cached_property
    def margin(self) -> float | None:
        """Half the width of the gain's paired 95 % interval. It reads the stored predictions."""
        if self.is_baseline:
            return None
        pairs = []
        for run in self.runs:
            baseline = self.baselines.load_predictions(run)
            predictions = baseline and load_run_predictions(run)
            if not (baseline and predictions and predictions.is_paired_with(baseline)):
                return None
            pairs.append((predictions, baseline))
        return compute_paired_margin(pairs)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The bounds of the gain's paired 95 % interval."""
        if self.gain is None or self.margin is None:
            return None
        return self.gain - self.margin, self.gain + self.margin

    @property
    def published_error(self) -> float | None:
        """The error that a paper reports for this protocol and these settings."""
        return get_published_error(self.first_run)

    @property
    def calibration_error(self) -> float:
        """The mean expected calibration error."""
        return fmean(run.mean_calibration_error for run in self.runs)

    @property
    def balanced_error(self) -> float | None:
        """The mean balanced error, or None unless every run has one."""
        return _average_complete([run.mean_balanced_error for run in self.runs])

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The mean of each metric from `register_metric`, or None unless every run has it."""
        names = dict.fromkeys(name for run in self.runs for name in run.metrics)
        return {name: _average_complete([run.metrics.get(name) for run in self.runs]) for name in names}

    @property
    def forgetting(self) -> float | None:
        """The mean increase of the error on clean images."""
        return self.compute_mean(lambda run: run.forgetting)

    @property
    def images_per_second(self) -> float:
        """The mean throughput."""
        return fmean(run.images_per_second for run in self.runs)

    @property
    def peak_gigabytes(self) -> float | None:
        """The mean peak memory."""
        peak_bytes = self.compute_mean(lambda run: run.peak_bytes)
        return peak_bytes and peak_bytes / 1e9

    def compute_mean(self, get_value: Callable[[RunResult], float | None]) -> float | None:
        """Return the mean of `get_value` over the runs for which it is not None, or else None."""
        values = [value for value in map(get_value, self.runs) if value is not None]
        return fmean(values) if values else None

    def _flag_departures(self, name: str) -> str:
        return f"{name} ({MODIFIED})" if any(map(get_departures, self.runs)) else name


@dataclass(frozen=True)
class Ranking:
    """The `entries` of one protocol, best first."""

    entries: list[Entry]

    @property
    def first_run(self) -> RunResult:
        """A run of the best entry, for the fields that the protocol determines."""
        return self.entries[0].first_run

    @cached_property
    def name(self) -> str:
        """The protocol's name."""
        return self.first_run.protocol_name

    @property
    def protocol(self) -> dict[str, Any]:
        """The protocol that all runs share."""
        return self.first_run.protocol

    @property
    def task(self) -> type[Task]:
        """The task of all runs."""
        return TASKS[self.first_run.task]

    @property
    def baseline(self) -> Entry | None:
        """The best entry that gains are measured against."""
        return next((entry for entry in self.entries if entry.is_baseline), None)

    @property
    def domains(self) -> list[str]:
        """The names of the domains of all entries, in stream order."""
        return list(dict.fromkeys(name for entry in self.entries for name in entry.domain_errors))

    @cached_property
    def metric_names(self) -> list[str]:
        """The names of the metrics from `register_metric` that any entry has."""
        return list(dict.fromkeys(name for entry in self.entries for name in entry.metrics))

    @cached_property
    def has_class_imbalance(self) -> bool:
        """Whether the classes are imbalanced, so that tables show the balanced error."""
        return any(run.has_class_imbalance for entry in self.entries for run in entry.runs)

    @property
    def is_natural(self) -> bool:
        """Whether the domains hold different images."""
        return self.task.is_dense or "natural" in self.protocol

    def get_metric_cells(self, entry: Entry) -> dict[str, float | None]:
        """Return the optional metrics of `entry` by CSV column. The prefix avoids collisions with others."""
        balanced_error = entry.balanced_error if self.has_class_imbalance else None
        return {"balanced_error": balanced_error} | {f"mean_{name}": v for name, v in entry.metrics.items()}


def rank_runs(runs: Sequence[RunResult], against: str | None = None) -> list[Ranking]:
    """Rank the variants of each protocol, averaged over the latest run of each seed.

    Args:
        runs: Results, oldest first.
        against: The method or label that gains are measured against. The default is Source.

    Returns:
        One ranking per protocol, sorted by name.
    """
    groups = [_group_by_variant(group) for _, group in sorted(_group_by_protocol(runs).items())]
    names = [name for entries in groups for entry in entries for name in (entry.label, entry.method)]
    baseline = resolve_choice(against, names, "method to compare against") if against else SOURCE
    return [_build_ranking(entries, baseline) for entries in groups]


def rank_individual_runs(runs: Sequence[RunResult]) -> list[Ranking]:
    """Return one ranking per protocol, with an entry for each of `runs`. Gains are over Source."""
    return [
        _build_ranking([Entry(run.method, [run]) for run in group], SOURCE)
        for group in _group_by_protocol(runs).values()
    ]


def find_method_class(name: str) -> type[TTAMethod] | None:
    """Return the method registered as `name`, or None for a plug-in that is not loaded."""
    with suppress(InputError):
        return METHODS[name]
    return None


def _build_ranking(entries: list[Entry], baseline_name: str) -> Ranking:
    """Every entry of Source is a baseline. Of another method's variants, only the best is."""
    entries = sorted(entries, key=lambda entry: entry.error)
    selected = [entry for entry in entries if entry.method == baseline_name]
    if baseline_name != SOURCE:
        selected = ([entry for entry in entries if entry.label == baseline_name] or selected)[:1]
    baselines = Baselines([run for entry in selected for run in entry.runs])
    return Ranking(
        [
            replace(entry, rank=rank, baselines=baselines, is_baseline=entry in selected)
            for rank, entry in enumerate(entries, 1)
        ]
    )


def _group_by_protocol(runs: Sequence[RunResult]) -> dict[str, list[RunResult]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.protocol_name].append(run)
    return groups


def _group_by_variant(runs: Sequence[RunResult]) -> list[Entry]:
    """Return one labeled entry per variant, sorted by label."""
    variants: dict[str, dict[int, RunResult]] = defaultdict(dict)
    for run in runs:
        variants[hash_values(run.method, run.description, _get_options(run))][run.seed] = run
    families = defaultdict(list)
    for _, runs_by_seed in sorted(variants.items()):
        entry = Entry("", [runs_by_seed[seed] for seed in sorted(runs_by_seed)])
        families[entry.method, entry.first_run.description].append(entry)
    entries = [entry for family in families.values() for entry in _label_variants(family)]
    return sorted(entries, key=lambda entry: entry.label)


def _label_variants(family: list[Entry]) -> list[Entry]:
    """Label entries of one method and description with the non-default options in which they differ."""
    method, description = family[0].method, family[0].first_run.description
    defaults = _get_default_settings(method) | {"guard": None}
    keys = {key for entry in family for key in entry.options}
    distinct_values = {key: {repr(entry.options.get(key)) for entry in family} for key in keys}
    labeled = []
    for entry in family:
        notes = [description] if description else []
        for key, value in entry.options.items():
            values = distinct_values[key]
            if len(values) > 1 and (key not in defaults or value != defaults[key]):
                is_only_guard = key == "guard" and len(values) == 2 and "None" in values
                notes.append("guarded" if is_only_guard else f"{key} {value}")
        labeled.append(replace(entry, label=f"{method} ({', '.join(notes)})" if notes else method))
    return labeled


def _get_options(result: RunResult) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in VARIANT_FIELDS} | (result.source_data or {})
    return _get_default_settings(result.method) | result.settings | fields


@cache
def _get_default_settings(method: str) -> dict[str, Any]:
    method_class = find_method_class(method)
    return normalize_json(asdict(method_class.settings_class())) if method_class else {}


def _average_complete(values: Sequence[float | None]) -> float | None:
    """Return None if any value is missing: a mean over other seeds would not match the row's error."""
    present = [value for value in values if value is not None]
    return fmean(present) if len(present) == len(values) else None


def _average_by_key(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    groups = defaultdict(list)
    for key, value in items:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}
