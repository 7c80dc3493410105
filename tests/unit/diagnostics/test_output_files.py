"""Which files `check` may replace, and when it may reuse its caches."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.commands import read_prediction_rows
from tests.helpers.images import make_image
from tta_methods import load_model
from tta_methods.cli import main
from tta_methods.models.checkpoint import save_model

pytestmark = pytest.mark.usefixtures("skip_rendering")
PLUGIN_SOURCE = "SCALE = 1\n"
LABEL_PATH = Path("check/to_label.csv")


@pytest.fixture(autouse=True)
def create_inputs(balanced_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tta_methods.diagnostics.check_page._plot_charts", lambda *_: ())  # for speed
    model = load_model(balanced_checkpoint)
    with torch.no_grad():
        model.head.bias[0] += 8
    save_model(model, Path("model.safetensors"))
    for directory, seeds in {"in": range(64), "reference": range(100, 120)}.items():
        Path(directory).mkdir()
        for index, seed in enumerate(seeds):
            make_image(seed).save(f"{directory}/{index}.bmp")


def run_check(*arguments, model="model.safetensors"):
    options = ["--model", model, "--methods", "keel", "--batch-size", "16", *map(str, arguments)]
    return main(["check", "in", *options, "PRECISION", "fp32", "TEST.NUM_WORKERS", "0"])


def replace_content(path, content):
    """Keep the size and the modification time, as `cp -p` of an equally large file does."""
    status = Path(path).stat()
    assert len(content) == status.st_size and content != Path(path).read_bytes()
    Path(path).write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["reference.npz", "passes.npz", "check.json", "check.html"])
def test_check_refuses_a_foreign_file_before_any_work(name, steps, capsys):
    (path := Path("check", name)).parent.mkdir()
    if path.suffix == ".npz":
        np.savez(path, format_version=1, features=np.arange(3))
    else:
        path.write_text('{"verdict": "mine"}')
    content = path.read_bytes()
    exit_code = run_check("--reference", "reference")
    assert path.read_bytes() == content
    assert exit_code != 0 and steps.count == 0 and name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row_format", "message"),
    [
        ("{}\tcat", "with a tab"),
        ("{};cat", "with a semicolon"),
        ("{};cat,", "with a semicolon"),
        ("{} cat", "with a space"),
        ("{},,cat", "Move 'cat' into the column class"),
    ],
)
def test_check_names_a_wrong_separator_and_keeps_the_labels(row_format, message, capsys):
    assert run_check() == 0
    lines = ["image,class", *(row_format.format(row["image"]) for row in read_prediction_rows(LABEL_PATH))]
    LABEL_PATH.write_text(content := "\n".join(lines))
    assert run_check("--labels", LABEL_PATH) != 0 and message in capsys.readouterr().err
    assert run_check() == 0 and LABEL_PATH.read_text() == content
    assert "to_label.csv is kept" in capsys.readouterr().out


def test_check_keeps_an_edited_request_without_labels():
    assert run_check() == 0
    LABEL_PATH.write_bytes(content := LABEL_PATH.read_bytes() + b"ask the vet about these,\r\n")
    assert run_check() == 0 and LABEL_PATH.read_bytes() == content
    assert read_prediction_rows("check/to_label_2.csv") == read_prediction_rows(LABEL_PATH)[:-1]


def test_check_replaces_only_its_blank_request():
    assert run_check() == 0
    Path("labels.csv").write_text(f"image,class\n{read_prediction_rows(LABEL_PATH)[0]['image']},cat\n")
    assert run_check("--labels", "labels.csv") == 0 and read_prediction_rows(LABEL_PATH)[0]["class"] == "cat"
    assert run_check() == 0 and read_prediction_rows(LABEL_PATH)[0]["class"] == "cat"


@pytest.mark.parametrize("path", ["model.safetensors", "in/0.bmp", "plugin.py", "check_plugin/scale.py"])
def test_check_recomputes_passes_after_a_content_change(path, steps, monkeypatch):
    Path("check_plugin").mkdir()
    for name in ("plugin.py", "check_plugin/__init__.py", "check_plugin/scale.py"):
        Path(name).write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    arguments = ("PLUGINS", "plugin.py" if path == "plugin.py" else "check_plugin")
    if not path.endswith(".py"):
        arguments = ()
    assert run_check(*arguments) == 0
    step_count, content = steps.count, bytearray(Path(path).read_bytes())
    content[-2 if path.endswith(".py") else -4] ^= 1
    replace_content(path, content)
    assert run_check(*arguments) == 0 and steps.count == 2 * step_count > 0


def test_check_recomputes_passes_when_a_model_name_gives_other_weights(steps, monkeypatch):
    model = load_model("model.safetensors")
    monkeypatch.setattr("tta_methods.diagnostics.adaptation_check.load_deployment_model", lambda *_: model)
    assert run_check(model="resnet18") == 0
    step_count = steps.count
    with torch.no_grad():
        model.head.bias[1] += 1
    assert run_check(model="resnet18") == 0 and steps.count == 2 * step_count > 0


def test_check_recomputes_reference_features_after_a_content_change(monkeypatch):
    def read_features():
        assert run_check("--reference", "reference") == 0
        return np.load("check/reference.npz")["look"].tolist()

    monkeypatch.setattr("tta_methods.diagnostics.adaptation_check.detect_drift", lambda *_: [])
    before = read_features()
    replace_content("reference/0.bmp", Path("in/0.bmp").read_bytes())
    assert read_features() != before


def test_check_reuses_passes_for_copies_of_its_inputs(steps):
    assert run_check() == 0
    step_count = steps.count
    shutil.copy("model.safetensors", "copy.safetensors")
    os.utime("in/0.bmp", (0, 0))
    assert run_check(model="copy.safetensors") == 0 and steps.count == step_count
