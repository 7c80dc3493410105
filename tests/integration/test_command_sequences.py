"""Property test: no sequence of commands over shared paths changes an input or a foreign file."""

import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.helpers.commands import TINY_MODELS_PLUGIN
from tests.helpers.images import make_image, write_image
from tta_methods import InputError, Predictor
from tta_methods.cli import main

MODEL = "model.safetensors"
NEW_FILES = ["a.safetensors", "b.safetensors", "c.safetensors"]
PROTECTED_FILES = [MODEL, "symlink.safetensors", "hard_link.safetensors", "foreign.safetensors"]
FOREIGN_TEXT_FILES = ["notes.csv", "foreign/check.json", "foreign/tuned/sweep.yaml"]
SWEEP = "BENCHMARK: folder\nCFG: source\nCORRUPTION.TYPE: [fog]\nTUNING: {CORRUPTION.TYPE: [snow]}"


def create_protected_files(checkpoint):
    shutil.copy(checkpoint, MODEL)
    Path("symlink.safetensors").symlink_to(MODEL)
    os.link(MODEL, "hard_link.safetensors")
    safetensors.torch.save_file({"weight": torch.ones(1)}, "foreign.safetensors")
    Path("sweep.yaml").write_text(SWEEP)
    for path in map(Path, FOREIGN_TEXT_FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("foreign\n")
    for index in range(4):
        write_image(Path("images", ("airplane", "bird")[index % 2], f"{index}.png"), index)
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_operation(name, generator):
    """Run one operation on random paths, and return whether it succeeded."""
    path = generator.choice(generator.choice([NEW_FILES, NEW_FILES, PROTECTED_FILES]))
    directory = generator.choice(["shared", "shared", "foreign"])
    csv_path = generator.choice([f"{Path(path).stem}.csv"] * 3 + ["notes.csv", path])
    if name in ("save", "export"):
        try:
            predictor = Predictor(MODEL, precision="fp32", device="cpu")
            predictor(make_image(0))
            getattr(predictor, name)(path)
        except InputError:
            return False
        return True
    keys = "PRECISION fp32 TEST.NUM_WORKERS 0"
    tuning_keys = f"DATA_DIR images CACHE_DIR cache MODEL.CKPT_PATH {MODEL}"
    commands = {
        "fit": f"images --arch two_block_vit --weights {MODEL} --epochs 1 --overwrite --out {path}",
        "adapt": f"images --model {MODEL} --state {path} --out {csv_path} {keys}",
        "check": f"images --model {MODEL} --methods keel --out {directory} {keys}",
        "tune": f"sweep.yaml {tuning_keys} SAVE_DIR {directory} {keys}",
    }
    return main([name, *commands[name].split(), *(TINY_MODELS_PLUGIN if name == "tune" else ())]) == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.usefixtures("skip_rendering")
def test_command_sequences_preserve_inputs_and_foreign_files(seed, checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tta_methods.config.schema.DEFAULT_WORKERS", 0)
    generator, expected = random.Random(seed), create_protected_files(checkpoints["folder"])
    operations = ["fit", "adapt", "save", "export"] * 5 + ["check", "tune"] * 2
    generator.shuffle(operations)
    outcomes = Counter()
    for name in operations:
        outcomes[name, run_operation(name, generator)] += 1
        assert {path: path.read_bytes() for path in expected} == expected, name
        if generator.random() < 0.5:  # Free a path, so that another kind of output can take it.
            Path(generator.choice(NEW_FILES)).unlink(missing_ok=True)
    assert Path("symlink.safetensors").is_symlink()
    # The sequence must contain both writes and refusals, of at least three operations each.
    assert 3 <= sum(succeeded for _, succeeded in outcomes) <= len(outcomes) - 3, outcomes
