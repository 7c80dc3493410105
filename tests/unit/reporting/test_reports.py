import math
import re
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

from tests.helpers.commands import load_runs
from tests.helpers.results import RELEASED_RESULT, SPECIAL_CHARACTERS, store_result, write_ranking
from tta_methods import create
from tta_methods.benchmark.analysis import compute_grad_cam, compute_hog_cells
from tta_methods.cli import main
from tta_methods.contract import make_random_batches
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.io.results import load_results
from tta_methods.reporting.analyses import compute_js_divergence
from tta_methods.reporting.figures import plot_throughput
from tta_methods.reporting.ranking import rank_runs


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_rank_runs_averages_seeds_and_separates_variants_and_protocols():
    store_result("source", 60, method="source", settings={})
    store_result("eata_folder_270101_090000", 99, seed=1)
    for seed, error in enumerate([50, 52, 57], 1):
        store_result(f"deep/er/eata_folder_270102_09000{seed}", error, seed=seed)
    store_result("faster", 55, settings=RELEASED_RESULT["settings"] | {"lr": 0.5})
    store_result("elsewhere", 10, {"samples": 7})
    rows = {(row["variant"], row["mean"]): row for row in write_ranking()}
    assert rows.keys() == {("eata", "53.0"), ("eata (lr 0.5)", "55.0"), ("source", "60.0"), ("eata", "10.0")}
    three, other = rows["eata", "53.0"], rows["eata", "10.0"]
    assert float(three["deviation"]) == pytest.approx(stdev([50, 52, 57]), abs=1e-4)
    assert (three["seeds"], float(three["gain"]), three["rank"]) == ("1 2 3", 60 - fmean([50, 52, 57]), "1")
    assert (other["rank"], other["gain"], other["deviation"]) == ("1", "", "") and other["protocol"] != three[
        "protocol"
    ]
    assert "53.00 ± 3.61" in Path("output/ranking.md").read_text("utf-8")
    assert Path("output/ranking.tex").read_text("utf-8").count("\\begin{tabular}") == 2


def test_published_error_requires_paper_protocol_and_settings():
    paper_protocol = {
        "dataset": "imagenet_c", "subset": "robustbench", "samples": 5000,
        "segments": [f"{name} 5" for name in STANDARD_CORRUPTIONS],
        "model": "vit_base_patch16_224.augreg_in21k_ft_in1k",
        "preprocessing": {"kind": "paper"},
    }  # fmt: skip
    midea = {"method": "midea", "settings": {"mim_over": "head", "lr_per_image": 1.25e-6}, "batch_size": 8}
    store_result("a", 1, paper_protocol, **midea)
    store_result(
        "b", 2, paper_protocol, **midea | {"settings": {"mim_over": "head", "lr_per_image": 3.75e-6}}
    )
    store_result("c", 3, paper_protocol, **midea | {"settings": {"mim_over": "head", "mim_weight": 0.0}})
    store_result("d", 4, paper_protocol | {"preprocessing": {"kind": "checkpoint"}}, **midea)
    store_result("e", 5, paper_protocol | {"samples": 100}, **midea)
    assert [row["published"] for row in sorted(write_ranking(), key=lambda row: row["mean"])] == [
        "38.1",
        "40.2",
        "",
        "",
        "",
    ]
    assert Path("output/ranking.md").read_text("utf-8").count("Those figures are not ours") == 1


def test_renderers_escape_user_text():
    store_result("a", 50, method="=cmd()", description=SPECIAL_CHARACTERS)
    (row,) = write_ranking()
    assert (row["method"], row["variant"]) == ("'=cmd()", f"'=cmd() ({SPECIAL_CHARACTERS})")
    assert r"\<b\>\|\$x_1\$ \\input{a} 50% \[a\](b)" in Path("output/ranking.md").read_text("utf-8")
    assert r"\$x\_1\$ \textbackslash{}input\{a\} 50\%" in Path("output/ranking.tex").read_text("utf-8")
    assert main(["report", "output"]) == 0
    page = Path("output/report.html").read_text("utf-8")
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_report_embeds_all_figures_and_analysis_keeps_predictions(bench):
    keys = ("CORRUPTION.TYPE", "fog,snow", "TEST.FORGETTING", True, "TEST.BATCH_SIZE", 2, "DEVICE", "cpu")
    for ratio, analyse in ((0.5, False), (0.5, True), (0.25, False)):
        assert bench("folder/adma", *keys, "ADMA.MASK_RATIO", ratio, "TEST.ANALYSE", analyse) == 0
    assert np.array_equal(load_runs()[0][2]["confidences"], load_runs()[1][2]["confidences"])
    assert main(["report", "output", "--out", "page"]) == 0
    expected = [
        "stream",
        "corruptions",
        "throughput",
        "forgetting",
        "calibration",
        "logged",
        "ablation-adma-mask_ratio",
        "divergence",
        "activations-1",
    ]
    for suffix in ("png", "pdf"):
        assert sorted(
            path.stem.split("-", 3)[3] for path in Path("page/figures").glob(f"*.{suffix}")
        ) == sorted(expected)
    sources = re.findall(r'(?:src|href)="(.{22})', Path("page/report.html").read_text("utf-8"))
    assert sources == ["data:image/png;base64,"] * len(expected)


def test_plot_throughput_has_plain_log_ticks():
    store_result("slow", 50, images_per_second=3)
    store_result("fast", 60, images_per_second=300, method="source", settings={})
    ((_, _, figure),) = plot_throughput(*rank_runs(load_results("output")))
    figure.draw_without_rendering()
    assert {"5", "10", "200"} <= {label.get_text() for label in figure.axes[0].get_xticklabels()}


def test_load_results_rejects_missing_or_empty_directory(capsys):
    assert main(["leaderboard", "."]) == main(["report", "nowhere"]) == 1
    printed = capsys.readouterr().err
    assert "No finished run" in printed and "No directory at" in printed


def test_js_divergence_matches_definition():
    zeros, ones = np.zeros((4, 3)), np.ones((4, 3))
    assert compute_js_divergence(zeros, zeros) == 0 and compute_js_divergence(zeros, ones) == pytest.approx(
        math.log(2)
    )
    half = np.concatenate([zeros, ones])  # (1, 0) against (½, ½), whose mean is (¾, ¼)
    expected = (math.log(4 / 3) + (math.log(2 / 3) + math.log(2)) / 2) / 2
    assert compute_js_divergence(zeros, half) == pytest.approx(expected)


def test_grad_cam_matches_definition(model):
    (images,) = make_random_batches(2)
    tokens = model.blocks[0](model._pos_embed(model.patch_embed(2 * images - 1)))
    (gradient,) = torch.autograd.grad(
        model.forward_head(model.norm(model.blocks[1](tokens))).amax(1).sum(), tokens
    )
    expected = (gradient[:, 1:].mean(1, keepdim=True) * tokens[:, 1:]).sum(2).relu().view(2, 4, 4)
    actual = compute_grad_cam(create("source", model, device="cpu", precision="fp32").model, images)
    torch.testing.assert_close(actual, expected)


def test_hog_cells_locate_edges():
    images = torch.zeros(1, 3, 32, 48)
    images[..., 11:13, 35:37] = 1
    assert compute_hog_cells(images, (16, 16), (2, 3)).sum(1)[0].nonzero().tolist() == [[1, 4]]
