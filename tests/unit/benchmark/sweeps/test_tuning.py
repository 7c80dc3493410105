import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN, load_runs
from tta_methods.benchmark.sweeps.grid import read_sweep
from tta_methods.benchmark.sweeps.tuning import build_searches, run_searches
from tta_methods.cli import main

SWEEP = (
    "BENCHMARK: cifar10_c\nCFG: [source, tent, neo]\nRNG_SEED: [1, 2]\nCORRUPTION: {TYPE: [fog], NUM_EX: 2}\n"
)


@pytest.mark.parametrize(("best", "trials"), [(1e-3, 6), (2e-4, 6), (0.3, 8), (1e6, 9)])
def test_run_searches_extends_the_range_with_equal_trial_counts(best, trials, command, monkeypatch):
    Path("sweep.yaml").write_text(
        "BENCHMARK: cifar10_c\nCFG: [tent, rem]\nCORRUPTION: {TYPE: [fog], NUM_EX: 2}"
    )
    results = []

    def execute(runs):
        for run in runs:
            error = abs(math.log10(run.cfg.settings.lr / (best if run.cfg.method.name == "tent" else 1e-3)))
            results.append(SimpleNamespace(config_id=run.id, mean_error=error, protocol={}))

    monkeypatch.setattr("tta_methods.benchmark.sweeps.launch.list_finished_runs", lambda _: results)
    options = command("cifar10_c/")[3:]
    searches = build_searches(
        read_sweep("sweep.yaml", dict(zip(options[::2], options[1::2], strict=True))),
        {"CORRUPTION.TYPE": "snow"},
    )
    run_searches(searches, 6, execute)
    assert [len(search.errors) for search in searches] == [trials] * 2
    record = json.loads(searches[0].build_tuned_config().search)
    assert record["is_at_edge"] == (best == 1e6) and len(record["trials"]) == trials
    assert record["is_at_edge"] or searches[0].build_tuned_config().settings.lr == pytest.approx(
        best, rel=0.25
    )


@pytest.mark.parametrize(
    ("test", "tuning", "rounds"),
    [
        ({}, {}, 3),
        ({"CORRUPTION.ROUNDS": "2"}, {}, 6),
        ({"CORRUPTION.SAMPLE": "1"}, {"CORRUPTION.SAMPLE": "-1"}, 1),
        ({}, {"CORRUPTION.ROUNDS": "1"}, 1),
        ({"SETTING": "reset_each_shift"}, {}, 1),
    ],
)
def test_build_searches_repeats_the_tuning_stream_to_the_test_length(test, tuning, rounds, command):
    Path("sweep.yaml").write_text("BENCHMARK: cifar10_c\nCFG: tent\nCORRUPTION.TYPE: [fog, frost, contrast]")
    options = command("cifar10_c/")[3:]
    sweep = read_sweep("sweep.yaml", dict(zip(options[::2], options[1::2], strict=True)) | test)
    (search,) = build_searches(sweep, {"CORRUPTION.TYPE": "snow"} | tuning)
    assert search.build_trial_config(0).corruption.rounds == rounds


def test_tune_then_sweep_records_the_search_in_results(command, capsys):
    Path("sweep.yaml").write_text(SWEEP + "TUNING: {CORRUPTION.SKIP_EX: 2}")
    assert main(["tune", "sweep.yaml", "--trials", "3", *command("cifar10_c/", *TINY_MODELS_PLUGIN)[3:]]) == 0
    assert main(capsys.readouterr().out.splitlines()[-1].split()[1:]) == 0
    results = {(result["method"], result["seed"]): result for _, result, _ in load_runs()}
    assert len(results) == 6 and results["source", 1]["search"] is None
    search = results["tent", 2]["search"]
    lowest_error = min(trial["error"] for trial in search["trials"])
    assert {"OPTIM.LR": results["tent", 2]["settings"]["lr"], "error": lowest_error} in search["trials"]
    assert search["protocol"]["images"] != results["tent", 2]["protocol"]["images"]
    assert Path("output/ranking.md").read_text("utf-8").count("## ") == 1


@pytest.mark.parametrize(
    ("dataset", "tuning", "message"),
    [
        ("cifar10_c", "{CORRUPTION.SKIP_EX: 1}", "shares 1 images with the test stream under fog"),
        ("cifar10_c", "{CORRUPTION.SEVERITY: 3}", "shares 2 images"),
        ("folder", "{CORRUPTION.TYPE: [snow, fog]}", "shares 2 images"),
        ("imagenet_c", "{CORRUPTION.SEVERITY: 1}", "shares 2 images"),
        ("folder", "{OPTIM.LR: 1}", "Unknown key under TUNING"),
        ("folder", "{TEST.BATCH_SIZE: 1}", "cannot set TEST.BATCH_SIZE"),
    ],
)
def test_tune_rejects_a_stream_that_is_not_held_out(dataset, tuning, message, command, capsys):
    Path("sweep.yaml").write_text(SWEEP.replace("cifar10_c", dataset) + f"TUNING: {tuning}")
    assert main(["tune", "sweep.yaml", *command(f"{dataset}/")[3:]]) == 1
    assert message in capsys.readouterr().err and not Path("output").exists()
