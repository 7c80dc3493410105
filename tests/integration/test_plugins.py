import sys
from pathlib import Path

import pytest

from tests.helpers.commands import load_runs, read_code_blocks
from tests.helpers.images import write_image
from tta_methods import InputError, available
from tta_methods.config.loader import load_config
from tta_methods.data.dataset import DATASETS
from tta_methods.registry import METHODS

EXAMPLE, EXAMPLE_TEST, DATA_SET, *_ = (
    text
    for page in ("write-a-paper", "extending")
    for kind, text in read_code_blocks(f"docs/{page}.md")
    if kind == "python"
)


def test_documented_plugin_runs_from_config_key(bench, monkeypatch, isolated_registry):
    assert len(EXAMPLE.splitlines()) < 30
    Path("my methods").mkdir()
    Path("my methods/confident.py").write_text(EXAMPLE)
    options = (
        "PLUGINS",
        "my methods/confident.py",
        "MODEL.ADAPTATION",
        "confident",
        "CONFIDENT.THRESHOLD",
        0,
    )
    assert bench("cifar10_c/base", *options, "TEST.WITH_SOURCE", True) == 0
    (_, _, source), (run_directory, result, adapted) = load_runs()
    assert (result["method"], result["settings"]["threshold"], result["settings"]["lr"]) == (
        "confident",
        0,
        2.5e-4,
    )
    assert (adapted["confidences"] != source["confidences"]).any()
    assert load_config(str(run_directory / "config.yaml")).plugins == ("my methods/confident.py",)


def test_documented_plugin_loads_by_entry_point_and_satisfies_contract(
    tmp_path, monkeypatch, isolated_registry
):
    (tmp_path / "confident.py").write_text(EXAMPLE)
    metadata = tmp_path / "confident-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: confident\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tta_methods.methods]\nconfident = confident\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "confident" not in available()
    monkeypatch.setattr(METHODS, "_has_loaded_entry_points", False)  # as in a new process
    assert "confident" in available()
    exec(EXAMPLE_TEST, {})
    del sys.modules["confident"]


@pytest.mark.parametrize(("name", "message"), [("gone.py", "No plug-in at"), ("gone", "Cannot import")])
def test_import_plugin_reports_missing_plugin(name, message):
    with pytest.raises(InputError, match=message):
        load_config("folder/tent", ["PLUGINS", name])


@pytest.mark.parametrize(
    ("source", "cause"), [("\ndef (", "SyntaxError"), ("\nimport nothing_here", "nothing_here")]
)
def test_import_plugin_reports_failure_in_one_line(source, cause, bench, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(source)
    assert bench("folder/tent", "PLUGINS", "mine.py") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "mine.py, line 2" in line


def test_documented_dataset_runs_as_plugin(bench, checkpoints, monkeypatch):
    monkeypatch.setattr(DATASETS, "classes", {cls.name: cls for cls in DATASETS.list_classes()})
    assert len(DATA_SET.splitlines()) < 30
    Path("cameras.py").write_text(DATA_SET)
    for camera, classes in {"gate": ["cat", "ship", "cat"], "yard": ["dog", "bird"]}.items():
        for index in range(len(classes)):
            write_image(Path(f"mine/{camera}/{index}.jpg"), index)
        lines = [f"{camera}/{index}.jpg,{name}" for index, name in enumerate(classes)]
        Path(f"mine/{camera}.csv").write_text("\n".join(["image,class", *lines]))
    keys = ("PLUGINS", "cameras.py", "DATA_DIR", "mine", "MODEL.CKPT_PATH", checkpoints["cifar10_c"])
    assert bench("cameras/tent", *keys) == bench("cameras/neo", *keys, "CORRUPTION.TYPE", "yard/haze") == 0
    (_, result, arrays), (_, corrupted, _) = load_runs()
    assert [(s["corruption"], s["samples"]) for s in result["segments"]] == [("gate", 3), ("yard", 2)]
    assert arrays["labels"].tolist() == [3, 8, 3, 5, 2] and corrupted["protocol"]["segments"] == [
        "yard/haze 5"
    ]
