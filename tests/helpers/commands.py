"""Arguments for commands, and readers of the files that they write."""

import csv
import json
import re
import resource
import shlex
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.helpers import tiny_models
from tests.helpers.paths import REPOSITORY_ROOT

TINY_MODELS_PLUGIN = ("PLUGINS", tiny_models.__file__)  # for a job in a process of its own
TINY_FIT = ("MODEL.ARCH", "test_vit", "MODEL.IMAGE_SIZE", 32, "FIT.PRETRAINED", False, "FIT.EPOCHS", 1)


def load_runs():
    """Folder, result and predictions of each run so far, oldest first."""
    files = sorted(Path("output").glob("*/result.json"), key=lambda file: file.stat().st_mtime_ns)
    return [(f.parent, json.loads(f.read_text()), dict(np.load(f.parent / "predictions.npz"))) for f in files]


def read_leaderboard():
    return list(csv.DictReader(Path("output/leaderboard.csv").read_text().splitlines()))


def read_code_blocks(page):
    """The language and the text of each code block."""
    return re.findall(r"```(\w*)\n(.*?)```", (REPOSITORY_ROOT / page).read_text("utf-8"), re.DOTALL)


def parse_commands(text):
    """Return the arguments of each `tta-bench` command in `text`."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [arguments[1:] for arguments in lines if arguments[:1] == ["tta-bench"]]


@contextmanager
def simulate_full_disk(largest_file):
    """Writing fails as it does on a full disk: partway, with an error that names no file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_prediction_rows(name="predictions.csv"):
    with Path(name).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))
