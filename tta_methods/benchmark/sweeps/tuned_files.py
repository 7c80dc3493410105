"""Writes the configs that `tune` selected, and the sweep that runs them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tta_methods.benchmark.sweeps.tuning import Search
from tta_methods.config.loader import write_config
from tta_methods.io.ownership import OutputKind, lock_output, validate_output, write_output
from tta_methods.io.results import TRIALS_DIRECTORY

SWEEP_FILE = "sweep.yaml"


def validate_tuned_paths(searches: Sequence[Search], inputs: Sequence[Path] = ()) -> None:
    """Raise `OwnershipError` if an output of `searches` would replace a user's file or one of `inputs`."""
    for path in _get_config_paths(searches):
        validate_output(path, TUNED_CONFIG, inputs)
    validate_output(_get_directory(searches) / SWEEP_FILE, _get_sweep_kind(searches), inputs)


def write_tuned_configs(searches: Sequence[Search]) -> Path:
    """Write a config for each of `searches` and a sweep that runs them, and return the sweep's path."""
    sweep_path = _get_directory(searches) / SWEEP_FILE
    sweep_kind = _get_sweep_kind(searches)
    with lock_output(sweep_path, sweep_kind, wait=True):
        validate_tuned_paths(searches)
        # First: without a recorded hash, a sweep is recognized by the configs that exist next to it.
        with write_output(sweep_path, sweep_kind) as temporary:
            temporary.write_text(_format_sweep(_get_blocks(searches)), encoding="utf-8")
        for path, search in zip(_get_config_paths(searches), searches, strict=True):
            with write_output(path, TUNED_CONFIG) as temporary:
                write_config(search.build_tuned_config(), temporary)
    return sweep_path


def _get_directory(searches: Sequence[Search]) -> Path:
    return Path(searches[0].cfg.save_dir, TRIALS_DIRECTORY).parent


def _get_config_paths(searches: Sequence[Search]) -> list[Path]:
    names = [SWEEP_FILE]
    for number, search in enumerate(searches, 1):
        method = search.cfg.method.name
        names.append(f"{method}-{number}.yaml" if f"{method}.yaml" in names else f"{method}.yaml")
    return [_get_directory(searches) / name for name in names[1:]]


def _get_blocks(searches: Sequence[Search]) -> list[dict[str, Any]]:
    paths = _get_config_paths(searches)
    return [
        {"CFG": path.name, "RNG_SEED": search.seeds} for path, search in zip(paths, searches, strict=True)
    ]


def _format_sweep(blocks: list[dict[str, Any]]) -> str:
    return yaml.safe_dump({"GRID": blocks}, default_flow_style=None)


def _get_sweep_kind(searches: Sequence[Search]) -> OutputKind:
    def matches_content(path: Path) -> bool:
        """Without a recorded hash, accept only generated text that has the blocks of the existing configs."""
        text = path.read_text("utf-8")
        stored = [{key: block[key] for key in ("CFG", "RNG_SEED")} for block in yaml.safe_load(text)["GRID"]]
        expected = [block for block in _get_blocks(searches) if path.with_name(block["CFG"]).exists()]
        return text == _format_sweep(stored) and all(block in stored for block in expected)

    return OutputKind("an unedited sweep from `tune`", matches_content, is_editable=True)


def _is_tuned_config(path: Path) -> bool:
    """Without a recorded hash, accept only generated text that has the values of its best trial."""
    text = path.read_text("utf-8")
    values = yaml.safe_load(text)
    trials = json.loads(values["SEARCH"])["trials"] if values["SEARCH"] else [{"error": 0}]
    lowest_error = min(trial["error"] for trial in trials)
    return text == yaml.safe_dump(values, allow_unicode=True) and any(
        all(values[key.partition(".")[0]][key.partition(".")[2]] == trial[key] for key in trial if "." in key)
        for trial in trials
        if trial["error"] == lowest_error
    )


TUNED_CONFIG = OutputKind("an unedited config from `tune`", _is_tuned_config, is_editable=True)
