"""Time Keel, MiDEA and ADMA on a GPU, run every CUDA test, and then time the other methods.

`python -m tests.on_gpu` stops after eight and a half minutes. The same command resumes from there.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

NO_TESTS_COLLECTED = 5  # pytest's status when it finds no test
GRACE_SECONDS = 15


def run_module(arguments, deadline, **environment):
    """The exit status, or None if the time ran out."""
    if time.monotonic() >= deadline:
        return None
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments], env=os.environ | environment, process_group=0
    )
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, number)
                try:
                    process.wait(GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument("--out", type=Path, default=Path("output/gpu"), help="delete it to start again")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        return "This needs a CUDA GPU, and torch finds none."
    arguments.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * arguments.minutes
    speed = ["tta_methods.cli", "speed", "--seconds", "0.5", "--out", str(arguments.out / "speed.json")]
    stages = {
        "Keel's, MiDEA's and ADMA's speed": [*speed, "--method", "keel,midea,adma"],
        "The CUDA tests": ["pytest", "-m", "cuda", "--tb=short"],
        "All other speeds": [*speed, "--all"],
    }
    passed = str(arguments.out / "passed.txt")
    statuses = {name: run_module(command, deadline, PASSED_TESTS=passed) for name, command in stages.items()}
    outcomes = {0: "done", NO_TESTS_COLLECTED: "done", None: "unfinished; repeat this command"}
    for name, status in statuses.items():
        print(f"{name}: {outcomes.get(status, 'failed')}.")
    return int(any(status not in outcomes for status in statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
