"""Against a one-node Slurm on loopback. It needs root, and the packages that docs/sweeps.md lists."""

import csv
import os
import shutil
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN, load_runs
from tta_methods.cli import main

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(
        not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs Slurm's daemons, and root"
    ),
]
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
JobRequeue=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
AuthInfo=socket={root}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes={host} Default=YES State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes={host} State=UP PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture
def cluster(monkeypatch):
    root, daemons = Path(tempfile.mkdtemp()), []
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [first.getsockname()[1], second.getsockname()[1]]
    (root / "slurm.conf").write_text(
        CONFIG.format(host=socket.gethostname().partition(".")[0], ports=ports, root=root)
    )
    (root / "munge.key").write_bytes(os.urandom(64))
    (root / "munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(root / "slurm.conf"))
    monkeypatch.setattr("tta_methods.benchmark.sweeps.slurm.POLL_SECONDS", 0.5)
    files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    try:
        daemons.append(
            subprocess.Popen(["munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files])
        )
        wait_until((root / "munge.socket").exists)
        daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
        wait_until(lambda: "idle" in slurm("sinfo", "--noheader", "--format=%T"), 30)
        yield
    finally:
        slurm("scancel", "--user=root")
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(root)


def test_sweep_survives_cancellation_and_preemption_and_equals_a_local_sweep(cluster, command, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("sweep.yaml").write_text(
        "CFG: [cifar100_c/midea, cifar100_c/adma]\nRNG_SEED: [1, 2, 3]\nOPTIM.LR: 1e-3\n"
    )
    keys = command(
        "cifar100_c/", "DEVICE", "cpu", "CORRUPTION.ROUNDS", 4, "TEST.BATCH_SIZE", 2, *TINY_MODELS_PLUGIN
    )[3:]

    def find_running_job(seed):
        """The job of MiDEA's run with this seed, once it has finished a segment."""
        for log in Path("output/jobs").glob("*/*.out"):
            if (
                f"RNG_SEED: {seed}" in (log.parent / "config.yaml").read_text()
                and "midea: shot" in log.read_text()
            ):
                return log.name.partition("_")[0]

    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(main, ["sweep", "sweep.yaml", "--slurm", *keys])
        slurm("scancel", wait_until(lambda: find_running_job(1)))
        slurm("scancel", "--signal=USR2", warned := wait_until(lambda: find_running_job(3)))
        wait_until(lambda: "PENDING" in slurm("squeue", "--noheader", "--format=%T", f"--job={warned}"))
        slurm("scontrol", "update", f"JobId={warned}", "StartTime=now")  # Slurm would hold it for two minutes
        assert sweep.result() == 1 and len(load_runs()) == 5
    assert main(["sweep", "sweep.yaml", "--slurm", *keys]) == 0
    assert sum("Resuming" in (directory / "log.txt").read_text() for directory, _, _ in load_runs()) == 2
    assert len(load_runs()) == 6

    assert main(["sweep", "sweep.yaml", "--jobs", "2", *keys, "SAVE_DIR", "local"]) == 0
    on_slurm, local = (
        [
            row | {"images_per_second": 0, "peak_gb": 0}
            for row in csv.DictReader(Path(directory, "ranking.csv").read_text().splitlines())
        ]
        for directory in ("output", "local")
    )
    assert on_slurm == local and [row["seeds"] for row in local] == ["1 2 3"] * 2


def test_sweep_requeues_a_job_that_is_preempted_by_sigterm(cluster, command):
    """The job exits within the partition's GraceTime, and the cluster has JobRequeue=0."""
    Path("sweep.yaml").write_text("CFG: cifar100_c/midea")
    keys = command(
        "cifar100_c/", "DEVICE", "cpu", "CORRUPTION.ROUNDS", 8, "TEST.BATCH_SIZE", 2, *TINY_MODELS_PLUGIN
    )
    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(main, ["sweep", "sweep.yaml", "--slurm", "--sbatch", "chdir=/", *keys[3:]])
        logs = wait_until(lambda: [f for f in Path("output/jobs").glob("*/*.out") if "shot" in f.read_text()])
        job_id = logs[0].name.partition("_")[0]
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--wrap=true")
        wait_until(lambda: sweep.done() or "PENDING" in slurm("squeue", "--format=%T", f"--job={job_id}"))
        slurm("scontrol", "update", f"JobId={job_id}", "StartTime=now")  # skip Slurm's two-minute delay
        assert sweep.result() == 0
    ((run_directory, _, _),) = load_runs()
    assert "Resuming" in (run_directory / "log.txt").read_text()
