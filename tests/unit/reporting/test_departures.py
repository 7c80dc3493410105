"""A method's name means the published method, and every output flags a departure from it."""

import json
from pathlib import Path

import pytest

from tests.helpers.commands import load_runs, read_leaderboard, read_prediction_rows
from tests.helpers.images import write_image
from tta_methods import load_model
from tta_methods.cli import main
from tta_methods.config.loader import load_config
from tta_methods.models.checkpoint import save_model

SHORT_STREAM = ("CORRUPTION.TYPE", "fog", "CORRUPTION.NUM_EX", 4, "TEST.BATCH_SIZE", 2)


def render_rankings():
    assert main(["leaderboard", "output"]) == 0
    return [Path(f"output/ranking.{suffix}").read_text("utf-8") for suffix in ("tex", "md", "csv")]


def remove_recorded_departures():
    """Rewrite each result as release 0.4.0 stored it."""
    for directory, result, _ in load_runs():
        result.pop("departures", None)
        (directory / "result.json").write_text(json.dumps(result))


@pytest.mark.parametrize("method", ["midea", "adma"])
@pytest.mark.parametrize(
    ("dataset", "overrides", "expected"),
    [
        ("imagenet_c", ("MODEL.ARCH", "test_vit"), 1),
        ("cifar10_c", ("MODEL.CKPT_PATH", "mine.safetensors"), 1),
        ("folder", (), 0.045),
        ("domains", (), 0.045),
    ],
)
def test_config_enables_gate_only_where_stated(method, dataset, overrides, expected):
    assert load_config(f"{dataset}/{method}", overrides).settings.max_class_imbalance == expected


def test_paper_config_trains_on_another_model_and_reports_collapse(bench, checkpoints, capsys):
    model = load_model(checkpoints["cifar10_c"])
    model.head.bias.data[2] = 50  # every prediction is class 2
    save_model(model, Path("biased.safetensors"))
    for index in range(60):
        write_image(Path("images", ("airplane", "bird", "cat", "dog")[index % 4], f"{index}.png"), index)
    stream = ("CORRUPTION.DATASET", "folder", "DATA_DIR", "images", "CORRUPTION.TYPE", "none")
    overrides = ("MODEL.CKPT_PATH", "biased.safetensors", "TEST.BATCH_SIZE", 20, "TEST.WITH_SOURCE", True)
    assert bench("cifar10_c/midea", *stream, *overrides) == 0
    result = load_runs()[-1][1]
    assert not result.get("held_batches") and result["segments"][0]["collapsed"]
    assert "with midea (collapsed)" in capsys.readouterr().out
    assert all("collapsed" in text and "modified" not in text for text in render_rankings())


@pytest.mark.usefixtures("skip_rendering")
def test_every_output_counts_gated_updates_against_total(bench, capsys):
    assert bench("cifar10_c/midea", *SHORT_STREAM, "MIDEA.MAX_CLASS_IMBALANCE", 0, "TEST.REPORT", True) == 0
    ((directory, result, _),) = load_runs()
    outputs = [" ".join(capsys.readouterr().out.split()), read_leaderboard()[0]["marks"], *render_rankings()]
    outputs.append((directory / "report.html").read_text("utf-8"))
    for text in outputs:
        assert "2 of 2 updates skipped by the gate" in text and "modified: update gate" in text
    assert r"MiDEA (modified)~\cite{midea}\textsuperscript{a}" in outputs[2]
    assert result["departures"] == ["update gate (max_class_imbalance 0)"]


def test_ranking_sums_skipped_updates_over_seeds_of_mixed_stream(bench):
    stream = ("CORRUPTION.TYPE", "fog,snow", "CORRUPTION.NUM_EX", 3, "SETTING", "mixed_domains")
    for seed in (1, 2):
        overrides = ("TEST.BATCH_SIZE", 2, "OPTIM.STEPS", 2, "MIDEA.MAX_CLASS_IMBALANCE", 0, "RNG_SEED", seed)
        assert bench("cifar10_c/midea", *stream, *overrides) == 0
    assert all("12 of 12 updates skipped by the gate" in text for text in render_rankings())


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ("folder/midea", (), "lr_per_image 2.5e-05, restore 0.002, update gate (max_class_imbalance 0.045)"),
        ("cifar10_c/midea", ("MIDEA.MIM_WEIGHT", 0), "mim_weight 0"),
        ("cifar10_c/midea_u", ("DESC", "other"), "lr_per_image 7.5e-06"),
        ("cifar10_c/tent", ("OPTIM.LR", 0.5, "SEARCH", '{"trials": []}'), "tuned, lr 0.5"),
        ("cifar10_c/tent", ("GUARD.ENABLED", True), "guarded"),
        ("cifar10_c/tent", ("MODEL.BATCH_NORM", "pooled"), "pooled batch norms"),
        ("cifar10_c/tent", ("TEST.BUDGET", 1), "within 1 passes"),
        ("cifar10_c/tent", ("OPTIM.STEPS", 2, "MODEL.EPISODIC", True), "episodic, 2 steps per batch"),
        ("cifar10_c/tent", ("MODEL.RESET_AFTER_NUM_UPDATES", 5), "reset every 5 updates"),
        ("cifar10_c/keel", ("KEEL.CLASS_SHARES", "balanced"), "class_shares balanced"),
        ("folder/eata", ("EATA.FISHER_WEIGHT", "none", "SOURCE.DATA_DIR", ""), "no source data"),
    ],
)
def test_ranking_flags_departure_in_current_and_stored_results(bench, config, overrides, expected):
    assert bench(config, *SHORT_STREAM, *overrides) == 0
    recorded = render_rankings()
    assert " (modified)" in recorded[0]
    assert f"modified: {expected}" in read_prediction_rows("output/ranking.csv")[0]["marks"].split("; ")
    remove_recorded_departures()
    assert render_rankings() == recorded


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        *(
            (name, (), [])
            for name in ("imagenet_c/midea_u", "imagenet_c/midea_bs1", "cifar10_c/adma_released")
        ),
        *((name, (), []) for name in ("folder/rdumb", "folder/tent", "acdc/tent", "label_maps/keel")),
        ("imagenet_c/midea", ("MODEL.ARCH", "test_vit", "OPTIM.LR", "1e-5"), []),
        ("imagenet_c/eta", ("EATA.DIVERSITY_MARGIN", "0.05"), []),
        ("imagenet_c/tent", ("PRECISION", "int8"), ["int8"]),
        ("imagenet_c/rmt", (), ["lr 0.0001"]),
        ("acdc/midea", (), ["lr 0.0001", "mim_weight 0.1", "mim_over channels"]),
    ],
)
def test_find_config_departures_compares_with_published_recipe(config, overrides, expected):
    from tta_methods.config.departures import find_config_departures

    assert find_config_departures(load_config(config, overrides)) == expected


@pytest.mark.parametrize(("model", "is_flagged"), [("resnet50", True), ("vit_base_patch16_224", False)])
def test_ranking_flags_m2a_version_1_unless_model_has_no_batch_norms(bench, model, is_flagged):
    assert bench("cifar10_c/m2a", *SHORT_STREAM) == 0
    remove_recorded_departures()
    ((directory, result, _),) = load_runs()
    result |= {"method_version": 1, "protocol": result["protocol"] | {"model": model}}
    (directory / "result.json").write_text(json.dumps(result))
    assert ("source statistics" in render_rankings()[0]) == is_flagged


@pytest.mark.usefixtures("skip_rendering")
def test_check_table_flags_tuned_settings(tmp_path, monkeypatch, checkpoints, capsys):
    monkeypatch.chdir(tmp_path)
    for index in range(4):
        write_image(Path("images", f"{index}.png"), index)
    options = ["--model", str(checkpoints["cifar10_c"]), "--methods", "adma", "TEST.NUM_WORKERS", "0"]
    assert main(["check", "images", *options]) == 0
    assert "lr 3e-05, update gate (max_class_imbalance 0.045)" in capsys.readouterr().out


def test_adapt_logs_departures_and_counts_gated_updates_of_this_call(predict, capsys):
    for image_count, expected in ((4, "skipped 2 of 2 updates"), (6, "skipped 1 of 1 updates")):
        for index in range(image_count):
            write_image(Path("images", f"{index}.png"), index)
        assert predict("images", "--method", "midea", "MIDEA.MAX_CLASS_IMBALANCE", 0) == 0
        log = capsys.readouterr().err
        assert expected in log and "midea is modified from the published method: lr_per_image" in log
