"""`register_metric`, from a plug-in file to the results and the tables."""

import math
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

from tests.helpers.commands import load_runs, read_code_blocks, read_leaderboard
from tests.helpers.images import write_image
from tests.helpers.results import make_result, write_ranking
from tta_methods import InputError, load_results, metrics, register_metric
from tta_methods.io.results import SegmentResult

STREAM = ("CORRUPTION.TYPE", "fog,snow")


@pytest.fixture(autouse=True)
def isolate_metrics(monkeypatch):
    monkeypatch.setattr(metrics, "METRICS", dict(metrics.METRICS))


def test_documented_metric_appears_in_results_and_tables(bench, balanced_checkpoint, capsys):
    (source,) = [text for _, text in read_code_blocks("docs/extending.md") if "@register_metric" in text]
    Path("macro_f1.py").write_text(source)
    for index in range(15):
        write_image(Path("in", ("airplane", "truck")[index < 4], f"{index}.png"), index)
    stream = ("DATA_DIR", "in", "CORRUPTION.TYPE", "none,grain", "MODEL.CKPT_PATH", balanced_checkpoint)
    assert bench("folder/source", *stream, "PLUGINS", "macro_f1.py") == 0
    (result,), ((_, _, arrays),) = load_results("output"), load_runs()
    expected = [100 * f1_score(arrays["labels"], row, average="macro") for row in arrays["predictions"]]
    assert [record["macro_f1"] for record in result.to_records()] == pytest.approx(expected)
    assert result.metrics == pytest.approx({"macro_f1": np.mean(expected)}) and max(expected) > 0
    assert "macro_f1" in capsys.readouterr().out
    for (row,) in (read_leaderboard(), write_ranking()):
        assert float(row["mean_macro_f1"]) == pytest.approx(np.mean(expected), abs=1e-4)
    assert "macro_f1" in Path("output/ranking.md").read_text("utf-8")


def test_segmentation_evaluates_only_metrics_with_weights(bench):
    register_metric("unweighted")(lambda predictions, labels: 1)
    register_metric("undefined")(lambda predictions, labels, weights: math.nan)
    register_metric("wrong")(
        lambda predictions, labels, weights: np.average(predictions != labels, weights=weights)
    )
    assert bench("label_maps/source", "CORRUPTION.TYPE", "dusk") == 0
    (result,) = load_results("output")
    assert result.metrics == {"undefined": None, "wrong": pytest.approx(result.segments[0].pixel_error / 100)}


def test_run_names_failing_metric(bench, capsys):
    register_metric("broken")(lambda predictions, labels: predictions[len(labels)])
    assert bench("cifar10_c/source", *STREAM) == 1
    assert "The metric 'broken' failed: IndexError" in capsys.readouterr().err


def test_compute_metrics_passes_copies():
    register_metric("mutating")(lambda predictions, labels: predictions.fill(7) or 0)
    samples = metrics.WeightedSamples(np.array([0, 1]), np.array([0, 0]), np.ones(2))
    assert metrics.compute_metrics(samples, np.ones(2))["error"] == 50
    assert samples.predictions.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("=F1", f1_score, "must be a lower-case letter"),
        ("error", lambda predictions, labels: 0, "already belongs to"),
        ("top5", lambda predictions, labels, logits: 0, "must take .*logits"),
    ],
)
def test_register_metric_rejects_invalid_name_or_signature(name, function, message):
    with pytest.raises(InputError, match=message):
        register_metric(name)(function)


def test_register_metric_rejects_every_result_column():
    for name in {*make_result().to_records()[0], *(field.name for field in fields(SegmentResult))}:
        with pytest.raises(InputError, match=r"reserved|already belongs"):
            register_metric(name)(lambda predictions, labels: 0)
