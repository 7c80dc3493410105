"""The errors by class and the balanced error, from a run to its tables."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, recall_score

from tests.helpers.commands import load_runs, read_leaderboard
from tests.helpers.images import write_image
from tests.helpers.results import store_result, write_ranking
from tta_methods import load_results

CLASS_FIELDS = ("balanced_error", "mean_balanced_error", "class_errors", "class_counts")
pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes")


def run_on_imbalanced_images(bench, checkpoint, *overrides):
    for index in range(15):
        write_image(Path("in", ("airplane", "truck")[index < 4], f"{index}.png"), index)
    stream = ("DATA_DIR", "in", "CORRUPTION.TYPE", "none,grain", "MODEL.CKPT_PATH", checkpoint)
    assert bench("folder/source", *stream, *overrides) == 0


def remove_class_fields():
    """Rewrite the result as release 0.4.0 stored it."""
    ((directory, result, _),) = load_runs()
    for fields in (result, *result["segments"]):
        for name in CLASS_FIELDS:
            fields.pop(name, None)
    (directory / "result.json").write_text(json.dumps(result))


def test_run_reports_balanced_error_in_every_table(bench, balanced_checkpoint, capsys):
    run_on_imbalanced_images(bench, balanced_checkpoint)
    (result,), ((_, _, arrays),) = load_results("output"), load_runs()
    labels, predictions = arrays["labels"], arrays["predictions"]
    expected = [100 * (1 - balanced_accuracy_score(labels, row)) for row in predictions]
    assert [record["balanced_error"] for record in result.to_records()] == pytest.approx(expected)
    assert result.mean_balanced_error == pytest.approx(np.mean(expected))
    assert result.mean_balanced_error != pytest.approx(result.mean_error)
    recalls = recall_score(np.tile(labels, 2), predictions.ravel(), labels=[0, 9], average=None)
    assert result.class_errors == pytest.approx([100 * (1 - recalls[0]), *[None] * 8, 100 * (1 - recalls[1])])
    assert result.class_counts == [22, *[0] * 8, 8]

    rounded = f"{result.mean_balanced_error:.1f}"
    assert f"balanced error {rounded}" in " ".join(capsys.readouterr().out.split())
    for (row,) in (read_leaderboard(), write_ranking()):
        assert float(row["balanced_error"]) == pytest.approx(result.mean_balanced_error, abs=1e-4)
    for suffix in ("md", "tex"):
        text = Path(f"output/ranking.{suffix}").read_text("utf-8")
        assert "Balanced" in text and rounded in text


@pytest.mark.parametrize("setting", ["continual", "mixed_domains", "segmentation"])
def test_load_results_derives_class_errors_from_predictions(setting, bench, balanced_checkpoint):
    if setting == "segmentation":
        assert bench("label_maps/source", "CORRUPTION.TYPE", "dusk", "CORRUPTION.ROUNDS", 2) == 0
    else:
        run_on_imbalanced_images(bench, balanced_checkpoint, "SETTING", setting)
    (expected,) = load_results("output")
    remove_class_fields()
    assert load_results("output") == [expected] and expected.mean_balanced_error is not None
    (expected.directory / "predictions.npz").unlink()
    (result,) = load_results("output")
    assert (result.mean_balanced_error, result.class_errors, result.segments[0].balanced_error) == (None,) * 3


def test_ranking_omits_balanced_error_for_balanced_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store_result("a", 50, mean_balanced_error=50, class_errors=[50, 50, None], class_counts=[30, 34, 0])
    assert "balanced_error" not in write_ranking()[0]
    assert "Balanced" not in Path("output/ranking.md").read_text("utf-8")
