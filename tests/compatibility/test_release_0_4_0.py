"""Every file that release 0.4.0 stored opens, and gives the predictions that 0.4.0 gave next.

Stored values are compared without their keys, so that a migration may rename a key but not drop it.
"""

import csv
import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch.testing import assert_close

from tests.compatibility.archives import TOLERANCE, assert_same_rows, extract_archive, open_archive
from tests.compatibility.upgrade_steps import upgrade_command, upgrade_settings, upgrade_value
from tta_methods import Predictor, available, create, guard, load_model
from tta_methods.cli import COMMANDS, main

with open_archive("0.4.0") as archive:
    MANIFEST = json.load(archive.extractfile("manifest.json"))
CPU = {"device": "cpu", "precision": "fp32"}
COUNTS = ("fallbacks", "images_from_source", "held_batches", "augmented_batches", "images_not_learnt")
# Keel's algorithm has changed: its files open and keep their contents, but it continues differently.
KEEL_RUNS = {"keel_fallback", "keel_class_shares", "segmenter"}
CHANGED_PREDICTIONS = {"keel_class_shares"}  # its predictions included the log prior


@pytest.fixture(scope="session")
def extracted_directory(tmp_path_factory):
    return extract_archive("0.4.0", tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def release_directory(extracted_directory, tmp_path, monkeypatch):
    """A working directory with links to the inputs. `copy_outputs` adds the files that a test changes."""
    for path in extracted_directory.iterdir():
        if path.name not in ("stopped", "finished", "check", "swept", "speed.json"):
            (tmp_path / path.name).symlink_to(path)
    (tmp_path / "released").symlink_to(extracted_directory)
    monkeypatch.chdir(tmp_path)


def copy_outputs(name):
    shutil.copytree(Path("released", name), name)


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return {key: json.loads(value) for key, value in file.metadata().items()}


def count_numbers(tree):
    """Return the multiset of the numbers in nested dictionaries and lists."""
    if isinstance(tree, dict | list):
        return sum(map(count_numbers, tree.values() if isinstance(tree, dict) else tree), Counter())
    return Counter([tree] * isinstance(tree, int | float))


def count_tensors(state):
    return Counter((t.dtype, t.shape, t.numpy().tobytes()) for t in state["tensors"].values())


def count_state_numbers(state):
    return count_numbers({key: value for key, value in state.items() if key != "tensors"})


def assert_same_predictions(actual, expected):
    assert [[a.label, a.index, a.answered_by] for a in actual] == [row[:3] for row in expected]
    assert_close([a.confidence for a in actual], [row[3] for row in expected], **TOLERANCE)


def assert_same_run(directory, released_directory):
    actual, expected = (read_json(path / "result.json") for path in (directory, released_directory))
    for key in ("settings", "guard"):
        stored = {name: value for name, value in (expected[key] or {}).items() if name != "version"}
        assert count_numbers(actual[key]) >= count_numbers(stored)
    assert count_numbers(actual) >= count_numbers([expected.get(key) for key in COUNTS])
    assert actual["mean_error"] == pytest.approx(expected["mean_error"], abs=0.1)
    arrays, tolerance = np.load(directory / "predictions.npz"), 3 if "mean_iou" in expected else 1e-3
    for key, values in np.load(released_directory / "predictions.npz").items():
        if key != "format_version" and not key.startswith("shown"):
            np.testing.assert_allclose(arrays[key], values, atol=tolerance, err_msg=key)


def list_runs(directory):
    return sorted(path.parent for path in Path(directory).glob("*/result.json"))


@pytest.mark.parametrize("name", MANIFEST["checkpoints"])
def test_checkpoint_gives_same_predictions(name):
    images = list(np.load("images.npy")[:4, :, :24])  # not square, so that the stored crop matters
    predictor = Predictor(f"{name}.safetensors", "source", guard=False, **CPU)
    assert_same_predictions(predictor(images), MANIFEST["checkpoints"][name])


@pytest.mark.parametrize("name", MANIFEST["method_states"])
def test_method_state_continues(name):
    case, images = MANIFEST["method_states"][name], torch.from_numpy(np.load("images.npy"))
    images, model = images.permute(0, 3, 1, 2) / 255, load_model(f"{case['model']}.safetensors")
    source = [(image, index % 10) for index, image in enumerate(images[-20:])]
    settings = upgrade_settings(case["method"], case["settings"])
    settings |= {"feature_alignment": False} if case["method"] == "keel" else {}
    method = create(case["method"], model, source=source, **CPU, **settings)
    if case["guard"] is not None:
        method = guard(method, model, **upgrade_settings("guard", case["guard"]))
    stored = torch.load(f"states/{name}.pt")

    method.load_state(stored)

    stored["tensors"].pop("batches", None)  # Keel's batch counter has no successor
    assert count_tensors(method.copy_state()) >= count_tensors(stored)
    assert count_state_numbers(method.copy_state()) >= count_numbers(stored.get("guard"))
    batches = images.split(case["batch_size"])[case["start"] : case["stop"]]
    logits = torch.cat([method(batch) for batch in batches])
    logits = logits[..., ::8, ::8] if logits.ndim == 4 else logits
    expected = torch.load(f"states/{name}.logits.pt")
    if case["method"] == "keel":  # only the first batch precedes an update
        assert logits.shape == expected.shape and logits.isfinite().all()
        if name not in CHANGED_PREDICTIONS:
            assert_close(logits[: case["batch_size"]], expected[: case["batch_size"]], **TOLERANCE)
        return
    assert_close(logits, expected, **TOLERANCE)
    assert count_state_numbers(method.copy_state()) >= count_numbers(case["final_guard_state"])


def test_guard_state_keeps_cooldown_end():
    """With a limit that raises no new alarm, the source model predicts until the stored cooldown ends."""
    stored, model = torch.load("states/keel_fallback.pt"), load_model("vit.safetensors")
    remaining = stored["guard"]["_trusted_from"] - stored["guard"]["images_seen"]
    method = guard(create("keel", model, lr=0, **CPU), model, disagreement=1.0)
    method.load_state(stored)
    batches = (torch.from_numpy(np.load("images.npy")).permute(0, 3, 1, 2) / 255).split(8)
    assert remaining == 80
    for batch in batches[: remaining // 8]:
        assert method.is_falling_back
        method(batch)
    assert not method.is_falling_back


@pytest.mark.parametrize("name", MANIFEST["predictor_states"])
def test_predictor_state_continues(name):
    case = MANIFEST["predictor_states"][name]
    path = shutil.copy(f"states/predictor_{name}.safetensors", "state.safetensors")
    stored = read_metadata(path)["tta_methods_run"]["state"]["guard"]
    settings = upgrade_settings(case["method"], case["settings"])

    with Predictor(f"{case['model']}.safetensors", state=path, **CPU, **settings) as predictor:
        assert predictor.status().is_falling_back == (name == "keel_fallback")
        predictor.save()
        assert count_numbers(read_metadata(path)) >= count_numbers(stored)
        images = list(np.load("images.npy")[case["start"] :][: len(case["answers"])])
        predictions = predictor(images)
        assert len(predictions) == len(case["answers"])
        if name not in CHANGED_PREDICTIONS | {"keel_cnn", "segmenter"}:  # feature alignment; another rate
            assert_same_predictions(predictions, case["answers"])


@pytest.mark.parametrize("name", MANIFEST["adapts"])
def test_adapt_state_continues(name, capsys):
    copy_outputs("stopped")
    expected = read_rows(f"released/finished/{name}.csv")
    remaining = len(expected) - len(read_rows(f"stopped/{name}.csv"))
    assert main(upgrade_command(f"{MANIFEST['adapts'][name]} --out stopped/{name}.csv")) == 0
    assert re.search(rf"\b{remaining} predictions", capsys.readouterr().err)
    actual = read_rows(f"stopped/{name}.csv")
    compared_count = len(expected) - remaining * (name in CHANGED_PREDICTIONS)
    assert len(actual) == len(expected)
    assert_same_rows(actual[:compared_count], expected[:compared_count])


@pytest.mark.parametrize("name", sorted(KEEL_RUNS))
def test_stopped_keel_run_is_kept_and_its_config_starts_again(name):
    copy_outputs(f"stopped/{name}")
    (directory,) = Path("stopped", name).iterdir()
    files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    assert main(["run", "--cfg", str(directory / "config.yaml")]) == 0
    (result,) = (read_json(run / "result.json") for run in list_runs(f"stopped/{name}"))
    assert result["method_version"] == 3 and result["settings"]["input_alignment_strength"] > 0
    assert {path: path.read_bytes() for path in files} == files
    assert main(["leaderboard", f"stopped/{name}", f"released/finished/{name}"]) == 0


@pytest.mark.parametrize("name", sorted(set(MANIFEST["stopped_runs"]) - KEEL_RUNS))
@pytest.mark.parametrize("started_from", ["command", "config"])
def test_stopped_run_continues(name, started_from, capsys):
    copy_outputs(f"stopped/{name}")
    (directory,) = Path("stopped", name).iterdir()
    logged = (directory / "values.jsonl").read_text().splitlines()[1:]
    commands = {
        "command": f"{MANIFEST['runs'][name]} SAVE_DIR stopped/{name}",
        "config": f"run --cfg {directory / 'config.yaml'}",
    }
    assert main(upgrade_command(commands[started_from])) == 0
    assert "Resuming" in capsys.readouterr().err
    assert list_runs(f"stopped/{name}") == [directory]
    assert_same_run(directory, *list_runs(f"released/finished/{name}"))
    assert (directory / "values.jsonl").read_text().splitlines()[1:][: len(logged)] == logged


@pytest.mark.parametrize("name", sorted(MANIFEST["runs"].keys() - KEEL_RUNS))
def test_config_repeats_run_and_ranks_as_same_entry(name):
    """An old result and its repetition have one protocol and one set of choices, so they share a row."""
    copy_outputs(f"finished/{name}")
    released = list_runs(f"finished/{name}")
    assert main(["run", "--cfg", str(released[-1] / "config.yaml"), "SAVE_DIR", "repeated"]) == 0
    for directories in zip(list_runs("repeated"), released, strict=True):
        assert_same_run(*directories)
    assert main(["leaderboard", "repeated", f"finished/{name}"]) == 0
    assert len(read_rows("repeated/ranking.csv")) == len(released)


@pytest.mark.usefixtures("skip_rendering")
def test_report_draws_predictions_analyses_samples_and_logged_values():
    for name in ("beside", "analysis"):
        shutil.copytree(f"released/finished/{name}", "output", dirs_exist_ok=True)
    assert main(["report", "output"]) == 0
    figures = {path.stem.split("-", 3)[3] for path in Path("output/figures").glob("*.png")}
    assert figures >= {"stream", "calibration", "divergence", "activations-1"}, figures


@pytest.mark.skipif(sys.platform != "linux", reason="the stored paths start with /proc/self/cwd")
def test_sweep_and_tune_skip_finished_runs():
    copy_outputs("swept")
    results = set(Path("swept").rglob("result.json"))
    assert main(["sweep", "swept/tuned/sweep.yaml"]) == 0
    assert main(upgrade_command(MANIFEST["tune"])) == 0
    assert main(["sweep", "swept/tuned/sweep.yaml"]) == 0
    assert set(Path("swept").rglob("result.json")) == results


def test_tuned_config_runs_and_keeps_search_record():
    directories = ["DATA_DIR", ".", "MODEL.CKPT_PATH", "cnn.safetensors", "CACHE_DIR", "cache"]
    assert main(["run", "--cfg", "released/swept/tuned/norm.yaml", *directories, "SAVE_DIR", "output"]) == 0
    (directory,), (released,) = list_runs("output"), Path("released/swept").glob("norm_*")
    assert_same_run(directory, released)
    actual, expected = (read_json(path / "result.json")["search"] for path in (directory, released))
    assert count_numbers(actual) == count_numbers(expected) and len(actual["trials"]) >= 3


@pytest.mark.usefixtures("skip_rendering")
def test_check_reuses_output_directory_and_keeps_labels():
    copy_outputs("check")
    names = [row["image"] for row in read_rows("check/to_label.csv")]
    Path("check/to_label.csv").write_text("image,class\n" + "".join(f"{name},dog\n" for name in names))
    assert main(upgrade_command(f"{MANIFEST['check']} --labels check/to_label.csv")) == 0
    labels = {row["image"]: row["class"] for row in read_rows("check/to_label.csv")}
    assert labels.items() >= dict.fromkeys(names, "dog").items()
    actual, expected = read_json("check/check.json"), read_json("released/check/check.json")
    assert actual["labels"] == len(names)
    changed = [candidate["changed"] for candidate in expected["candidates"] if "keel" not in str(candidate)]
    assert count_numbers(actual) >= count_numbers(changed)
    assert actual["format_version"] > expected["format_version"] or actual.keys() >= expected.keys()


def test_speed_file_keeps_rows(monkeypatch):
    monkeypatch.setattr("tta_methods.benchmark.speed.measure.measure_matmul_throughput", lambda *_: 1e15)
    (stored,) = read_json(shutil.copy("released/speed.json", "speed.json"))["speed_rows"]
    assert main(upgrade_command(MANIFEST["speed"])) == 0
    assert count_numbers(read_json("speed.json")["speed_rows"][0]) >= count_numbers(stored)


def test_onnx_metadata_keeps_keys_and_values():
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    Predictor("vit.safetensors", "source", **CPU).export("new.onnx")
    actual, expected = (
        {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
        for path in ("new.onnx", "vit.onnx")
    )
    if actual.pop("format_version") > expected.pop("format_version"):
        expected["crop_mode"] = upgrade_value("crop_mode", expected["crop_mode"])
    assert actual.items() >= expected.items()


def test_leaderboard_keeps_every_citation():
    """Citations come from docstrings or class attributes, which an edit can break without an error."""
    result = read_json(*Path("released/finished/kept_classes").glob("*/result.json"))
    for name in available():
        Path("output", name).mkdir(parents=True)
        Path(f"output/{name}/result.json").write_text(json.dumps(result | {"method": name}))
    assert main(["leaderboard", "output"]) == 0
    actual, expected = (
        set(Path(path).read_text("utf-8").strip().split("\n\n"))
        for path in ("output/ranking.bib", "references.bib")
    )
    assert actual >= expected and len(expected) > 20


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_command(command, capsys):
    """The descriptions are module docstrings."""
    assert main([]) == 0
    assert re.search(rf"^ +{command}\s+[A-Z]", capsys.readouterr().out, re.MULTILINE)


def test_onnx_export_opens_as_a_model():
    pytest.importorskip("onnxruntime")
    stored, expected = (Predictor(path, "source", **CPU) for path in ("vit.onnx", "vit.safetensors"))
    assert stored.classes == expected.classes
    for name in ("image_size", "interpolation", "crop_mode", "crop_pct", "mean", "std"):
        assert getattr(stored.metadata, name) == pytest.approx(getattr(expected.metadata, name))
    assert stored.method(torch.rand(3, 3, *stored.metadata.image_size)).shape == (3, len(expected.classes))
