import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers.commands import load_runs
from tests.helpers.methods import create_test_method
from tta_methods import available
from tta_methods.citations import get_citation
from tta_methods.cli import main
from tta_methods.contract import make_random_batches
from tta_methods.io.results import read_metrics_log
from tta_methods.registry import METHODS
from tta_methods.runtime.flops import FlopCounter

STREAM = ("CORRUPTION.TYPE", "fog,snow,frost", "TEST.BATCH_SIZE", 2, "PRECISION", "fp32", "DEVICE", "cpu")


def test_metrics_logger_writes_each_line_once_across_a_resume(bench, steps):
    steps.stop_at = (4,)
    assert [bench("cifar10_c/midea", *STREAM, "TEST.TENSORBOARD", True) for _ in range(2)] == [130, 0]
    ((directory, result, _),) = load_runs()
    lines = read_metrics_log(directory / "values.jsonl")
    assert [(entry["image"], entry["error"]) for entry in lines] == [
        (4 * number, row["error"]) for number, row in enumerate(result["segments"], 1)
    ]
    for values in (line["values"] for line in lines):
        assert values["loss"] == pytest.approx(values["consistency loss"] + 6 * values["masked loss"])
    (board := EventAccumulator(str(directory / "tensorboard"))).Reload()
    assert [entry.value for entry in board.Scalars("loss")] == pytest.approx(
        [entry["values"]["loss"] for entry in lines]
    )


def test_compute_budget_skips_the_same_updates_after_a_resume(bench, steps):
    overrides = (*STREAM, "CORRUPTION.ROUNDS", 3, "TEST.BUDGET", 2)
    assert bench("cifar10_c/midea", *overrides) == 0
    ((_, uninterrupted, first),) = load_runs()
    assert uninterrupted["budget"] == 2 and uninterrupted["images_not_learnt"] == 36 - 2 * 4
    shutil.rmtree("output")
    steps.stop_at = (18 + 9,)
    assert [bench("cifar10_c/midea", *overrides) for _ in range(2)] == [130, 0]
    assert np.array_equal(load_runs()[0][2]["confidences"], first["confidences"])


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in available()
        if n not in ("svdp", "input_alignment") and (METHODS[n].predicts_with or n in ("roid", "cmf", "neo"))
    ],
)
def test_predict_costs_one_forward_pass(name):
    counts, (images,) = [], make_random_batches(2)
    for method in (
        create_test_method("source"),
        create_test_method(name, **{"cotta": {"threshold": 0}, "adma": {"adapters": False}}.get(name, {})),
    ):
        with FlopCounter() as count:
            method.predict(images)
        counts.append(count.total)
    assert counts[1] <= 1.05 * counts[0]


def test_list_command_describes_each_method(capsys):
    for name in available():
        assert main(["list", name]) == 0
        printed = capsys.readouterr().out
        assert all(word in printed for word in ("Paper", "Models", "Cost"))
        assert get_citation(METHODS[name]) or name in ("source", "keel", "input_alignment", "neo", "scalar")
    assert main(["list", "deyo"]) == 0 and "DEYO.DROP_MARGIN" in capsys.readouterr().out
    assert get_citation(METHODS["rpl"])[::2] == ("Rusak et al.", "TMLR")
