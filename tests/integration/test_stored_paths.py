"""No stored file holds the user's name, and runs are still identified by the locations that they read."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.helpers import tiny_models
from tests.helpers.commands import load_runs
from tta_methods.benchmark.identity import compute_config_id
from tta_methods.cli import main
from tta_methods.config.loader import load_config, write_config

USER_NAME = "alice_example"
MODEL_KEYS = "MODEL.CKPT_PATH model.safetensors PLUGINS ./plugin.py TEST.NUM_WORKERS 0"
RUN_KEYS = f"{MODEL_KEYS} DATA_DIR images CORRUPTION.TYPE darkness CACHE_DIR cache TEST.BATCH_SIZE 3"


@pytest.fixture
def project(tmp_path, monkeypatch, data_dir, checkpoints):
    """A working directory inside a home directory, with images, a model and a plug-in."""
    shutil.copytree(data_dir / "clean", (directory := tmp_path / USER_NAME / "project") / "images")
    shutil.copy(checkpoints["folder"], directory / "model.safetensors")
    shutil.copy(tiny_models.__file__, directory / "plugin.py")
    monkeypatch.setenv("HOME", str(directory.parent))
    monkeypatch.chdir(directory)
    return directory


def find_files_with_user_name():
    paths = (path for path in Path.home().rglob("*") if path.is_file() and path.suffix != ".pyc")
    return [path for path in paths if USER_NAME.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "command_line",
    [
        f"run --cfg folder/tent {RUN_KEYS} TEST.FORGETTING True TEST.CLEAN_DIR images",
        f"run --cfg folder/tent {RUN_KEYS} SAVE_DIR ~/results DATA_DIR HOME/project/images",
        f"sweep sweep.yaml {RUN_KEYS} SAVE_DIR ~/results",
        f"tune sweep.yaml {RUN_KEYS} TUNING.CORRUPTION.TYPE haze",
        "adapt images --model model.safetensors --method source TEST.NUM_WORKERS 0",
        "check images --model model.safetensors --methods tent TEST.NUM_WORKERS 0",
    ],
    ids=["run", "run_in_home", "sweep", "tune", "adapt", "check"],
)
def test_command_stores_no_user_name(command_line, project):
    Path("sweep.yaml").write_text("CFG: folder/source")
    assert main([word.replace("HOME", str(project.parent)) for word in command_line.split()]) == 0
    assert find_files_with_user_name() == []


def test_stored_config_has_paths_as_typed_and_resumes_the_run(project, steps):
    steps.stop_at = (1,)
    assert main(f"run --cfg folder/tent {RUN_KEYS} CKPT_DIR ~/ckpt".split()) == 130
    (path,) = Path("output").glob("tent*/config.yaml")
    stored = yaml.safe_load(path.read_text())
    assert (stored["DATA_DIR"], stored["PLUGINS"], stored["CKPT_DIR"]) == (
        "images",
        ["./plugin.py"],
        "~/ckpt",
    )
    assert main(["run", "--cfg", str(path)]) == 0
    assert load_runs()[-1][0] == path.parent and "Resuming" in (path.parent / "log.txt").read_text()


def test_write_config_omits_the_default_cache_directory(project):
    write_config(load_config("folder/tent"), path := Path("config.yaml"))
    assert "CACHE_DIR" not in yaml.safe_load(path.read_text())


def test_config_id_depends_on_the_location_and_not_on_its_spelling(project, monkeypatch):
    def get_id(prefix):
        paths = {"DATA_DIR": "images", "SOURCE.DATA_DIR": "images", "TEST.CLEAN_DIR": "images"}
        paths |= {"MODEL.CKPT_PATH": "model.safetensors", "PLUGINS": "plugin.py"}
        overrides = [word for key, name in paths.items() for word in (key, prefix + name)]
        return compute_config_id(load_config("folder/eata", [*overrides, "TEST.FORGETTING", "True"]), "")

    expected = get_id(f"{project}/")
    assert {get_id(prefix) for prefix in ("", "./", "~/project/")} == {expected}
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy")))
    assert get_id("") != expected
