"""Regression tests for failure modes that users of other harnesses have reported."""

import gc
import json
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers.commands import load_runs, read_leaderboard
from tests.helpers.images import make_noise
from tests.helpers.paths import COMPATIBILITY_DIRECTORY
from tests.helpers.tiny_models import FAST_SETTINGS
from tta_methods import contract, create
from tta_methods.benchmark.experiment import Experiment
from tta_methods.benchmark.preprocessing import Preprocessing
from tta_methods.config.loader import load_config
from tta_methods.data.classes import load_imagenet_wnids
from tta_methods.data.decoding import read_image
from tta_methods.metrics import has_collapsed
from tta_methods.models.loader_registry import create_model, get_model_metadata

FOG = ("CORRUPTION.TYPE", "fog")


def write_state_dict(architecture, classes=10, side=32):
    weights = create_model(architecture, [side, side], num_classes=classes).state_dict()
    torch.save({f"module.{name}": tensor for name, tensor in weights.items()}, "bare.pt")
    return "MODEL.ARCH", architecture, "MODEL.CKPT_PATH", "bare.pt", "MODEL.IMAGE_SIZE", side


def write_cifar_tree(count):
    (directory := Path("CIFAR-10-C")).mkdir(exist_ok=True)
    np.save(directory / "labels.npy", np.tile(np.arange(count) % 10, 5))
    np.save(directory / "fog.npy", make_noise(0, 5 * count, 32, 32, 3))
    return "DATA_DIR", ".", *FOG


def test_normalization_follows_the_weights(bench):
    for architecture in ("resnet10t", "test_vit"):
        assert bench("cifar10_c/source", *FOG, *write_state_dict(architecture)) == 0
    means = [result["protocol"]["preprocessing"]["mean"] for _, result, _ in load_runs()]
    assert means == [[0.485, 0.456, 0.406], [0.5, 0.5, 0.5]]


def test_run_logs_and_records_the_resolved_tag(bench, capsys):
    assert bench("cifar10_c/source", *FOG, *write_state_dict("test_vit")) == 0
    assert "on test_vit.r160_in1k" in capsys.readouterr().err
    assert load_runs()[0][1]["protocol"]["model"] == read_leaderboard()[0]["model"] == "test_vit.r160_in1k"


@pytest.mark.parametrize(("kind", "unchanged"), [("auto", True), ("paper", False)])
def test_preprocessing_resizes_a_matching_image_only_on_request(kind, unchanged):
    cfg = load_config("imagenet_c/source", ["MODEL.PREPROCESSING", kind])
    preprocessing = Preprocessing.from_config(cfg, get_model_metadata(create_model("test_vit", [224, 224])))
    pixels = make_noise(0, 224, 224, 3)
    images = preprocessing.apply_on_device(
        torch.tensor(np.array([preprocessing.apply_on_host(Image.fromarray(pixels))]))
    )
    assert torch.equal(images[0], torch.tensor(pixels).permute(2, 0, 1) / 255) == unchanged


def test_run_strips_a_key_prefix_and_rejects_a_wrong_checkpoint(bench, capsys):
    assert bench("cifar10_c/source", *FOG, *write_state_dict("test_vit")) == 0
    for keys, message in (
        (("MODEL.CKPT_PATH", "gone.pt"), "No checkpoint at"),
        (("MODEL.ARCH", "test_vit2"), "unexpected: cls_token"),
        (("MODEL.ARCH", "test_resnet"), "has no fc.weight"),
    ):
        assert bench("cifar10_c/source", *FOG, *write_state_dict("test_vit"), *keys) == 1
        assert message in capsys.readouterr().err
    assert bench("cifar10_c/source", *FOG, *write_state_dict("test_vit", classes=100)) == 1
    assert "100 unnamed classes, but the data has 10" in capsys.readouterr().err


def test_run_identifies_a_web_page_saved_as_a_checkpoint(bench, capsys):
    Path("model.pt").write_text("\n<!DOCTYPE html><html>Google Drive can't scan this file</html>")
    assert bench("cifar10_c/source", "MODEL.CKPT_PATH", "model.pt") == 1
    assert "model.pt is not a valid weight file: it is a web page" in capsys.readouterr().err


def test_run_rejects_more_examples_than_the_subset_has(bench, capsys):
    assert bench("imagenet_c/source", "CORRUPTION.SUBSET", "robustbench", "CORRUPTION.NUM_EX", 50_000) == 1
    assert "need 50000 images, but the RobustBench list" in capsys.readouterr().err


def test_imagenet_labels_come_from_the_wnid(bench):
    assert bench("imagenet_c/source", *FOG) == 0
    assert [load_imagenet_wnids()[label] for label in load_runs()[0][2]["labels"]] == [
        "n09468604",
        "n02823750",
        "n09472597",
    ]


def test_leaderboard_ranks_protocols_separately(bench):
    for keys in ((), ("CORRUPTION.SEVERITY", 4), ("CORRUPTION.NUM_EX", 2), ("SETTING", "correlated")):
        assert bench("cifar10_c/source", *FOG, *keys) == 0
    assert [row["rank"] for row in read_leaderboard()] == ["1"] * 4


@pytest.mark.parametrize("name", ["midea", "adma", "cotta"])
def test_reset_equals_a_fresh_method(name, model):
    make_method = partial(create, name, model, lr=0.01, device="cpu", **FAST_SETTINGS.get(name, {}))
    contract.check_reset(make_method, contract.record_reference(make_method))


def test_run_reports_collapse_and_skipped_updates(bench):
    keys = (*write_cifar_tree(60), "TEST.BATCH_SIZE", 4)
    assert bench("cifar10_c/tent", *keys, "OPTIM.LR", 10) == 0
    assert bench("cifar10_c/midea", *keys, "OPTIM.LR", 1e30) == 0
    (tent_directory, tent, _), (midea_directory, midea, _) = load_runs()
    assert tent["segments"][0]["collapsed"] and "collapsed" in (tent_directory / "log.txt").read_text()
    assert f"{midea['skipped_batches']} updates were not finite" in (midea_directory / "log.txt").read_text()
    marks = {row["method"]: row["marks"] for row in read_leaderboard()}
    assert marks["tent"] == "modified: lr 10; collapsed" and "of 15 updates skipped" in marks["midea"]


@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
def test_has_collapsed_has_no_false_positives(classes):
    generator = np.random.default_rng(classes)
    labels, predictions = generator.integers(0, classes, (2, 2000))
    assert not has_collapsed(predictions, labels)
    assert not has_collapsed(np.sort(labels), np.sort(labels))
    assert not has_collapsed(np.zeros(2000), np.zeros(2000))
    assert has_collapsed(np.where(np.arange(2000) < 1500, labels, 1), labels)


@pytest.mark.parametrize("name", ["sar", "eata", "roid"])
def test_filtering_methods_stay_finite_on_single_images_and_empty_selections(name, model):
    method = create(name, model, **({} if name == "roid" else {"entropy_margin": 0}))
    assert all(method(images).isfinite().all() for images in contract.make_random_batches(1, 1, 4))
    assert method.skipped_batches == 0 and all(p.isfinite().all() for p in method.parameters())


def test_run_rejects_rmt_without_source_data_first(bench, capsys):
    assert bench("cifar10_c/rmt", "SOURCE.DATA_DIR", "", "DATA_DIR", "nowhere", "MODEL.CKPT_PATH", "") == 1
    assert "Set SOURCE.DATA_DIR" in capsys.readouterr().err


@pytest.fixture
def default_gc_threshold():
    """Collect cycles as often as a user's process does: `np.load` leaves some at each call."""
    thresholds = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*thresholds)


def test_stream_memory_is_independent_of_its_length(command, default_gc_threshold):
    peaks = []
    for count in (64, 640):
        _, _, name, *overrides = command(
            "cifar10_c/source", *write_cifar_tree(count), *write_state_dict("test_vit", side=64)
        )
        stream = Experiment(load_config(name, overrides)).stream
        tracemalloc.start()
        largest = max(
            images.untyped_storage().nbytes() for images in stream.load_images(torch.device("cpu"), 0)
        )
        peaks.append(largest + tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_read_image_rejects_an_oversized_header(tmp_path):
    Image.new("1", (20_000, 9_000)).save(tmp_path / "huge.png")
    with pytest.raises(ValueError, match=r"huge\.png.*exceeds limit of 178956970 pixels"):
        read_image(tmp_path / "huge.png")


def test_leaderboard_ranks_a_result_of_release_0_1_0(bench):
    Path("output/old").mkdir(parents=True)
    stored = (COMPATIBILITY_DIRECTORY / "0.1.0-result.json").read_text()
    Path("output/old/result.json").write_text(stored)
    assert bench("cifar10_c/source", *FOG) == 0
    (row,) = [row for row in read_leaderboard() if row["run"] == "old"]
    assert float(row["mean"]) == pytest.approx(json.loads(stored)["mean_error"], abs=1e-4)
