"""Files that release 0.3.0 stored load, and resume with the same results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.compatibility.archives import assert_same_rows, extract_archive
from tests.compatibility.generators import release_0_3_0 as generator
from tests.compatibility.upgrade_steps import upgrade_command
from tests.helpers.commands import load_runs, read_prediction_rows
from tests.helpers.images import write_image
from tta_methods import InputError, create, guard, load_model
from tta_methods.cli import main
from tta_methods.io.run_directory import STATE_FILE
from tta_methods.io.states import read_state

# The upgrade steps that continue with the equations of 0.3.0.
LEGACY_OVERRIDES = {
    "midea": ["MIDEA.MIM_OVER", "channels", "MIDEA.MAX_CLASS_IMBALANCE", "1"],
    "segmenter": ["TENT.HARD_LABELS", "True"],
}


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    return extract_archive("0.3.0", tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def release_directory(extracted_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(extracted_directory, tmp_path, dirs_exist_ok=True))


@pytest.mark.parametrize("name", ["classifier", "segmenter", "segformer"])
def test_checkpoint_gives_same_logits(name):
    logits = create("source", load_model(f"{name}.safetensors"), precision="fp32")(generator.probe())
    assert_close(logits[..., :4], torch.load("expected.pt")[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", generator.METHODS)
def test_method_state_gives_same_logits(name):
    model = load_model("classifier.safetensors")
    legacy_settings = {"cotta": {"threshold": 0.1}, "eata": {"diversity_margin": 0.05}}
    method = guard(create(name, model, precision="fp32", **legacy_settings.get(name, {})), model)
    method.load_state(torch.load(f"{name}.pt"))
    scale = 10 if name == "roid" else 1  # its logits are now C times as large
    assert_close(method(generator.probe()), scale * torch.load("expected.pt")[name], atol=1e-3, rtol=0)
    assert method.policy.images_seen == 8


def test_keel_state_keeps_every_tensor():
    method = create("keel", load_model("classifier.safetensors"), max_class_imbalance=1000, precision="fp32")
    renamed_tensors = {
        "adapting": "imbalance_gate.is_open",
        "centre": "logit_centering.logit_mean_ema",
        "doubt": "imbalance_gate.uncertainty_ema",
        "shares": "imbalance_gate.prediction_marginal_ema",
    }
    files = [Path("keel.state.safetensors"), *list_stopped_keel_states()]
    for state in (torch.load("keel.pt"), *(read_state(path)[0] for path in files)):
        method.load_state(state)
        current = method.copy_state()["tensors"]
        assert state["tensors"]["centre"].any()
        loaded = {name: current[renamed_tensors.get(name, name)] for name in state["tensors"]}
        assert_close(loaded, state["tensors"], atol=0, rtol=0)
    with pytest.raises(InputError, match="newer keel"):
        method.load_state(method.copy_state() | {"method_version": 99})


def list_stopped_keel_states():
    (path,) = Path("output").glob(f"keel*/{STATE_FILE}")
    return [path]


def test_stopped_run_of_earlier_keel_is_kept_and_not_resumed(capsys):
    before = [path.read_bytes() for path in list_stopped_keel_states()]
    assert main(upgrade_command(generator.RUNS["keel"])) == 0 and "Resuming" not in capsys.readouterr().err
    assert (
        load_runs()[0][1]["method_version"] == 3
        and [path.read_bytes() for path in list_stopped_keel_states()] == before
    )


@pytest.mark.parametrize("name", sorted(generator.RUNS.keys() - {"keel"}))
def test_stopped_run_resumes(name, capsys):
    assert main(upgrade_command(generator.RUNS[name]) + LEGACY_OVERRIDES.get(name, [])) == 0
    assert "Resuming" in capsys.readouterr().err
    ((directory, result, arrays),) = load_runs()
    (uninterrupted,) = Path("finished").glob(f"{result['method']}_*")
    assert result["protocol"] == json.loads((uninterrupted / "result.json").read_text())["protocol"]
    for key, expected in np.load(uninterrupted / "predictions.npz").items():
        if not key.startswith("shown"):
            np.testing.assert_allclose(arrays[key], expected, atol=3 if name == "segmenter" else 1e-3)
    assert not list(directory.glob(".unfinished*"))


@pytest.mark.parametrize("name", ["cotta", "midea"])
def test_stopped_run_does_not_resume_with_other_settings(name, capsys):
    assert main(generator.RUNS[name].replace("COTTA.THRESHOLD 0.1", "COTTA.THRESHOLD none").split()) == 0
    assert "Resuming" not in capsys.readouterr().err and len(list(Path("output").glob(f"{name}*"))) == 2


@pytest.mark.parametrize("name", generator.ADAPTS)
def test_adapt_state_resumes(name, capsys):
    assert (
        main(upgrade_command(generator.ADAPTS[name])) == 0
        and "4 predictions added" in capsys.readouterr().err
    )
    rows = read_prediction_rows(f"{name}.csv")
    count = None if name == "segmenter" else 4  # the other methods resume with the current defaults
    assert len(rows) == 8
    assert_same_rows(rows[:count], read_prediction_rows(f"finished/{name}.csv")[:count])


def test_adapt_state_keeps_record_of_first_csv_after_writing_another():
    write_image(Path("other/0.png"), 0)
    other = generator.ADAPTS["midea"].replace("scenes/images", "other")
    assert main(other.replace("midea.csv", "other.csv --state midea.state.safetensors").split()) == 0
    Path("midea.csv").write_text(Path("midea.csv").read_text(), "utf-8-sig")
    assert main(upgrade_command(generator.ADAPTS["midea"])) == 0
    assert_same_rows(read_prediction_rows("midea.csv")[:4], read_prediction_rows("finished/midea.csv")[:4])
    assert len(read_prediction_rows("midea.csv")) == 8


@pytest.mark.usefixtures("skip_rendering")
def test_report_ranks_and_plots_results_predictions_and_analyses():
    for directory in Path("finished").glob("[kc]*_cifar*"):
        shutil.rmtree(directory)
    assert main(["leaderboard", "finished"]) == main(["report", "finished"]) == 0
    assert sorted(row["method"] for row in read_prediction_rows("finished/ranking.csv")) == [
        "adma",
        "midea",
        "tent",
    ]
    figure_names = {path.stem.split("-", 3)[3] for path in Path("finished/figures").glob("*.png")}
    assert figure_names >= {"stream", "calibration", "divergence", "activations-1", "overlays", "classes"}


def test_speed_file_keeps_rows(monkeypatch):
    monkeypatch.setattr("tta_methods.benchmark.speed.measure.measure_matmul_throughput", lambda *_: 1e15)
    (before,) = json.loads(Path("speed.json").read_text())["speed_rows"]
    assert main(upgrade_command(generator.SPEED)) == 0
    earlier, new = json.loads(Path("speed.json").read_text())["speed_rows"]
    assert earlier == before and new["step"] > 0
