"""Executes the runs of a sweep on Slurm, through submitit."""

import getpass
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from tta_methods.benchmark.sweeps.grid import SweepRun
from tta_methods.benchmark.sweeps.launch import get_log_directory, prepare_job
from tta_methods.benchmark.sweeps.worker import EntryPoint
from tta_methods.console import logger
from tta_methods.errors import InputError, get_first_line, require_extra
from tta_methods.io.files import atomic_write

POLL_SECONDS = 5
MAX_TIMEOUTS = 20
INITIAL_SQUEUE_ATTEMPTS = 4  # 7 seconds, so that a misconfigured Slurm is reported quickly
POLLING_SQUEUE_ATTEMPTS = 20  # 14 minutes, which covers a restart of the controller
MAX_RETRY_DELAY_SECONDS = 60
JOB_ID_FILE = "slurm_job_id"


def run_on_slurm(
    runs: Sequence[SweepRun], minutes: int, options: Mapping[str, object], entry_point: EntryPoint
) -> None:
    """Submit one job per run, and wait for all. A job still queued from an earlier call is not resubmitted.

    Args:
        runs: The runs to execute.
        minutes: A job's time limit, after which it is requeued.
        options: Options of sbatch, by name without the leading dashes.
        entry_point: The command line's `main`.
    """
    require_extra("submitit", "slurm", "--slurm")
    queued = _list_queued_job_ids(INITIAL_SQUEUE_ATTEMPTS)
    job_ids = set()
    for run in runs:
        id_path = get_log_directory(run) / JOB_ID_FILE
        if not (id_path.exists() and id_path.read_text() in queued):
            with atomic_write(id_path) as temporary:
                temporary.write_text(_submit_job(run, minutes, options, entry_point))
            logger.info(f"Job {id_path.read_text()}: {run.label}")
        job_ids.add(id_path.read_text())
    logger.info(
        "Waiting. The jobs continue if you interrupt this, and the same command waits for them again."
    )
    # Poll squeue, not submitit, which needs job accounting and reports a requeued job as failed.
    while job_ids & _list_queued_job_ids(POLLING_SQUEUE_ATTEMPTS):
        time.sleep(POLL_SECONDS)


def _submit_job(run: SweepRun, minutes: int, options: Mapping[str, object], entry_point: EntryPoint) -> str:
    import submitit

    from tta_methods.benchmark.sweeps.job import Job

    defaults = {"cpus-per-task": run.cfg.test.num_workers + 1, "job-name": f"tta-{run.id}"}
    defaults |= {} if run.cfg.device == "cpu" else {"gres": "gpu:1"}
    # Under JobRequeue=0, Slurm refuses to requeue a batch job that lacks --requeue.
    defaults |= {} if options.keys() & {"no-requeue", "no_requeue"} else {"requeue": True}
    sbatch = {key.replace("-", "_"): value for key, value in (defaults | dict(options)).items()}
    executor = submitit.SlurmExecutor(get_log_directory(run), max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(time=minutes, stderr_to_stdout=True, additional_parameters=sbatch)
    try:
        return executor.submit(Job(entry_point, prepare_job(run), str(Path.cwd()))).job_id
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm rejected {run.label}: {get_first_line(error)}") from error


def is_job_running(job_id: str) -> bool:
    """Return whether Slurm reports the state RUNNING for `job_id`."""
    return _run_squeue("--format=%T", f"--jobs={job_id}", max_attempts=INITIAL_SQUEUE_ATTEMPTS) == {"RUNNING"}


def _list_queued_job_ids(max_attempts: int) -> set[str]:
    return _run_squeue("--format=%i", f"--user={getpass.getuser()}", max_attempts=max_attempts)


def _run_squeue(*options: str, max_attempts: int) -> set[str]:
    """Return the words that squeue prints. A busy or restarting controller fails it, so it is retried."""
    retrying = Retrying(
        retry=retry_if_exception_type(subprocess.CalledProcessError),
        stop=stop_after_attempt(max_attempts),
        wait=wait_exponential(multiplier=POLL_SECONDS / 5, max=MAX_RETRY_DELAY_SECONDS),
        before_sleep=_log_squeue_failure,
        reraise=True,
    )
    # Without --all, a hidden partition's jobs are left out.
    command = ["squeue", "--all", "--noheader", *options]
    try:
        process = retrying(subprocess.run, command, capture_output=True, text=True, check=True)
    except FileNotFoundError:
        raise InputError("--slurm requires Slurm's commands, but squeue is not on PATH.") from None
    except subprocess.CalledProcessError as error:
        raise InputError(
            f"squeue failed {max_attempts} consecutive times: {error.stderr.strip()}. "
            "Submitted jobs continue, and the same command waits for them again."
        ) from error
    return set(process.stdout.split())


def _log_squeue_failure(retry_state: Any) -> None:
    logger.warning(f"squeue failed, and will be retried: {retry_state.outcome.exception().stderr.strip()}")
