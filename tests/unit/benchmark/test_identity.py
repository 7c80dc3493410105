"""Run identity, as resuming, sweeps and rankings use it."""

import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.helpers.commands import load_runs, read_prediction_rows
from tests.helpers.images import write_image
from tta_methods import OptimSettings, load_model
from tta_methods.cli import main
from tta_methods.methods.tent import Tent, TentSettings

FOG = ("CORRUPTION.TYPE", "fog", "TEST.BATCH_SIZE", 3)


@pytest.fixture
def count_unfinished_runs(command, capsys):
    """Count the unfinished runs of a sweep over one config."""

    def count(name, *overrides):
        Path("sweep.yaml").write_text(f"CFG: {name}")
        capsys.readouterr()
        assert main(["sweep", "sweep.yaml", "--dry-run", *command(name, *overrides)[3:]]) == 0
        return len(capsys.readouterr().out.strip().splitlines())

    return count


@dataclass(frozen=True, kw_only=True)
class HighLRSettings(TentSettings, OptimSettings):
    lr: float = 0.5


@dataclass(frozen=True, kw_only=True)
class ExtendedSettings(TentSettings):
    new_option: bool = False


@pytest.mark.parametrize(
    "change", [("settings_class", HighLRSettings), ("version", 2)], ids=["default", "version"]
)
def test_identity_changes_with_a_default_or_the_method_version(
    change, bench, count_unfinished_runs, steps, monkeypatch
):
    steps.stop_at = (4,)
    assert [bench("folder/tent", *FOG) for _ in range(2)] == [0, 130] and count_unfinished_runs(
        "folder/tent", *FOG
    ) == 0
    monkeypatch.setattr(Tent, *change, raising=False)
    assert count_unfinished_runs("folder/tent", *FOG) == 1
    assert bench("folder/tent", *FOG) == 0 and steps.count == 4 + 3
    assert main(["leaderboard", "output"]) == 0 and len(read_prediction_rows("output/ranking.csv")) == 2


def test_run_resumes_after_a_setting_is_added(bench, steps, monkeypatch):
    steps.stop_at = (1,)
    assert bench("folder/tent", *FOG) == 130
    monkeypatch.setattr(Tent, "settings_class", ExtendedSettings)
    assert bench("folder/tent", *FOG, "TENT.NEW_OPTION", True) == 0 and steps.count == 1 + 3
    assert bench("folder/tent", *FOG) == 0 and steps.count == 4 + 2


@pytest.mark.parametrize("edited", ["mine/bird/2.png", "mine/bird/new.png", "source/airplane/0.png"])
def test_config_id_changes_when_an_image_is_edited(edited, bench, count_unfinished_runs, data_dir):
    shutil.copytree(data_dir / "clean", "mine"), shutil.copytree(data_dir / "source/cifar10_c", "source")
    arguments = ("folder/eata", *FOG, "DATA_DIR", "mine", "SOURCE.DATA_DIR", "source")
    assert bench(*arguments) == 0 and count_unfinished_runs(*arguments) == 0
    write_image(Path(edited), 99)
    assert count_unfinished_runs(*arguments) == 1


def test_leaderboard_separates_source_data_sizes(bench):
    assert [bench("folder/eata", *FOG, "SOURCE.NUM_SAMPLES", count) for count in (1, 2)] == [0, 0]
    assert main(["leaderboard", "output"]) == 0
    assert {row["variant"] for row in read_prediction_rows("output/ranking.csv")} == {
        f"eata (source_images {n})" for n in (1, 2)
    }


@pytest.mark.parametrize("subdirectory", ["fog/5", "snow/1"])
def test_run_rejects_imagenet_c_as_its_source_data(subdirectory, bench, data_dir, capsys):
    assert bench("imagenet_c/rmt", *FOG, "SOURCE.DATA_DIR", data_dir / "ImageNet-C" / subdirectory) == 1
    assert "leak their labels" in capsys.readouterr().err


def test_run_rejects_a_copy_of_the_stream_as_source_data(bench, data_dir, capsys):
    assert bench("folder/rmt", *FOG, "SOURCE.DATA_DIR", shutil.copytree(data_dir / "clean", "copy")) == 1
    assert "9 source images" in capsys.readouterr().err


def test_leaderboard_selects_the_latest_run_regardless_of_mtime(bench):
    assert bench("folder/source", *FOG) == bench("folder/source", *FOG) == 0
    (_, latest, _), first = load_runs()[1], load_runs()[0][0]
    os.utime(first.rename("output/z") / "result.json", (2**31, 2**31))
    assert main(["leaderboard", "output"]) == 0
    assert float(read_prediction_rows("output/ranking.csv")[0]["images_per_second"]) == round(
        latest["images_per_second"], 4
    )


@pytest.mark.parametrize("length", [0, 300])
def test_corruption_cache_regenerates_a_truncated_image(length, bench):
    assert bench("folder/source", *FOG, "CACHE_DIR", "cache") == 0
    content = (path := min(Path("cache").rglob("*.jpg"))).read_bytes()
    path.write_bytes(content[:length])
    assert bench("folder/source", *FOG, "CACHE_DIR", "cache") == 0 and path.read_bytes() == content


def test_load_model_reads_a_checkpoint_during_replacement(checkpoints, tmp_path):
    path, done = Path(shutil.copy(checkpoints["folder"], tmp_path / "model.safetensors")), threading.Event()

    def replace_repeatedly():
        while not done.is_set():
            for name in ("cifar100_c", "folder"):
                os.link(checkpoints[name], tmp_path / "next"), (tmp_path / "next").replace(path)

    (writer := threading.Thread(target=replace_repeatedly)).start()
    try:
        assert {load_model(path).num_classes for _ in range(12)} <= {3, 100}
    finally:
        done.set(), writer.join()
