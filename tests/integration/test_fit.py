import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import cifar

from tests.helpers.images import make_noise
from tta_methods import load_model
from tta_methods.cli import main
from tta_methods.config import schema
from tta_methods.data.classes import CIFAR10
from tta_methods.data.images import ImageFiles

TINY_OPTIONS = ["--image-size", "32", "--from-scratch", "--out", "fitted.safetensors", "--device", "cpu"]


@pytest.fixture
def color_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(schema, "DEFAULT_WORKERS", 0)
    for channel, name in enumerate(["red", "green", "blue"]):
        for index in range(14):
            directory = Path("train" if index < 11 else "val", name)
            directory.mkdir(parents=True, exist_ok=True)
            pixels = make_noise(index, 32, 32, 3) // 2
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(directory / f"{index}.png")


@pytest.mark.parametrize("architecture", ["test_vit", "test_resnet"])
def test_fit_learns_and_checkpoint_runs(architecture, color_dataset, bench, capsys):
    options = ["--arch", architecture, "--epochs", "10", "--batch-size", "8", "--lr", "2e-3"]
    assert main(["fit", "train", "--val", "val", *options, *TINY_OPTIONS]) == 0
    assert "Clean error on 9 held-out images: 0.00 %" in capsys.readouterr().out
    assert load_model("fitted.safetensors").tta_metadata.classes == ["blue", "green", "red"]

    Path("val/blue").rename("val/.hidden")  # with a class absent, class indices would shift
    options = ("DATA_DIR", "val", "MODEL.CKPT_PATH", "fitted.safetensors", "CORRUPTION.TYPE", "pixelate")
    assert bench("folder/source", *options, "CORRUPTION.SEVERITY", 1) == 0
    assert json.loads(next(Path("output").glob("*/result.json")).read_text())["mean_error"] == 0


def test_fit_is_deterministic_and_requires_overwrite(color_dataset, capsys):
    command = ["fit", "train", "--arch", "test_vit", "--epochs", "1", *TINY_OPTIONS]
    assert main(command) == 0
    first = load_model("fitted.safetensors").state_dict()
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0
    torch.testing.assert_close(load_model("fitted.safetensors").state_dict(), first, rtol=0, atol=0)


def test_fit_pixel_cache_skips_decoding_and_preserves_weights(color_dataset, monkeypatch):
    reads, weights, read = [], [], ImageFiles.read
    monkeypatch.setattr(ImageFiles, "read", lambda *arguments: reads.append(1) or read(*arguments))
    counts, command = (
        [],
        ["fit", "train", "--arch", "test_vit", "--epochs", "3", "--batch-size", "8", "--overwrite"],
    )
    for limit in (33 * 3 * 32**2, 33 * 3 * 32**2 - 1):
        monkeypatch.setattr("tta_methods.training.clean.MAX_PIXEL_CACHE_BYTES", limit)
        reads.clear()
        assert main([*command, *TINY_OPTIONS]) == 0
        counts.append(len(reads))
        weights.append(load_model("fitted.safetensors").state_dict())
    assert counts == [33, 4 * 33]  # three epochs, and one pass for the source statistics
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_fit_rejects_directory_of_splits(color_dataset, capsys):
    assert main(["fit", ".", "--arch", "test_vit", *TINY_OPTIONS]) == 1
    assert "train, val look like splits" in capsys.readouterr().err


def test_fit_names_corrupt_image(color_dataset, monkeypatch, capsys):
    monkeypatch.setattr(schema, "DEFAULT_WORKERS", 2)
    Path("train/red/3.png").write_bytes(b"")
    assert main(["fit", "train", "--arch", "test_vit", *TINY_OPTIONS]) == 1
    stderr = capsys.readouterr().err
    assert "3.png" in stderr and "Traceback" not in stderr


def test_fit_reads_cifar_from_torchvision_layout(color_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "DEFAULT_CACHE", tmp_path)
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    (directory / "batches.meta").write_bytes(pickle.dumps({"label_names": CIFAR10}))
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        (directory / name).write_bytes(
            pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0, 9]})
        )
    assert main(["fit", "cifar10", "--arch", "test_vit", "--epochs", "1", *TINY_OPTIONS]) == 0
    assert load_model("fitted.safetensors").tta_metadata.classes == CIFAR10
