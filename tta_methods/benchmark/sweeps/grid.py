"""Expands a sweep file into its runs."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_origin

from tta_methods.benchmark.identity import compute_config_id
from tta_methods.benchmark.inputs import BenchmarkInputs
from tta_methods.config.keys import Key, get_all_keys, import_plugins, parse_value
from tta_methods.config.loader import build_config
from tta_methods.config.schema import Config
from tta_methods.config.yaml_files import (
    SHIPPED_CONFIG_DIRECTORY,
    read_named_config,
    read_yaml,
)
from tta_methods.errors import InputError, resolve_choice

MAX_RUNS_PER_BLOCK = 10_000
TUNING_PREFIX = "TUNING."
NO_COMPARISON = {"TEST.COMPARE_WITH": (), "TEST.REPORT": False}  # the grid defines what is compared


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep.

    Attributes:
        label: The config's name and the values that distinguish the run.
        cfg: The resolved config.
        id: The `config_id` of its result.
        rung: For a trial of successive halving, the rung at whose end it pauses.
    """

    label: str
    cfg: Config
    id: str
    rung: int | None = None

    @property
    def key(self) -> tuple[str, str]:
        """`(SAVE_DIR, id)`. Runs with equal keys are duplicates."""
        return self.cfg.save_dir, self.id


class SweepRunFactory:
    """Creates runs, and lists each set of input files once, since most runs of a sweep share theirs."""

    def __init__(self) -> None:
        self._signatures: dict[str, str] = {}

    def create_run(self, label: str, cfg: Config) -> SweepRun:
        """Return the run of `cfg`, named `label`."""
        source = None if cfg.settings.source_use() == "none" else cfg.source
        key = repr(
            [cfg.data_dir, cfg.corruption, cfg.setting, source, cfg.test.forgetting, cfg.test.clean_dir]
        )
        if key not in self._signatures:
            try:
                self._signatures[key] = BenchmarkInputs.from_config(cfg).compute_signature()
            except (InputError, OSError):  # its job will fail with this error, without stopping the others
                self._signatures[key] = ""
        return SweepRun(label, cfg, compute_config_id(cfg, self._signatures[key]))


def list_shipped_sweeps() -> dict[str, Path]:
    """Return the path of each shipped sweep by its name, such as `midea/main`."""
    paths = sorted(SHIPPED_CONFIG_DIRECTORY.glob("sweeps/*/*.yaml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def read_sweep(name: str, overrides: dict[str, str]) -> list[SweepRun]:
    """Return the distinct runs of a sweep, with every config validated before any run starts.

    Args:
        name: The path of a sweep file, or the name of a shipped sweep.
        overrides: Config values, by dotted key, that apply to every run.
    """
    path = _resolve_sweep_path(name)
    common = _drop_tuning_keys(read_yaml(path))
    overrides = _drop_tuning_keys(overrides)
    blocks = common.pop("GRID", [{}])
    if not (isinstance(blocks, list) and blocks and all(isinstance(block, dict) for block in blocks)):
        raise InputError(f"GRID in {path} must be a list of blocks, each starting with `- CFG: ...`.")
    runs: dict[tuple[str, str], SweepRun] = {}
    factory = SweepRunFactory()
    for block in blocks:
        for point, axes in _expand_grid(common | block | overrides, path):
            config_name = _pop_config_name(point, path)
            cfg = build_config(read_named_config(config_name, path.parent) | NO_COMPARISON | point)
            if re.fullmatch(r"cuda:0*[1-9]\d*", cfg.device.lower()):
                raise InputError(
                    f"A sweep gives each job one GPU, so DEVICE {cfg.device} would not exist there. Leave it "
                    "out, and choose the GPUs with CUDA_VISIBLE_DEVICES or --sbatch."
                )
            label_keys = [key for key in point if key in axes or (key in block and key not in overrides)]
            label = " ".join([config_name, *(f"{key} {point[key]}" for key in label_keys)])
            run = factory.create_run(label, cfg)
            runs.setdefault(run.key, run)
    return list(runs.values())


def read_tuning_keys(name: str, overrides: dict[str, str]) -> dict[str, Any]:
    """Return the `TUNING` group of the sweep `name` after `overrides`. It defines the stream of `tune`."""
    values = read_yaml(_resolve_sweep_path(name)) | overrides
    return {
        key.removeprefix(TUNING_PREFIX): value
        for key, value in values.items()
        if key.startswith(TUNING_PREFIX)
    }


def _resolve_sweep_path(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    shipped = list_shipped_sweeps()
    return shipped[resolve_choice(name, shipped, "sweep file or shipped sweep")]


def _drop_tuning_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(TUNING_PREFIX)}


def _pop_config_name(point: dict[str, Any], path: Path) -> str:
    benchmark = point.pop("BENCHMARK", None)
    if not (name := point.pop("CFG", None)):
        raise InputError(f"{path} has a block without CFG, the config that its runs start from.")
    return f"{benchmark}/{name}" if benchmark else name


def _expand_grid(values: dict[str, Any], path: Path) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yield each point of the grid with the keys of its axes.

    A list is an axis. For a key whose value is itself a list, only a list of lists is.
    """
    import_plugins(values.get("PLUGINS"))
    specs = get_all_keys()

    def is_axis(key: str, value: Any) -> bool:
        accepts_list = key in specs and _accepts_list(key, specs[key], value)
        return isinstance(value, list) and (not accepts_list or any(isinstance(item, list) for item in value))

    axes = {key: value for key, value in values.items() if is_axis(key, value)}
    run_count = math.prod(map(len, axes.values()))
    if not 0 < run_count <= MAX_RUNS_PER_BLOCK:
        raise InputError(
            f"A block of {path} must give from 1 to {MAX_RUNS_PER_BLOCK:,} runs; got {run_count:,}."
        )
    for coordinates in product(*axes.values()):
        yield values | dict(zip(axes, coordinates, strict=True)), list(axes)


def _accepts_list(key: str, spec: Key, value: Any) -> bool:
    """It can depend on `value`: KEEL.CLASS_SHARES is either a string or a list of numbers."""
    with suppress(InputError):
        return get_origin(spec.annotation) is tuple or isinstance(parse_value(key, spec, value), tuple)
    return False
