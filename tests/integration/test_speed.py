import json
from pathlib import Path

import pytest

from tta_methods import available, create
from tta_methods.benchmark.speed import table
from tta_methods.benchmark.speed.cases import list_all_cases
from tta_methods.benchmark.speed.measure import build_case_config
from tta_methods.cli import main
from tta_methods.contract import make_random_batches
from tta_methods.methods.keel import Keel
from tta_methods.runtime.flops import FlopCounter

SMALL = ["--model", "two_block_vit", "--batch-size", "2", "--seconds", "0.01", "--out", "speed.json"]
KEYS = ["MODEL.IMAGE_SIZE", "32", "TEST.NUM_WORKERS", "1"]


def test_speed_reports_every_measurement_and_reuses_stored_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tta_methods.benchmark.speed.measure.measure_matmul_throughput", lambda *_: 1e15)
    assert main(["speed", "--method", "rmt", *SMALL, *KEYS]) == 0
    (first,) = json.loads(Path("speed.json").read_text())["speed_rows"]
    measurements = (
        "step end_to_end plain median_seconds p99_seconds peak_bytes warm_up_seconds share_of_matrix_rate"
    )
    assert all(first[name] > 0 for name in measurements.split())
    assert main(["speed", "--method", "rmt,sar", *SMALL, *KEYS]) == 0
    again, second = json.loads(Path("speed.json").read_text())["speed_rows"]
    assert again == first and second["method"] == "sar"
    assert capsys.readouterr().out.count("| rmt") == 2


def test_speed_rejects_invalid_input_before_timing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "SpeedBenchmark", None)
    assert main(["speed", "--method", "tent,tnet", *SMALL]) == 1
    Path("speed.json").write_text("my notes")
    assert main(["speed", *SMALL]) == 1
    printed = capsys.readouterr().err
    assert "Did you mean 'tent'" in printed and "is not replaced" in printed
    assert Path("speed.json").read_text() == "my notes"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_list_all_cases_covers_every_method_and_batch_size(on_gpu):
    cases = list_all_cases(on_gpu)
    assert {(case.method, case.batch_size) for case in cases} >= {
        (method, size)
        for method in set(available()) - {"svdp", "memo", "vte", "zero", "tpt", "batclip"}
        for size in (1, 8, 64)
    }
    assert [case.method for case in cases[:6]] == ["keel", "midea", "adma"] * 2
    assert all(case.method == build_case_config(case).model.adaptation for case in cases if case.overrides)


def test_flop_counter_matches_the_analytic_count(model):
    method, tokens, width = create("source", model, engine="plain", device="cpu"), 17, 32
    with FlopCounter() as count:
        method(make_random_batches(1)[0])
    block = 12 * tokens * width**2 + 2 * tokens**2 * width
    assert count.total == 2 * (16 * 3 * 8**2 * width + 2 * block + width * 10)


def test_speed_times_keel_adapting_despite_constant_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tta_methods.benchmark.speed.measure.measure_matmul_throughput", lambda *_: 1e15)
    batches = []
    monkeypatch.setattr(Keel, "train_on_partial_view", lambda _, images, __: batches.append(len(images)))
    assert main(["speed", "--method", "keel", *SMALL, "--batch-size", "8", *KEYS]) == 0
    assert batches and set(batches) == {8}
