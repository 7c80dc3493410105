"""Hyperparameter search that gives every method of a sweep the same number of trials on a held-out stream.

A trial multiplies the method's tunable settings, usually its learning rate, by `10 ** exponent`.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tta_methods.benchmark.inputs import BenchmarkInputs
from tta_methods.benchmark.ordering import ALL_SAMPLES
from tta_methods.benchmark.sweeps.grid import SweepRun, SweepRunFactory
from tta_methods.benchmark.sweeps.launch import find_unfinished_runs, load_results_by_config_id
from tta_methods.config.departures import find_config_departures
from tta_methods.config.keys import flatten_config, get_harness_keys, get_setting_keys
from tta_methods.config.loader import build_config
from tta_methods.config.schema import MAX_ROUNDS, Config
from tta_methods.console import logger
from tta_methods.data.corruptions.imagenet_c import IMAGENET_C_CORRUPTIONS, STANDARD_CORRUPTIONS
from tta_methods.data.images import ImageFiles
from tta_methods.data.selection import Selection
from tta_methods.errors import InputError, format_truncated_list, resolve_choice
from tta_methods.io.files import hash_file, hash_values
from tta_methods.io.results import TRIALS_DIRECTORY
from tta_methods.settings import Scope

EXPONENT_STEP = 0.5
INITIAL_EXPONENTS = (0.0, -EXPONENT_STEP, EXPONENT_STEP)
MAX_EXTRA_TRIALS = 3  # given to all methods while the optimum of any is at the boundary of its range
ROUNDS_KEY = "CORRUPTION.ROUNDS"
KEYS_DISABLED_IN_TRIALS = ("TEST.FORGETTING", "TEST.ANALYSE", "TEST.REPORT", "TEST.WITH_SOURCE")


class TuningStream(NamedTuple):
    """The held-out stream of a search.

    Attributes:
        overrides: The config values that turn the test stream into the tuning stream.
        image_counts: The number of images of each domain, over all rounds.
        has_resets: Whether the method is reset after the stream's start.
    """

    overrides: dict[str, Any]
    image_counts: list[int]
    has_resets: bool


@dataclass
class Search:
    """The search for one config, shared by all its seeds. Every trial runs the whole tuning stream.

    Attributes:
        label: The name of the config in messages.
        cfg: The untuned config on the test stream.
        stream: The tuning stream.
        seeds: The seeds that the sweep runs it with.
        errors: The mean error of each finished trial, by exponent.
        protocol: The protocol of the trials' results.
    """

    strategy: ClassVar[str] = "full"
    label: str
    cfg: Config
    stream: TuningStream
    seeds: list[int] = field(default_factory=list)
    errors: dict[float, float] = field(default_factory=dict)
    protocol: dict[str, Any] | None = None

    @property
    def is_tunable(self) -> bool:
        """Whether the method has a setting to scale."""
        return bool(self.get_trial_values(0))

    @property
    def best_exponent(self) -> float:
        """The exponent with the lowest error. A tie goes to the one nearest the untuned config."""
        return min(self.list_candidates(), key=lambda exponent: (self.errors[exponent], abs(exponent)))

    @property
    def is_at_boundary(self) -> bool:
        """Whether a better value may lie outside the range that was tried."""
        if not self.is_tunable or self.best_exponent not in (min(self.errors), max(self.errors)):
            return False
        return self.get_trial_values(self.select_next_exponent()) != self.get_trial_values(self.best_exponent)

    def list_candidates(self) -> Sequence[float]:
        """Return the exponents of the finished trials that can be selected."""
        return list(self.errors)

    def get_stream_fraction(self, exponent: float) -> float:
        """Return the fraction of the tuning stream that the trial at `exponent` has run."""
        return 1.0

    def get_trial_values(self, exponent: float) -> dict[str, Any]:
        """Return the tunable settings at `exponent`, by config key, rounded to three significant digits."""
        keys = get_setting_keys(self.cfg.method.name, type(self.cfg.settings))
        scaled = self.cfg.settings.scaled(10**exponent)
        return {keys[name]: float(f"{value:.3g}") if exponent else value for name, value in scaled.items()}

    def list_pending_exponents(self) -> Sequence[float]:
        """Return the exponents of the next round of trials."""
        if not self.is_tunable:
            return () if self.errors else (0.0,)
        return (self.select_next_exponent(),) if self.errors else INITIAL_EXPONENTS

    def build_trial_config(self, exponent: float) -> Config:
        """Return the config of the trial at `exponent`, on the tuning stream."""
        values = flatten_config(self.cfg) | dict.fromkeys(KEYS_DISABLED_IN_TRIALS, False)
        values |= {"SAVE_DIR": str(Path(self.cfg.save_dir, TRIALS_DIRECTORY)), "SEARCH": ""}
        return build_config(values | self.stream.overrides | self.get_trial_values(exponent))

    def create_trial_run(self, exponent: float, factory: SweepRunFactory) -> SweepRun:
        """Return the next run of the trial at `exponent`, created by `factory`."""
        label = f"{self.label} {_format_values(self.get_trial_values(exponent))}"
        return factory.create_run(label, self.build_trial_config(exponent))

    def record_trials(self, runs: dict[float, SweepRun]) -> None:
        """Read the errors of the finished `runs`, which are by exponent."""
        results = load_results_by_config_id(list(runs.values()))
        for exponent, run in runs.items():
            self.errors[exponent] = results[run.key].mean_error
            self.protocol = results[run.key].protocol

    def promote_trials(self) -> Sequence[float]:
        """Return the exponents of the paused trials that continue, or none if the search is complete."""
        return ()

    def delete_states(self) -> None:
        """Delete the states of the paused trials."""

    def describe_trial(self, exponent: float) -> dict[str, Any]:
        """Return the entry of `SEARCH` for the trial at `exponent`."""
        return self.get_trial_values(exponent) | {"error": self.errors[exponent]}

    def build_tuned_config(self) -> Config:
        """Return the config with the best values, on the test stream. Its `SEARCH` records the trials."""
        if not self.is_tunable:
            return self.cfg
        record = {
            "protocol": self.protocol,
            "seed": self.cfg.rng_seed,
            "trials": [self.describe_trial(exponent) for exponent in sorted(self.errors)],
            "is_at_edge": self.is_at_boundary,
            "strategy": self.strategy,
        }
        tuned_values = self.get_trial_values(self.best_exponent) | {"SEARCH": json.dumps(record)}
        return build_config(flatten_config(self.cfg) | tuned_values)

    def select_next_exponent(self) -> float:
        """Extend the range if the optimum is at its boundary, or else bisect the wider adjacent interval."""
        best = self.best_exponent
        if best == max(self.errors):
            return best + EXPONENT_STEP
        if best == min(self.errors):
            return best - EXPONENT_STEP
        lower = max(exponent for exponent in self.errors if exponent < best)
        upper = min(exponent for exponent in self.errors if exponent > best)
        neighbor = min(lower, upper, key=lambda exponent: (-abs(exponent - best), self.errors[exponent]))
        return (best + neighbor) / 2


def build_searches(runs: Sequence[SweepRun], tuning_values: dict[str, Any]) -> list[Search]:
    """Return one search per group of `runs` that differ only in their seed.

    Args:
        runs: The runs of a sweep.
        tuning_values: The sweep's `TUNING` group. If empty, ImageNet-C's four extra corruptions are used.

    Raises:
        InputError: If the tuning stream shares images with the test stream.
    """
    for key in tuning_values:
        spec = get_harness_keys()[resolve_choice(key, get_harness_keys(), "key under TUNING")]
        if Scope.STREAM not in spec.scope:
            raise InputError(f"TUNING chooses a stream, so it cannot set {key}.")
    searches: dict[str, Search] = {}
    streams: dict[str, TuningStream] = {}
    for run in runs:
        cfg = run.cfg
        stream_key = repr([cfg.corruption, cfg.data_dir, cfg.setting])
        if stream_key not in streams:
            values = tuning_values or _get_default_tuning_values(cfg)
            streams[stream_key] = _resolve_tuning_stream(cfg, values)
        search = Search(re.sub(r" RNG_SEED \S+", "", run.label), cfg, streams[stream_key])
        search_key = hash_values(flatten_config(replace(cfg, rng_seed=0)))
        searches.setdefault(search_key, search).seeds.append(cfg.rng_seed)
    return list(searches.values())


def run_searches(
    searches: Sequence[Search], trial_count: int, execute: Callable[[Sequence[SweepRun]], None]
) -> None:
    """Run the trials of all `searches` in rounds, and record their errors.

    Args:
        searches: Updated in place.
        trial_count: Trials per search. Up to `MAX_EXTRA_TRIALS` follow while an optimum is at a boundary.
        execute: Runs the given runs to completion.
    """
    factory = SweepRunFactory()

    def run_round(exponents: Sequence[Sequence[float]]) -> None:
        trials = [
            {exponent: search.create_trial_run(exponent, factory) for exponent in pending}
            for search, pending in zip(searches, exponents, strict=True)
        ]
        execute(
            find_unfinished_runs(list({run.key: run for runs in trials for run in runs.values()}.values()))
        )
        for search, runs in zip(searches, trials, strict=True):
            search.record_trials(runs)

    for trial_number in range(len(INITIAL_EXPONENTS), trial_count + MAX_EXTRA_TRIALS + 1):
        if trial_number > trial_count and not any(search.is_at_boundary for search in searches):
            break
        run_round([search.list_pending_exponents() for search in searches])
    while any(survivors := [search.promote_trials() for search in searches]):
        run_round(survivors)
    for search in searches:
        search.delete_states()
    if labels := [search.label for search in searches if search.is_at_boundary]:
        logger.warning(
            f"The best value is at the edge of the range for {format_truncated_list(labels)}. Raise --trials."
        )


def format_summary_rows(searches: Sequence[Search]) -> list[dict[str, str]]:
    """Return one table row, as text by column title, for each of the finished `searches`."""
    rows = []
    for search in searches:
        chosen = _format_values(search.get_trial_values(search.best_exponent))
        rows.append(
            {
                "Method": search.label,
                "Trials": str(len(search.errors)),
                "Chosen": f"{chosen} (at an edge)" if search.is_at_boundary else chosen,
                f"{search.cfg.task.get_metric_title()} %": _format_score(search, search.best_exponent),
                "Untuned": _format_score(search, 0),
                "Modified": ", ".join(find_config_departures(search.build_tuned_config())),
            }
        )
    return rows


def _format_score(search: Search, exponent: float) -> str:
    score = f"{search.cfg.task.convert_to_score(search.errors[exponent]):.2f}"
    fraction = search.get_stream_fraction(exponent)
    return score if fraction == 1 else f"{score} (projected from {fraction:.0%})"


def _format_values(values: dict[str, Any]) -> str:
    return " ".join(f"{key} {value:g}" for key, value in values.items())


def _get_default_tuning_values(cfg: Config) -> dict[str, Any]:
    if not (cfg.dataset.is_precropped and set(cfg.corruption.type) <= set(STANDARD_CORRUPTIONS)):
        raise InputError(
            "This sweep defines no tuning stream. Add a group TUNING, with the keys that turn its stream "
            "into a held-out one, such as CORRUPTION.TYPE or CORRUPTION.SKIP_EX."
        )
    return {"CORRUPTION.TYPE": IMAGENET_C_CORRUPTIONS[len(STANDARD_CORRUPTIONS) :]}


def _resolve_tuning_stream(cfg: Config, tuning_values: dict[str, Any]) -> TuningStream:
    """Match the test stream's length: a shorter tuning stream favors learning rates that later collapse."""
    tuning_cfg = build_config(flatten_config(cfg) | tuning_values)
    test_inputs = BenchmarkInputs.from_config(cfg)
    tuning_inputs = BenchmarkInputs.from_config(tuning_cfg)
    _validate_disjoint(test_inputs.selection, tuning_inputs.selection)
    if ROUNDS_KEY not in tuning_values and not tuning_cfg.protocol.resets_each_shift:
        ratio = _count_images(test_inputs, cfg).total() / _count_images(tuning_inputs, tuning_cfg).total()
        rounds = min(MAX_ROUNDS, max(1, round(ratio)) * tuning_cfg.corruption.rounds)
        tuning_values = tuning_values | {ROUNDS_KEY: rounds}
        tuning_cfg = build_config(flatten_config(cfg) | tuning_values)
        tuning_inputs = BenchmarkInputs.from_config(tuning_cfg)
    image_counts = list(_count_images(tuning_inputs, tuning_cfg).values())
    return TuningStream(
        tuning_values, image_counts, any(segment.reset for segment in tuning_inputs.segments[1:])
    )


def _count_images(inputs: BenchmarkInputs, cfg: Config) -> Counter[Hashable]:
    """Return the number of images in the stream, by the domains of their segment."""
    counts: Counter[Hashable] = Counter()
    for segment in inputs.segments:
        count = sum(len(inputs.selection.domains[domain]) for domain in segment.domains)
        counts[segment.domains] += (
            count if cfg.corruption.sample == ALL_SAMPLES else min(count, cfg.corruption.sample)
        )
    return counts


def _validate_disjoint(test: Selection, tuning: Selection) -> None:
    for corruption in _group_by_corruption(test).keys() & _group_by_corruption(tuning):
        if shared := _get_image_ids(test, corruption) & _get_image_ids(tuning, corruption):
            condition = f" under {corruption}" if corruption else ""
            raise InputError(
                f"The tuning stream shares {len(shared)} images with the test stream{condition}, which would "
                "bias the results. Give TUNING other images (CORRUPTION.SKIP_EX) or other conditions "
                "(CORRUPTION.TYPE)."
            )


def _group_by_corruption(selection: Selection) -> dict[str, dict[str, Any]]:
    """Return the images of each natural domain by corruption, regardless of severity."""
    groups: dict[str, dict[str, Any]] = {}
    for domain, (natural_domain, generated_corruption) in selection.domain_parts.items():
        corruption = generated_corruption or (domain.corruption if domain.severity else "")
        groups.setdefault(corruption, {})[natural_domain] = selection.domains[domain].images
    return groups


def _get_image_ids(selection: Selection, corruption: str) -> set[Hashable]:
    """A file is identified by its content, so that a copy counts as the same image."""
    dataset = selection.dataset
    image_ids: set[Hashable] = set()
    for natural_domain, images in _group_by_corruption(selection)[corruption].items():
        if isinstance(images, ImageFiles):
            image_ids |= {dataset.get_image_id(path) or hash_file(path) for path in images.list_files()}
        else:
            start = dataset.request.skip
            stop = start + len(selection.natural_domains[natural_domain])
            image_ids |= {(dataset.name, natural_domain, index) for index in range(start, stop)}
    return image_ids
