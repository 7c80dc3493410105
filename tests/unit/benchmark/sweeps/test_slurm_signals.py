"""Requeuing and polling, with submitit's real job process and shell stubs for Slurm's commands."""

import multiprocessing
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from submitit.core.submission import process_job

from tta_methods.benchmark.experiment import Experiment
from tta_methods.benchmark.sweeps.grid import read_sweep
from tta_methods.benchmark.sweeps.launch import find_unfinished_runs, get_log_directory
from tta_methods.benchmark.sweeps.slurm import run_on_slurm
from tta_methods.cli import main
from tta_methods.engine.method_runner import MethodRunner

STUBS = {
    "sbatch": 'cp "$1" submitted.sh; echo "Submitted batch job 7"',
    "scontrol": 'echo "$*" >> scontrol.log',
    "srun": "",
    # Each call consumes one line of squeue.txt: "fail", or the text to print.
    "squeue": """reply=$(head -n 1 squeue.txt); tail -n +2 squeue.txt > rest.txt; mv rest.txt squeue.txt
[ "$reply" != fail ] || { echo "Socket timed out" >&2; exit 1; }; echo "$reply"
""",
}


def set_squeue_replies(*replies):
    Path("squeue.txt").write_text("".join(f"{reply}\n" for reply in replies))


@pytest.fixture
def run_sweep(command, monkeypatch):
    for name, script in STUBS.items():
        Path(name).write_text(f"#!/bin/sh\n{script}")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("tta_methods.benchmark.sweeps.slurm.POLL_SECONDS", 0)
    Path("sweep.yaml").write_text("CFG: cifar10_c/tent")
    set_squeue_replies()
    keys = command("cifar10_c/", "DEVICE", "cpu")[3:]
    return lambda *options: main(["sweep", "sweep.yaml", "--slurm", *options, *keys])


def run_job_until_sigterm(patched_class, method_name):
    """Run the submitted job, and send it SIGTERM on entering the given method."""
    original = getattr(patched_class, method_name)

    def send_sigterm(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    setattr(patched_class, method_name, send_sigterm)
    os.environ.update(SUBMITIT_EXECUTOR="slurm", SLURM_JOB_ID="7")
    process_job(next(Path("output/jobs").iterdir()))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("replies", "is_adapting", "expect_requeue"),
    [(["RUNNING"], True, True), (["fail", "RUNNING"], False, True), (["COMPLETING"], True, False)],
    ids=["preempted", "preempted_while_loading", "cancelled"],
)
def test_job_is_requeued_after_sigterm_unless_cancelled(run_sweep, replies, is_adapting, expect_requeue):
    run_sweep()
    set_squeue_replies(*replies)
    target = (MethodRunner, "__call__") if is_adapting else (Experiment, "__init__")
    process = multiprocessing.get_context("fork").Process(target=run_job_until_sigterm, args=target)
    process.start()
    process.join()
    assert process.exitcode != 0
    assert bool(list(Path("output").glob("*/state.safetensors"))) == is_adapting
    assert [log.read_text() for log in Path().glob("scontrol.log")] == ["requeue 7\n"] * expect_requeue


@pytest.mark.parametrize(
    ("options", "expected_flag"), [((), "--requeue"), (("--sbatch", "no-requeue"), "--no-requeue")]
)
def test_submission_sets_requeue_unless_the_user_opts_out(run_sweep, options, expected_flag):
    run_sweep(*options)
    lines = Path("submitted.sh").read_text().splitlines()
    assert [line for line in lines if line.endswith("-requeue")] == [f"#SBATCH {expected_flag}"]


def test_sweep_keeps_polling_after_squeue_fails(run_sweep, capsys):
    set_squeue_replies("fail", "", "7", "fail", "fail", "7", "")
    run_sweep()
    assert Path("squeue.txt").read_text() == "" and "did not finish" in capsys.readouterr().err


def test_sweep_reports_a_permanent_squeue_failure(run_sweep, capsys):
    set_squeue_replies(*["fail"] * 10)
    assert run_sweep() == 1 and not Path("submitted.sh").exists()
    assert "Socket timed out" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_job_runs_a_halving_trial_to_the_end_of_its_rung(run_sweep, command, monkeypatch):
    keys = command(
        "cifar10_c/",
        "DEVICE",
        "cpu",
        "CORRUPTION.TYPE",
        "fog",
        "TEST.BATCH_SIZE",
        1,
        "CORRUPTION.NUM_EX",
        4,
        "CORRUPTION.ROUNDS",
        3,
    )[3:]
    (run,) = read_sweep("sweep.yaml", dict(zip(keys[::2], keys[1::2], strict=True)))
    rung_runs = [replace(run, rung=rung) for rung in range(3)]
    run_on_slurm([rung_runs[1]], 1, {}, main)
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    process = multiprocessing.get_context("fork").Process(target=process_job, args=[get_log_directory(run)])
    process.start()
    process.join()
    assert find_unfinished_runs(rung_runs) == rung_runs[2:]
