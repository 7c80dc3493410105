"""Input images are stored only on request, and the command names every file that holds them."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN
from tta_methods.cli import main

pytestmark = pytest.mark.usefixtures("skip_rendering")
CONFIGS = [("cifar10_c/source", "CORRUPTION.TYPE", "fog"), ("label_maps/source", "CORRUPTION.TYPE", "dusk")]


def is_image_data(array):
    return array.dtype == np.uint8 and (array.ndim == 4 or array.tobytes().startswith(b"\xff\xd8"))


def find_archives_with_images():
    paths = sorted(Path("output").rglob("*.npz"))
    return [path for path in paths if any(map(is_image_data, np.load(path).values()))]


@pytest.fixture
def no_score_plots(monkeypatch):
    """Skip the slow plots that show no images."""
    monkeypatch.setattr("tta_methods.reporting.report_page.SCORE_PLOTS", ())
    monkeypatch.setattr("tta_methods.reporting.report_page.plot_logged_values", lambda ranking: ())


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config[0])
def test_run_stores_no_images_by_default(config, bench, capsys, no_score_plots):
    assert bench(*config) == 0
    assert find_archives_with_images() == []
    assert main(["report", "output"]) == 0
    messages = capsys.readouterr().err
    assert "TEST.REPORT True" in messages and "copies of input images" not in messages


@pytest.mark.parametrize("key", ["TEST.REPORT", "TEST.ANALYSE"])
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config[0])
def test_run_names_the_files_that_hold_images(config, key, bench, capsys, no_score_plots):
    assert bench(*config, key, True) == 0
    expected = find_archives_with_images()
    assert len(expected) == (2 if key == "TEST.ANALYSE" else 1)
    if overlays := list(Path("output").rglob("*-overlays.*")):
        expected += [*overlays, *Path("output").rglob("report.html")]
    listed = [line.strip() for line in capsys.readouterr().err.splitlines() if line.startswith("  ")]
    assert sorted(listed) == sorted(map(str, expected))


@pytest.mark.parametrize("has_report", [False, True])
def test_sweep_stores_and_names_images_only_on_request(has_report, command, capsys):
    Path("sweep.yaml").write_text(f"CFG: cifar10_c/source\nTEST.REPORT: {has_report}")
    assert main(["sweep", "sweep.yaml", *command(*CONFIGS[0], *TINY_MODELS_PLUGIN)[3:]]) == 0
    assert len(find_archives_with_images()) == has_report
    assert ("samples.npz" in capsys.readouterr().err) == has_report


def test_rotta_logs_that_state_holds_images(bench, capsys):
    assert bench("cifar10_c/rotta", "CORRUPTION.TYPE", "fog") == 0
    assert "input images, and so does every saved state" in capsys.readouterr().err
