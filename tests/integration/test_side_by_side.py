import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers.commands import TINY_FIT, load_runs
from tests.helpers.results import make_result, make_segments
from tta_methods.cli import main
from tta_methods.reporting.summary import format_comparison

FOG_ONLY = ("CORRUPTION.TYPE", "fog")
TWO_CORRUPTIONS = ("CORRUPTION.TYPE", "fog,snow", "TEST.BATCH_SIZE", 2)


def test_compared_method_runs_as_it_does_alone(bench):
    Path("mine.yaml").write_text("MODEL: {ADAPTATION: adma}\nOPTIM: {LR: 0.01}\nTEST: {BATCH_SIZE: 5}")
    assert (
        bench(
            "cifar10_c/tent",
            *TWO_CORRUPTIONS,
            "OPTIM.LR",
            1,
            "GUARD.ENABLED",
            True,
            "TEST.COMPARE_WITH",
            "mine.yaml",
        )
        == 0
    )
    assert bench("cifar10_c/adma", *TWO_CORRUPTIONS, "OPTIM.LR", 0.01) == 0
    (_, tent, _), (_, compared, first), (_, alone, second) = load_runs()
    assert tent["guard"] and (compared["run_id"], compared["guard"]) == (alone["run_id"], None)
    assert np.array_equal(first["confidences"], second["confidences"])


def test_comparison_rejects_an_unsupported_method_before_any_run(bench, capsys):
    for name, cause in (
        ("cifar10_c/svdp", "only segments"),
        ("cifar10_c/rmt", "source images"),
        ("x", "No file"),
    ):
        assert (
            bench("cifar10_c/tent", *TWO_CORRUPTIONS, "TEST.COMPARE_WITH", name, "SOURCE.DATA_DIR", "") == 1
        )
        assert cause in capsys.readouterr().err
    assert not load_runs()


def test_comparison_passes_source_data_only_to_methods_that_use_it(bench):
    assert bench("cifar10_c/tent", *TWO_CORRUPTIONS, "TEST.COMPARE_WITH", "cifar10_c/eata") == 0
    assert bench("cifar10_c/tent", *TWO_CORRUPTIONS) == bench("cifar10_c/eata", *TWO_CORRUPTIONS) == 0
    tent, eata, *alone = (result for _, result, _ in load_runs())
    assert eata["used_source_data"] and tent["source_data"] is None
    assert [tent["run_id"], eata["run_id"]] == [result["run_id"] for result in alone]


def test_comparison_resumes_without_rerunning_finished_methods(bench, steps):
    steps.stop_at = (5,)
    keys = (*FOG_ONLY, "CORRUPTION.NUM_EX", 4, "TEST.BATCH_SIZE", 2, "TEST.WITH_SOURCE", True)
    assert [bench("cifar10_c/tent", *keys, "TEST.COMPARE_WITH", "cifar10_c/neo") for _ in range(2)] == [
        130,
        0,
    ]
    assert steps.count == 6 and len(load_runs()) == 3


@pytest.mark.usefixtures("small_digit_dataset", "skip_rendering")
def test_report_shows_images_whose_predictions_changed(bench, capsys, monkeypatch, seen):
    def predict_constant(method, images):
        """Source predicts class 0, and the other method class 1."""
        return torch.eye(10)[int(method.name != "source")].expand(len(images), -1)

    monkeypatch.setattr("tta_methods.base.TTAMethod.forward_and_adapt", predict_constant)
    keys = (*TINY_FIT, "CORRUPTION.TYPE", "haze,bars", "CORRUPTION.NUM_EX", 30, "TEST.COMPARE_WITH", "[]")
    assert bench("quickstart/midea", *keys) == 0
    directory, _, arrays = load_runs()[1]
    ones, zeros = (2 * int((arrays["labels"] == digit).sum()) for digit in (1, 0))
    samples, page = np.load(load_runs()[0][0] / "samples.npz"), directory / "report.html"
    assert ones and zeros and sorted(samples["places"]) == list(range(60))
    first = Image.open(io.BytesIO(samples["jpegs"][: samples["ends"][0]].tobytes()))
    assert np.abs(np.asarray(first)[2::4, 2::4] / 255 - seen[samples["places"][0]] / 255).mean() < 0.02
    assert capsys.readouterr().out.endswith(f"Report: {page}\n")
    assert main(["report", "output"]) == 0
    for text in (page.read_text("utf-8"), Path("output/report.html").read_text("utf-8")):
        assert re.findall(r"<figcaption>midea \w+ (\d+) images", text) == [str(ones), str(zeros)]


def test_format_comparison_reports_losses_and_gains():
    def result(method, *errors):
        return make_result(
            method=method,
            departures=[],
            segments=make_segments(dict(zip("ab", errors, strict=True))),
            mean_error=sum(errors) / 2,
        )

    assert format_comparison([result("source", 30, 50), result("tent", 30, 70), result("keel", 10, 20)]) == (
        "The error is 40.0 % without adapting, and 50.0 % with tent (better on 0 of 2 shifts) and "
        "15.0 % with keel (better on 2 of 2 shifts)."
    )
    assert (
        format_comparison([result("tent", 1, 2), result("keel", 1, 2)])
        == format_comparison([result("source", 1, 2)])
        == ""
    )


@pytest.mark.usefixtures("small_digit_dataset")
def test_quickstart_model_is_independent_of_threads_and_precision(bench):
    before = torch.get_num_threads()
    for threads, precision in ((1, "fp32"), (3, "bf16")):
        torch.set_num_threads(threads)
        keys = (*TINY_FIT, *FOG_ONLY, "CORRUPTION.NUM_EX", 2, "PRECISION", precision, "CKPT_DIR", precision)
        status, after = bench("quickstart/base", *keys, "TEST.REPORT", False), torch.get_num_threads()
        torch.set_num_threads(before)
        assert (status, after) == (0, threads)
    assert len({result["protocol"]["weights"] for _, result, _ in load_runs()}) == 1
