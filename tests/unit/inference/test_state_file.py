import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from filelock import FileLock

from tests.helpers.commands import read_prediction_rows, simulate_full_disk
from tests.helpers.images import make_image, write_image
from tta_methods import InputError, Predictor
from tta_methods.cli import main
from tta_methods.io.files import TEMPORARY_PREFIX, hash_values
from tta_methods.io.tensor_files import read_tensors

CPU = {"precision": "fp32", "device": "cpu"}
IMAGES = [make_image(seed) for seed in range(16)]
STATE = Path("state.safetensors")


@pytest.fixture
def model_path(balanced_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(8):
        write_image(Path(f"in/{index}.png"), index)
    return Path(shutil.copy(balanced_checkpoint, "model.safetensors"))


def run_adapt(*arguments):
    fixed = ["adapt", "in", "--model", "model.safetensors", "--state", str(STATE)]
    return main([*fixed, *arguments, "PRECISION", "fp32", "TEST.NUM_WORKERS", "0"])


def assert_equal_states(first_path, second_path):
    first, second = (safetensors.torch.load_file(path) for path in (first_path, second_path))
    assert all(torch.equal(first[name], second[name]) for name in first if name.startswith("method."))


@pytest.mark.parametrize("name", ["model.safetensors", "symlink", "hard_link", "in/0.png", "in"])
def test_save_refuses_a_path_that_is_not_a_state(name, model_path):
    Path("symlink").symlink_to(model_path)
    os.link(model_path, "hard_link")
    expected = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="is not replaced"):
        Predictor(model_path, **CPU).save(name)
    assert {path: path.read_bytes() for path in expected} == expected


def test_save_refuses_the_state_of_adapt_or_of_another_model(model_path, checkpoints):
    assert run_adapt() == 0
    with pytest.raises(InputError, match="did not load it"):
        Predictor(model_path, **CPU).save(STATE)
    for _ in range(2):
        Predictor(model_path, **CPU).save("other")
    with pytest.raises(InputError, match="another model"):
        Predictor(checkpoints["cifar10_c"], **CPU).save("other")


def test_fit_overwrite_refuses_a_state_a_foreign_file_and_its_weights(model_path, data_dir, capsys):
    Predictor(model_path, **CPU).save(STATE)
    safetensors.torch.save_file({"weight": torch.ones(1)}, "foreign.safetensors")
    command = f"fit {data_dir}/clean --arch two_block_vit --image-size 32 --epochs 1 --overwrite".split()
    for path in (STATE, Path("foreign.safetensors"), model_path):
        expected = path.read_bytes()
        assert main([*command, "--weights", str(model_path), "--out", str(path)]) == 1
        assert path.read_bytes() == expected and path.name in capsys.readouterr().err


def test_adapt_takes_unstated_settings_from_the_state(model_path):
    options = ["--class-shares", "balanced", "--batch-size", "4", "--no-guard", "INPUT.CROP", "whole"]
    assert run_adapt(*options) == 0
    shutil.copy(STATE, "expected")
    for index in range(8, 16):
        write_image(Path(f"in/{index}.png"), 0)
    shutil.copy("predictions.csv", "expected.csv")
    assert run_adapt("--state", "expected", "--out", "expected.csv", *options) == 0
    assert run_adapt() == 0
    assert_equal_states(STATE, "expected")
    assert read_prediction_rows() == read_prediction_rows("expected.csv")


def test_predictor_takes_unstated_settings_from_the_state(model_path, caplog):
    settings = {"class_shares": [3, 1, 1], "classes": ["cat", "dog", "ship"], "lr": 1e-3, "guard": False}
    settings |= {"mean": 0.4, "std": 0.3, "quick": False, "white_level": 4095, "batch_size": 4, "seed": 3}
    with Predictor(model_path, state=STATE, **settings, **CPU) as first:
        first(IMAGES[:8])
    second = Predictor(model_path, state=STATE, **CPU)
    assert second.cfg == first.cfg and "changes from" not in caplog.text
    assert second(IMAGES[8:]) == first(IMAGES[8:])


def test_adapt_applies_and_logs_a_stated_difference(model_path, caplog):
    assert run_adapt("--class-shares", "balanced", "--no-guard") == 0
    assert run_adapt("--class-shares", "unknown", "GUARD.ENABLED", "True") == 0
    assert "KEEL.CLASS_SHARES changes from 'balanced'" in caplog.text
    assert "GUARD.ENABLED changes from False" in caplog.text
    cfg = Predictor(model_path, state=STATE, **CPU).cfg
    assert cfg.guarded and cfg.settings.class_shares == "unknown"


def test_adapt_refuses_to_reset_a_legacy_state_with_an_unrecorded_prior(model_path, capsys):
    with Predictor(model_path, state=STATE, class_shares="balanced", **CPU) as predictor:
        predictor([IMAGES[0]] * 16)
    tensors, metadata = read_tensors(STATE)
    legacy = {
        k: v for k, v in json.loads(metadata["tta_methods_run"]).items() if k not in ("settings", "bgr")
    }
    legacy["state"]["method_version"] = 2
    for legacy_name, suffix in {"adapting": "gate.is_open", "shares": "prediction_marginal_ema"}.items():
        (name,) = (name for name in tensors if name.endswith(suffix))
        tensors[f"method.{legacy_name}"] = tensors.pop(name)
    safetensors.torch.save_file(tensors, STATE, {"tta_methods_run": json.dumps(legacy)})
    expected = STATE.read_bytes()
    assert run_adapt() == 1
    assert STATE.read_bytes() == expected and "--class-shares balanced" in capsys.readouterr().err
    assert run_adapt("--class-shares", "balanced") == 0


def test_predictor_locks_its_state_until_it_is_closed(model_path):
    with Predictor(model_path, state=STATE, **CPU) as first:
        with pytest.raises(InputError, match="locked"):
            Predictor(model_path, state=STATE, **CPU)
        with pytest.raises(InputError, match="locked"):
            Predictor(model_path, **CPU).save(STATE)
        assert run_adapt() == 1
    first.save()
    assert run_adapt() == 0
    with pytest.raises(InputError, match="another writer"):
        first.save()
    assert run_adapt() == 0 and len(read_prediction_rows()) == 8


def test_predictor_refuses_a_state_that_another_process_has_locked(model_path, monkeypatch):
    monkeypatch.setattr("tta_methods.io.ownership.LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(f".{STATE}.lock"), pytest.raises(InputError, match="Another process"):
        Predictor(model_path, state=STATE, **CPU)


def test_predictor_refuses_an_unwritable_state_at_construction(model_path):
    with pytest.raises(OSError, match="Cannot write"):
        Predictor(model_path, state="in/0.png/state", **CPU)
    Predictor(model_path, **CPU).save(STATE)
    STATE.chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        Predictor(model_path, state=STATE, **CPU)


def test_predictor_deletes_the_temporary_files_of_a_killed_save(model_path):
    (leftover := Path(f"{TEMPORARY_PREFIX}{hash_values(STATE.name)}-0.safetensors")).touch()
    Predictor(model_path, state=STATE, **CPU)
    assert not leftover.exists()


@pytest.mark.parametrize("name", ["x.pt", "x.pth", "x.safetensors", "directory"])
@pytest.mark.parametrize("size_limit", [10, 5000])
def test_export_names_the_path_when_the_disk_is_full(name, size_limit, model_path, checkpoints):
    predictor = Predictor(checkpoints["acdc"] if name == "directory" else model_path, "source", **CPU)
    with (
        simulate_full_disk(size_limit),
        pytest.raises(OSError, match=rf"\] Cannot write {name}: File too large$"),
    ):
        predictor.export(name)
    assert not Path(name).exists() and not list(Path().glob(f"{TEMPORARY_PREFIX}*"))


def test_adapt_keeps_an_edited_label_map_of_a_changed_image(model_path, checkpoints):
    shutil.copy(checkpoints["label_maps"], model_path)
    assert run_adapt("--method", "source") == 0
    (edited := Path("predictions.maps/labels/0.png.png")).write_bytes(expected := edited.read_bytes() + b"\0")
    overlay = Path("predictions.maps/overlays/0.png.jpg")
    previous_overlay = overlay.read_bytes()
    write_image(Path("in/0.png"), 99)
    assert run_adapt() == 0
    assert edited.read_bytes() == expected and overlay.read_bytes() != previous_overlay


def test_adapt_replaces_label_maps_without_recorded_hashes(model_path, checkpoints):
    shutil.copy(checkpoints["label_maps"], model_path)
    assert run_adapt("--method", "source") == 0
    for manifest in Path("predictions.maps").rglob(".*"):
        manifest.unlink()
    previous = {path: path.read_bytes() for path in Path("predictions.maps").rglob("0.png.*")}
    write_image(Path("in/0.png"), 99, side=40)
    assert run_adapt() == 0
    assert len(previous) == 2 and all(path.read_bytes() != content for path, content in previous.items())
