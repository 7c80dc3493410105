"""`run_benchmark`, and the function behind both it and `tta-bench run`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from yacs.config import CfgNode

from tta_methods.benchmark.experiment import Experiment
from tta_methods.config.loader import build_comparison_configs, load_config
from tta_methods.config.schema import Config
from tta_methods.errors import InputError
from tta_methods.io.image_files import find_image_files
from tta_methods.io.results import RunResult
from tta_methods.io.run_directory import find_finished_run, find_unfinished_directories
from tta_methods.reporting.leaderboard import write_leaderboard


class Comparison(NamedTuple):
    """The runs of one config.

    Attributes:
        result: The run of the config's method.
        all_results: That run and those of the methods that it is compared with, in the order they ran.
        report_path: The HTML report of these runs, under `TEST.REPORT`.
    """

    result: RunResult
    all_results: list[RunResult]
    report_path: Path | None


def run_benchmark(cfg: CfgNode | str | os.PathLike[str], model: nn.Module | None = None) -> RunResult:
    """Run a benchmark as `tta-bench run` does, or resume it if it was interrupted.

    It writes a run directory and the leaderboard under `SAVE_DIR`. The methods that `cfg` compares with run
    too, and `load_results` returns their results.

    Args:
        cfg: A yacs `CfgNode` from `get_cfg`, the name of a shipped config, or the path of a YAML file.
        model: Replaces the model that `cfg` names, and is not modified. Unless it has timm's
            `pretrained_cfg`, `cfg` must set `MODEL.IMAGE_SIZE`, `MODEL.MEAN` and `MODEL.STD`.

    Returns:
        The result of the method `MODEL.ADAPTATION`.

    Raises:
        InputError: If the config, the model or the data is invalid.
    """
    if not isinstance(model, nn.Module | None):
        raise InputError(
            f"model must be a torch.nn.Module or None; got {type(model).__name__}. "
            "To load a model by name or path, set MODEL.ARCH or MODEL.CKPT_PATH."
        )
    config = load_config(cfg)
    if model is not None and config.model.preprocessing == "auto":
        # The papers' preprocessing is only correct for their weights, which a name does not guarantee.
        config = replace(config, model=replace(config.model, preprocessing="checkpoint"))
    with torch.random.fork_rng(devices=[]):  # loading models and data draws from the global generator
        return run_comparison(config, model).result


def run_comparison(cfg: Config, model: nn.Module | None = None, write_summaries: bool = True) -> Comparison:
    """Run the method of `cfg`, and those that it is compared with, on one stream.

    Args:
        cfg: The validated config.
        model: Replaces the model that `cfg` names.
        write_summaries: Whether to update the leaderboard and, under `TEST.REPORT`, write a report.

    Returns:
        The results. If one method was interrupted, those before it are read from disk, not run again.
    """
    cfgs = build_comparison_configs(cfg)
    experiment = Experiment(cfg, cfgs, model)
    results = []
    for index, method_cfg in enumerate(cfgs):
        results.append(
            _find_reusable_result(experiment, method_cfg, cfgs[index + 1 :]) or experiment.run(method_cfg)
        )
        if write_summaries:
            write_leaderboard(Path(cfg.save_dir))
    result = results[cfgs.index(cfg)]
    report_path = _write_report(results, result.directory) if write_summaries and cfg.test.report else None
    return Comparison(result, results, report_path)


def _find_reusable_result(
    experiment: Experiment, cfg: Config, later_cfgs: Sequence[Config]
) -> RunResult | None:
    """Return a finished run of `cfg` if one of `later_cfgs` is about to resume."""
    save_dir = Path(cfg.save_dir)
    if not any(find_unfinished_directories(save_dir, experiment.get_identity(later)) for later in later_cfgs):
        return None
    result = find_finished_run(save_dir, experiment.get_identity(cfg).id, experiment.protocol)
    requires_images = cfg.stores_images and (cfg.task.is_dense or cfg.method.name == "source")
    if result and requires_images and not find_image_files([result.directory]):
        return None
    return result


def _write_report(results: Sequence[RunResult], directory: Path) -> Path:
    from tta_methods.reporting.ranking import rank_runs
    from tta_methods.reporting.report_page import write_report  # matplotlib is slow to import

    return write_report(rank_runs(results), directory)
