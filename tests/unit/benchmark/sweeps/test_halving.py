import json
import math
from pathlib import Path

import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN
from tta_methods.benchmark.experiment import Experiment
from tta_methods.benchmark.stream import Stream
from tta_methods.benchmark.sweeps import halving, trial
from tta_methods.benchmark.sweeps.grid import read_sweep
from tta_methods.benchmark.sweeps.launch import get_log_directory
from tta_methods.benchmark.sweeps.tuning import build_searches, format_summary_rows, run_searches
from tta_methods.cli import main
from tta_methods.config.loader import load_config
from tta_methods.errors import Stopped

SWEEP = (
    "BENCHMARK: cifar10_c\nCFG: [source, tent]\nCORRUPTION: {TYPE: [fog], NUM_EX: 2}\nTEST.BATCH_SIZE: 1\n"
)


@pytest.fixture
def create_searches(command):
    def create(tuning_values, **overrides):
        Path("sweep.yaml").write_text(SWEEP)
        options = command("cifar10_c/")[3:]
        runs = read_sweep("sweep.yaml", dict(zip(options[::2], options[1::2], strict=True)) | overrides)
        tuning_values = {"CORRUPTION.TYPE": "snow", "CORRUPTION.ROUNDS": 6} | tuning_values
        return halving.convert_to_halving(build_searches(runs, tuning_values))

    return create


@pytest.fixture
def short_rungs(monkeypatch):
    monkeypatch.setattr(halving, "MIN_RUNG_IMAGES", 1)
    monkeypatch.setattr(halving, "MIN_RUNG_BATCHES", 1)


@pytest.fixture
def trial_cfg(command, balanced_checkpoint, monkeypatch):
    monkeypatch.setattr(trial, "_pixel_caches", {})
    keys = ("CORRUPTION.TYPE", "fog,snow", "CORRUPTION.NUM_EX", 4, "CORRUPTION.ROUNDS", 3, "OPTIM.LR", 0.1)
    arguments = command("cifar10_c/tent", *keys, "TEST.BATCH_SIZE", 1, "MODEL.CKPT_PATH", balanced_checkpoint)
    return load_config("cifar10_c/tent", arguments[3:])


def test_split_into_rungs_gives_each_rung_the_same_fraction_of_every_domain(trial_cfg):
    stream, rungs = trial.split_into_rungs(Experiment(trial_cfg).stream, "")
    slices = [
        (rung, samples.domains[0].corruption, samples.sample_indices.images.tolist())
        for rung, samples in zip(rungs, stream.segment_samples, strict=True)
    ]
    expected = [(0, [0]), (1, [1, 2]), (2, [3]), (2, [0, 1]), (3, [2, 3]), (3, [0, 1, 2, 3])]
    assert slices == [(rung, name, images) for rung, images in expected for name in ("fog", "snow")]


def test_run_trial_continues_from_its_state_after_a_rung_or_a_signal(trial_cfg, steps, monkeypatch):
    decoded_chunks = []
    read_chunk = Stream._read_chunk
    monkeypatch.setattr(Stream, "_read_chunk", lambda *args: decoded_chunks.append(args) or read_chunk(*args))
    paused, uninterrupted = Path("paused"), Path("uninterrupted")
    steps.stop_at = (4,)
    trial.run_trial(trial_cfg, 0, paused)
    with pytest.raises(Stopped):
        trial.run_trial(trial_cfg, 1, paused)
    step_counts = []
    for rung in (1, 1, 2, 3):
        trial.run_trial(trial_cfg, rung, paused)
        step_counts.append(steps.count)
    assert step_counts == [6, 6, 12, 24]

    decoded_chunks.clear()
    trial.run_trial(trial_cfg, 3, uninterrupted)
    assert not decoded_chunks
    assert trial.read_trial_progress(paused) == trial.read_trial_progress(uninterrupted)
    assert (paused / "values.jsonl").read_text() == (uninterrupted / "values.jsonl").read_text()


@pytest.mark.parametrize(
    ("max_stable_lrs", "expected_lr"),
    [
        ((1, 1, 1, 1), 1e-2),
        ((1, 2e-3, 2e-3, 2e-3), 1e-3),
        ((1, 1, 5e-3, 5e-3), 3.16e-3),
        ((1, 1, 1, 5e-3), 3.16e-3),
    ],
    ids=["stable", "collapses_in_rung_2", "collapses_in_rung_3", "collapses_in_rung_4"],
)
def test_halving_avoids_late_collapse_with_a_third_of_the_passes(
    max_stable_lrs, expected_lr, create_searches, short_rungs
):
    fractions = {}

    def execute(runs):
        for run in runs:
            lr = getattr(run.cfg.settings, "lr", 1)
            errors = [90 if lr > limit else 20 + abs(math.log10(lr / 1e-2)) for limit in max_stable_lrs]
            errors[-1] += 5  # sampling noise, which must not select the lower rate
            content = {"format_version": 1, "errors": errors[: run.rung + 1], "protocol": {}}
            get_log_directory(run).mkdir(parents=True, exist_ok=True)
            (get_log_directory(run) / trial.PROGRESS_FILE).write_text(json.dumps(content))
            fractions[run.cfg.method.name, lr] = trial.RUNG_FRACTIONS[run.rung]

    searches = create_searches({})
    tent = searches[1]
    run_searches(searches, 6, execute)
    assert tent.build_tuned_config().settings.lr == expected_lr
    assert fractions.pop(("source", 1)) == 1 and sum(fractions.values()) == pytest.approx(6 / 3)
    assert ("projected from 50%" in format_summary_rows([tent])[0]["Error %"]) == (
        max_stable_lrs[2:] == (1, 5e-3)
    )


@pytest.mark.parametrize(
    ("tuning_values", "overrides", "reason"),
    [
        ({"CORRUPTION.ROUNDS": 5}, {}, "has 10 images, and successive halving needs 12"),
        ({"CORRUPTION.TYPE": "snow,frost", "CORRUPTION.ROUNDS": 3}, {}, "has a domain of 6 images"),
        ({}, {"SETTING": "correlated"}, "is ordered by class"),
        (
            {"CORRUPTION.TYPE": "snow,frost", "CORRUPTION.ROUNDS": 1},
            {"SETTING": "reset_each_shift"},
            "resets",
        ),
    ],
)
def test_convert_to_halving_keeps_the_full_search_for_unsuitable_streams(
    tuning_values, overrides, reason, create_searches, short_rungs, caplog
):
    caplog.set_level("INFO", "tta_methods")
    assert {search.strategy for search in create_searches(tuning_values, **overrides)} == {"full"}
    assert reason in caplog.text


def test_tune_records_its_strategy_and_repeats_no_rung(command, short_rungs, capsys):
    Path("sweep.yaml").write_text(SWEEP + "TUNING: {CORRUPTION.SKIP_EX: 2, CORRUPTION.ROUNDS: 6}")
    arguments = [
        "tune",
        "sweep.yaml",
        "--trials",
        "3",
        "--jobs",
        "2",
        *command("cifar10_c/", *TINY_MODELS_PLUGIN)[3:],
    ]
    assert main(arguments) == 0 and "rung 4 of 4" in capsys.readouterr().err
    tuned_text = Path("output/tuned/tent.yaml").read_text()
    record = json.loads(load_config("output/tuned/tent.yaml").search)
    assert record["strategy"] == "halving" and not list(Path("output").rglob("state.safetensors"))
    assert sorted(len(entry["rung_errors"]) for entry in record["trials"])[-3:] == [2, 3, 4]
    assert main(arguments) == 0 and "rung" not in capsys.readouterr().err
    assert Path("output/tuned/tent.yaml").read_text() == tuned_text
    assert main([*arguments, "--search", "full"]) == 0
    assert json.loads(load_config("output/tuned/tent.yaml").search)["strategy"] == "full"
