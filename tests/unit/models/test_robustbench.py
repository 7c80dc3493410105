"""`.ci/run` runs this file a second time, in an environment with the extra."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import tta_methods
from tests.helpers.commands import load_runs
from tests.helpers.images import make_noise, write_image
from tta_methods import create
from tta_methods.benchmark.experiment import Experiment
from tta_methods.config.loader import load_config
from tta_methods.contract import make_random_batches
from tta_methods.data.classes import load_imagenet_wnids
from tta_methods.data.datasets.imagenet_c import load_robustbench_image_names
from tta_methods.models.loaders.robustbench_models import _import_utils, is_zoo_name, load_zoo_model

IS_INSTALLED = find_spec("robustbench") is not None
NAME = "Hendrycks2020AugMix_WRN"
OPTIONS = ("MODEL.ARCH", NAME, "MODEL.CKPT_PATH", "", "CORRUPTION.TYPE", "fog", "PRECISION", "fp32")


@pytest.mark.skipif(IS_INSTALLED, reason="robustbench is installed")
def test_robustbench_loader_names_missing_extra(bench, capsys):
    assert bench("cifar10_c/source", *OPTIONS) == 1
    assert 'pip install ".[robustbench]"' in capsys.readouterr().err


@pytest.mark.skipif(not IS_INSTALLED, reason="needs the robustbench extra")
def test_robustbench_loader_runs_cached_model(bench, data_dir, capsys):
    utils = _import_utils(NAME)
    network = utils.all_models[utils.BenchmarkDataset("cifar10")][utils.ThreatModel.corruptions][NAME][
        "model"
    ]()
    path = Path(f"ckpt/cifar10/corruptions/{NAME}.pt")
    path.parent.mkdir(parents=True)
    path.write_text("<html>Quota exceeded</html>")
    assert bench("cifar10_c/source", *OPTIONS) == 1
    assert f"{path} does not load: it is a web page" in capsys.readouterr().err

    torch.save(network.state_dict(), path)
    assert bench("cifar10_c/tent", *OPTIONS, "TEST.WITH_SOURCE", True) == 0
    images = torch.tensor(np.load(data_dir / "CIFAR-10-C/fog.npy")[16:]).permute(0, 3, 1, 2) / 255
    expected = network.eval()(images).softmax(1).amax(1).tolist()
    assert load_runs()[0][2]["confidences"][0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.skipif(not IS_INSTALLED, reason="needs the robustbench extra")
def test_robustbench_loader_deletes_invalid_download(bench, monkeypatch, capsys):
    monkeypatch.setattr(
        _import_utils(NAME), "download_gdrive_new", lambda _, path: Path(path).write_text("<html>")
    )
    assert bench("cifar10_c/source", *OPTIONS) == 1
    assert "it is a web page" in capsys.readouterr().err
    assert not list(Path("ckpt").rglob("*.pt"))


@pytest.mark.skipif(not IS_INSTALLED, reason="needs the robustbench extra")
@pytest.mark.parametrize("dataset", ["cifar10", "cifar100", "imagenet"])
def test_datasets_match_robustbench_tensors(dataset, command, tmp_path):
    _import_utils(NAME)
    from robustbench import data

    root = tmp_path / "published"
    if dataset == "imagenet":  # RobustBench indexes classes by the directories that exist
        for wnid in load_imagenet_wnids():
            (root / "ImageNet-C/fog/3" / wnid).mkdir(parents=True)
        for seed, name in enumerate(load_robustbench_image_names()[:6]):
            write_image(root / "ImageNet-C/fog/3" / name, seed)
    else:  # RobustBench assumes 10,000 rows per severity
        (directory := root / f"CIFAR-{dataset[5:]}-C").mkdir(parents=True)
        np.save(directory / "labels.npy", np.tile(make_noise(0, 10_000) % 10, 5))
        rows = np.lib.format.open_memmap(directory / "fog.npy", "w+", np.uint8, (50_000, 32, 32, 3))
        rows[19_990:20_010] = make_noise(1, 20, 32, 32, 3)
        rows.flush()
    images, labels = getattr(data, f"load_{dataset}c")(6, 3, root, False, ["fog"])

    keys = ("DATA_DIR", root, "CORRUPTION.TYPE", "fog", "CORRUPTION.SEVERITY", 3, "CORRUPTION.NUM_EX", 6)
    _, _, name, *overrides = command(f"{dataset}_c/source", *keys)
    experiment = Experiment(load_config(name, overrides))
    assert torch.equal(torch.cat(list(experiment.stream.load_images(torch.device("cpu"), 0))), images)
    assert experiment.stream.segment_samples[0].get_targets().tolist() == labels.tolist()


@pytest.mark.skipif(not IS_INSTALLED, reason="needs the robustbench extra")
@pytest.mark.parametrize(
    ("dataset", "name"),
    [("cifar10", "Standard"), ("cifar100", "hendrycks2020augmix_resnext"), ("imagenet", "Standard_R50")],
)
def test_load_zoo_model_loads_and_adapts_paper_models(dataset, name, tmp_path, monkeypatch):
    utils = _import_utils(name)
    zoo = utils.all_models[utils.BenchmarkDataset(dataset)][utils.ThreatModel.corruptions]
    (canonical_name,) = [zoo_name for zoo_name in zoo if zoo_name.lower() == name.lower()]
    if dataset == "imagenet":  # this model uses torchvision's weights
        monkeypatch.setattr(
            torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: resnet.state_dict()
        )
        resnet = torchvision.models.resnet50()
    network = zoo[canonical_name]["model"]().eval()
    (directory := tmp_path / dataset / "corruptions").mkdir(parents=True)
    torch.save(network.state_dict(), directory / f"{canonical_name}.pt")

    model, (images,) = load_zoo_model(name, dataset, tmp_path), make_random_batches(2)
    assert is_zoo_name(name)
    torch.testing.assert_close(
        create("source", model, precision="fp32", device="cpu")(images), network(images)
    )
    assert create("tent", model)(images).isfinite().all()


LOAD_BOTH_MODELS = f"""
from pathlib import Path
import torch
from tta_methods.models.loader_registry import create_model
from tta_methods.models.loaders.robustbench_models import load_zoo_model
torch.save(create_model("test_vit.r160_in1k", pretrained=True).state_dict(), "timm.pt")
torch.save(load_zoo_model("{NAME}", "cifar10", Path("ckpt")).state_dict(), "robustbench.pt")
"""


@pytest.mark.skipif(not IS_INSTALLED, reason="needs the robustbench extra")
@pytest.mark.parametrize("first_import", ["timm", "tta_methods"])
def test_zoo_and_timm_models_load_by_name_in_one_process(first_import, tmp_path):
    """Each loads from its library's cache. A new process is needed, because the import order matters."""
    utils = _import_utils(NAME)
    zoo = utils.all_models[utils.BenchmarkDataset("cifar10")][utils.ThreatModel.corruptions]
    expected = {
        "robustbench": zoo[NAME]["model"]().state_dict(),
        "timm": timm.create_model("test_vit").state_dict(),
    }
    repository, revision = tmp_path / "hub/models--timm--test_vit.r160_in1k", "0" * 40
    for directory in (
        repository / "refs",
        repository / "snapshots" / revision,
        tmp_path / "ckpt/cifar10/corruptions",
    ):
        directory.mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    save_file(expected["timm"], repository / "snapshots" / revision / "model.safetensors")
    torch.save(expected["robustbench"], tmp_path / f"ckpt/cifar10/corruptions/{NAME}.pt")

    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = str(Path(tta_methods.__file__).parents[1])
    command = [sys.executable, "-c", f"import {first_import}{LOAD_BOTH_MODELS}"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for library, state_dict in expected.items():
        torch.testing.assert_close(torch.load(tmp_path / f"{library}.pt"), state_dict)
