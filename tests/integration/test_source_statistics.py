"""Source statistics through `Predictor`, `adapt`, states, exports, runs and sweeps."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers.commands import TINY_FIT, load_runs, read_leaderboard
from tests.helpers.images import make_image
from tests.helpers.patterns import (
    compute_pattern_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
    reduce_contrast,
)
from tta_methods import Predictor, SourceStatistics, compute_source_statistics, create, load_model
from tta_methods.cli import main
from tta_methods.models.checkpoint import save_model
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE

OPTIONS = {"device": "cpu", "precision": "fp32"}
PATTERN_OPTIONS = {"image_size": 16, "mean": 0, "std": 1, **OPTIONS}


def write_statistics(checkpoint, path, first_seed=0):
    pairs = [(make_image(seed), seed % 3) for seed in range(first_seed, first_seed + 16)]
    compute_source_statistics(checkpoint, pairs, **OPTIONS).save(path)


def test_state_continues_without_statistics_argument(tmp_path):
    model, state = create_pattern_classifier(), tmp_path / "state.safetensors"
    statistics = compute_pattern_statistics(model)
    first, second = reduce_contrast(draw_images(draw_labels(32))).split(16)
    with Predictor(
        model, guard=False, source_statistics=statistics, state=state, **PATTERN_OPTIONS
    ) as predictor:
        predictor.method(first)
    assert predictor.method.alignment.is_active
    with Predictor(model, state=state, **PATTERN_OPTIONS) as resumed:
        assert torch.equal(resumed.method(second), predictor.method(second))
    assert SourceStatistics.load(state).compute_hash() == statistics.compute_hash()


def test_state_keeps_statistics_disabled(tmp_path):
    model, state = create_pattern_classifier(), tmp_path / "state.safetensors"
    setattr(model, STATISTICS_ATTRIBUTE, compute_pattern_statistics(model))
    assert Predictor(model, **PATTERN_OPTIONS).method.used_source_data
    for choice in ("none", None):
        with Predictor(model, source_statistics=choice, state=state, **PATTERN_OPTIONS) as predictor:
            assert not predictor.method.used_source_data


def test_adapt_embeds_statistics_and_rejects_others(predict, data_dir, checkpoints, capsys):
    def adapt(*options, model=checkpoints["folder"]):
        return predict(data_dir / "clean", "--method", "keel", *options, model=model)

    write_statistics(checkpoints["folder"], "first.safetensors")
    write_statistics(checkpoints["folder"], "second.safetensors", first_seed=16)
    assert adapt("--source-statistics", "first.safetensors", model=checkpoints["cifar10_c"]) == 1
    assert "of another model" in capsys.readouterr().err
    assert adapt("--method", "tent", "--source-statistics", "first.safetensors") == 1
    assert "tent reads no source statistics" in capsys.readouterr().err
    assert adapt("--source-statistics", "first.safetensors", "--class-shares", "training") == 0
    Path("first.safetensors").rename("moved.safetensors")
    assert adapt() == adapt("--source-statistics", "moved.safetensors") == 0
    for other in ("second.safetensors", "none"):
        assert adapt("--source-statistics", other, "--class-shares", "unknown") == 1
        assert "belongs to other source statistics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method_name", "is_unchanged"), [("source", True), ("norm", False), ("tent", False)]
)
def test_export_keeps_only_valid_statistics(method_name, is_unchanged):
    model = create_pattern_classifier(has_batch_norm=True)
    setattr(model, STATISTICS_ATTRIBUTE, statistics := compute_pattern_statistics(model))
    method = create(method_name, model, mean=0, std=1, **OPTIONS)
    method(reduce_contrast(draw_images(draw_labels(8))))
    exported = create("keel", method.export(), mean=0, std=1, **OPTIONS).source_statistics
    assert torch.equal(exported.input.mean, statistics.input.mean)
    assert torch.equal(exported.class_prior, statistics.class_prior)
    assert (exported.centroids is not None) == bool(exported.layer_moments) == is_unchanged


def test_sweep_marks_statistics_and_follows_their_content(command, data_dir, checkpoints):
    write_statistics(checkpoints["folder"], "statistics.safetensors")
    sweep = {
        "BENCHMARK": "folder",
        "DATA_DIR": str(data_dir / "clean"),
        "MODEL.CKPT_PATH": str(checkpoints["folder"]),
        "CORRUPTION.TYPE": "none",
        "TEST.NUM_WORKERS": 0,
        "GRID": [{"CFG": "source"}, {"CFG": "keel", "SOURCE.STATISTICS": ["statistics.safetensors", "none"]}],
    }
    Path("sweep.yaml").write_text(json.dumps(sweep))
    assert main(["sweep", "sweep.yaml"]) == 0
    marks = [row["marks"] for row in read_leaderboard() if row["method"].startswith("keel")]
    assert sorted("source data" in cell for cell in marks) == [False, True]
    write_statistics(checkpoints["folder"], "statistics.safetensors")
    main(["sweep", "sweep.yaml"])
    assert len(load_runs()) == 3
    write_statistics(checkpoints["folder"], "statistics.safetensors", first_seed=16)
    main(["sweep", "sweep.yaml"])
    assert len({result["run_id"] for _, result, _ in load_runs()}) == len(read_leaderboard()) == 4


def test_run_rejects_statistics_of_another_model_before_source_runs(bench, checkpoints, capsys):
    write_statistics(checkpoints["cifar10_c"], "other.safetensors")
    assert bench("folder/keel", "SOURCE.STATISTICS", "other.safetensors", "TEST.WITH_SOURCE", True) == 1
    assert "of another model" in capsys.readouterr().err
    assert not load_runs()


def test_quick_start_computes_statistics_for_cached_model_without_them(bench, small_digit_dataset):
    options = [*TINY_FIT, "CORRUPTION.TYPE", "haze", "CORRUPTION.NUM_EX", 16, "TEST.REPORT", False]
    assert bench("quickstart/keel", *options, "TEST.WITH_SOURCE", False) == 0
    ((_, expected, _),) = load_runs()
    (checkpoint,) = Path("ckpt").glob("*.safetensors")
    model = load_model(checkpoint)
    delattr(model, STATISTICS_ATTRIBUTE)
    save_model(model, checkpoint)
    content = checkpoint.read_bytes()
    shutil.rmtree("output")
    assert bench("quickstart/keel", *options, "TEST.WITH_SOURCE", False) == 0
    ((_, actual, _),) = load_runs()
    assert actual["used_source_data"]
    assert (actual["source_data"], actual["departures"]) == (expected["source_data"], [])
    assert checkpoint.read_bytes() == content
