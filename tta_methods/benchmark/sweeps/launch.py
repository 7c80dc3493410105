"""Tracks which runs of a sweep have finished, and executes the others on this machine."""

import os
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tta_methods.benchmark.identity import CONFIG_FILE
from tta_methods.benchmark.sweeps.grid import SweepRun
from tta_methods.benchmark.sweeps.trial import has_completed_rung
from tta_methods.benchmark.sweeps.worker import EntryPoint, Worker
from tta_methods.config.loader import write_config
from tta_methods.console import logger
from tta_methods.errors import InputError
from tta_methods.io.results import RunResult
from tta_methods.io.run_directory import list_finished_runs

POLL_SECONDS = 1  # detects a killed worker whose data loader processes hold its pipe open


def load_results_by_config_id(runs: Sequence[SweepRun]) -> dict[tuple[str, str | None], RunResult]:
    """Return the results in the `SAVE_DIR`s of `runs`, by `SweepRun.key`."""
    return {
        (save_dir, result.config_id): result
        for save_dir in {run.cfg.save_dir for run in runs}
        for result in list_finished_runs(Path(save_dir))
    }


def find_unfinished_runs(runs: Sequence[SweepRun]) -> list[SweepRun]:
    """Return those of `runs` that have no result, or have not completed their rung."""
    results = load_results_by_config_id(runs)
    return [
        run
        for run in runs
        if not (
            run.key in results if run.rung is None else has_completed_rung(get_log_directory(run), run.rung)
        )
    ]


def get_log_directory(run: SweepRun) -> Path:
    """Return the directory for the config and the output of the job of `run`."""
    return Path(run.cfg.save_dir) / "jobs" / run.id


def prepare_job(run: SweepRun) -> list[str]:
    """Write the config that the job of `run` executes, and return its arguments for `tta-bench run`."""
    path = get_log_directory(run) / CONFIG_FILE
    write_config(run.cfg, path)
    return ["--cfg", str(path), *([] if run.rung is None else ["--rung", str(run.rung)])]


def validate_runs_finished(runs: Sequence[SweepRun], total: int) -> None:
    """Raise `InputError` if any of `runs` is unfinished, and log its error. `total` is the sweep's size."""
    unfinished = find_unfinished_runs(runs)
    for run in unfinished:
        logs = sorted(get_log_directory(run).glob("*.out"), key=lambda log: log.stat().st_mtime)
        lines = logs[-1].read_text(errors="replace").splitlines() if logs else []
        reason = next((f" {line}" for line in reversed(lines) if line.startswith("error:")), "")
        logger.warning(f"Unfinished: {run.label} (see {get_log_directory(run)}).{reason}")
    if unfinished:
        raise InputError(f"{len(unfinished)} of {total} runs did not finish. The same command resumes them.")


class LocalPool:
    """A pool of worker processes, which share the GPUs and the CPU cores evenly.

    Args:
        job_count: The number of concurrent jobs; `None` means one per GPU.
        entry_point: The command line's `main`.
    """

    def __init__(self, job_count: int | None, entry_point: EntryPoint) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        indices = range(torch.cuda.device_count())
        gpus = [visible.split(",")[index] if visible else str(index) for index in indices] or [""]
        slot_count = job_count or len(gpus)
        thread_count = os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // slot_count)))
        self.entry_point = entry_point
        self.workers: dict[int, Worker] = {}
        self.environments = [
            {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)], "OMP_NUM_THREADS": thread_count}
            for slot in range(slot_count)
        ]

    def run(self, runs: Sequence[SweepRun]) -> None:
        """Execute `runs`, and return when each has finished or failed."""
        pending = deque(runs)
        busy_slots: set[int] = set()
        while pending or busy_slots:
            for slot, environment in enumerate(self.environments):
                if slot not in busy_slots and pending:
                    if slot not in self.workers:
                        self.workers[slot] = Worker(self.entry_point, environment)
                    run = pending.popleft()
                    self.workers[slot].submit_job(prepare_job(run), get_log_directory(run) / "local.out")
                    busy_slots.add(slot)
                    logger.info(f"{len(runs) - len(pending)}/{len(runs)} {run.label}")
            wait([self.workers[slot].connection for slot in busy_slots], POLL_SECONDS)
            for slot in [slot for slot in busy_slots if self.workers[slot].is_done()]:
                busy_slots.remove(slot)
                if not self.workers[slot].has_succeeded():
                    self.workers.pop(slot).process.join()

    def close(self) -> None:
        """Terminate the workers. A run in progress saves a checkpoint first."""
        for worker in self.workers.values():
            worker.process.terminate()
        for worker in self.workers.values():
            worker.process.join()
