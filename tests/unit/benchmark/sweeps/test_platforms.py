"""Workers that are not forked, Windows' missing signals, and Slurm with stubs for its commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN, load_runs, read_prediction_rows
from tta_methods.cli import main

# As under spawn, a fork server's processes inherit nothing from their parent and get pickled arguments.
# Unlike under spawn, they share one import of torch.
SIMULATE_WINDOWS = """
import multiprocessing, os, signal
multiprocessing.set_start_method("forkserver", force=True)
multiprocessing.set_forkserver_preload(["tta_methods.benchmark.api"])
del signal.SIGCONT, signal.SIGUSR2
os.cpu_count = lambda: 1
"""
SBATCH = '#!/bin/sh\necho "$1" >> submitted\necho "Submitted batch job $(wc -l < submitted)"\n'
# The jobs are in a hidden partition, and leave it after the third poll.
SQUEUE = """#!/bin/sh
echo >> polls
case "$*" in *--all*%i*) [ $(wc -l < polls) -gt 3 ] || seq $(wc -l < submitted) ;; esac
"""


def test_commands_work_without_fork(command, data_dir):
    """A sweep's job is `run`. Both tasks share one interpreter and one sweep worker, to import torch less."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(SIMULATE_WINDOWS)
    fit_options = "--arch test_vit --image-size 32 --from-scratch --epochs 1 --ignore-index 3"
    commands = []
    blocks = []
    for task, images, domain in (("folder", "clean", "darkness"), ("label_maps", "own/train", "dusk")):
        model = f"{task}.safetensors"
        commands.append(["fit", str(data_dir / images), *fit_options.split(), "--out", model])
        commands.append(["adapt", str(data_dir / "own/day/images"), "--model", model, "--out", f"{task}.csv"])
        commands[-1] += ["--state", f"{task}_state.safetensors"]
        options = command(task, "CORRUPTION.TYPE", domain, "TEST.NUM_WORKERS", 1, *TINY_MODELS_PLUGIN)[3:]
        blocks.append({"CFG": f"{task}/tent", **dict(zip(options[::2], options[1::2], strict=True))})
    Path("sweep.yaml").write_text(json.dumps({"GRID": blocks}))
    commands.append(["sweep", "sweep.yaml"])
    program = (
        f"import sys; from tta_methods.cli import main; sys.exit(any(map(main, {json.dumps(commands)})))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path("site").resolve()), *sys.path])}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert [len(read_prediction_rows(name)) for name in ("folder.csv", "label_maps.csv")] == [3, 3]
    assert len(load_runs()) == 2


def test_adapt_accepts_input_and_output_on_different_drives(predict, data_dir, monkeypatch):
    def relpath(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", relpath)
        status = predict(data_dir / "clean")
    assert status == 0


@pytest.fixture
def slurm(command, monkeypatch):
    for name, script in {"sbatch": SBATCH, "squeue": SQUEUE, "srun": "", "submitted": ""}.items():
        Path(name).write_text(script), Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")

    def sweep(text, *options):
        Path("sweep.yaml").write_text(f"CFG: cifar10_c/tent\n{text}")
        return main(["sweep", "sweep.yaml", "--slurm", *options, *command("cifar10_c/")[3:]])

    return sweep


def test_sweep_waits_for_hidden_and_renamed_jobs_without_resubmitting(slurm, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("time.sleep", stop)
    statuses = [slurm("SAVE_DIR: [a, b]", "--sbatch", "job-name=mine") for _ in range(2)]
    scripts = Path("submitted").read_text().split()
    assert statuses == [130, 1] and len(scripts) == 2


def test_sweep_rejects_a_gpu_index_that_jobs_cannot_see(slurm, capsys):
    assert slurm("DEVICE: cuda:1") == 1 and "CUDA_VISIBLE_DEVICES" in capsys.readouterr().err
    assert not Path("submitted").read_text()
