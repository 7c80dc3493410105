import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.commands import load_runs
from tests.helpers.images import write_image
from tests.helpers.results import SPECIAL_CHARACTERS, store_result, write_ranking
from tta_methods.cli import main
from tta_methods.io.results import RunResult
from tta_methods.reporting.intervals import RunPredictions, compute_paired_margin, load_run_predictions

IMAGES, CORRUPTIONS = 200, 5


def make_predictions(is_correct):
    rows, images = np.indices(is_correct.shape).reshape(2, -1)
    return RunPredictions(
        is_correct.ravel(),
        np.ones(is_correct.size),
        images,
        rows,
        np.full(is_correct.size, 1 / is_correct.size),
    )


@pytest.mark.parametrize(("seeds", "seed_deviation"), [(1, 0), (3, 0), (5, 0.02)])
def test_paired_margin_has_95_percent_coverage(seeds, seed_deviation):
    """Difficulty and gain vary by image and are shared by all corruptions. Each seed adds an offset."""
    generator, covered = np.random.default_rng(seeds), []
    for _ in range(1000):
        accuracy = generator.uniform(0.3, 0.6, IMAGES) + np.linspace(-0.05, 0.05, CORRUPTIONS)[:, None]
        benefit, draws = generator.choice([-0.2, 0.3], IMAGES), generator.random(accuracy.shape)
        baseline = make_predictions(draws < accuracy)
        pairs = [
            (
                make_predictions(
                    np.where(generator.random(accuracy.shape) < 0.7, draws, 1 - draws)
                    < accuracy + benefit + offset
                ),
                baseline,
            )
            for offset in generator.normal(0, seed_deviation, seeds)
        ]
        gain = 100 * np.mean([run.is_correct.mean() - baseline.is_correct.mean() for run, _ in pairs])
        covered.append(abs(gain - 5) <= compute_paired_margin(pairs))
    assert 0.93 <= np.mean(covered) <= 0.97


def test_paired_margin_ignores_repeated_images():
    first, second = np.random.default_rng(0).random((2, 1, IMAGES)) < 0.5
    once, often = (
        compute_paired_margin([(make_predictions(first.repeat(n, 0)), make_predictions(second.repeat(n, 0)))])
        for n in (1, 15)
    )
    assert (
        once
        == pytest.approx(often)
        == pytest.approx(196 * np.std(1.0 * first - second, ddof=1) / IMAGES**0.5, 1e-3)
    )


def test_ranking_has_intervals_against_any_method_and_flags_seed_independence(bench, balanced_checkpoint):
    for seed in range(30):
        write_image(Path(f"in/{'ab'[seed < 10]}/{('cat', 'dog')[seed % 2]}/{seed}.png"), seed)
    keys = (
        "DATA_DIR",
        "in",
        "MODEL.CKPT_PATH",
        balanced_checkpoint,
        "CORRUPTION.TYPE",
        "a,b,b/haze",
        "TEST.BATCH_SIZE",
        5,
    )
    for name, seed in (("source", 1), ("neo", 1), ("neo", 2)):
        assert bench(f"domains/{name}", *keys, "RNG_SEED", seed) == 0
    directory, result, _ = load_runs()[1]
    run = load_run_predictions(RunResult.from_dict(result, directory))
    assert len(set(run.image_ids)) == 30 and 100 * run.weights @ (1 - run.is_correct) == pytest.approx(
        result["mean_error"]
    )
    (neo,) = [row for row in write_ranking() if row["method"] == "neo"]
    assert float(neo["gain_low"]) < float(neo["gain"]) < float(neo["gain_high"]) and not neo["deviation"]
    text = Path("output/ranking.md").read_text("utf-8")
    assert "(no spread)" in text and "CORRUPTION.SHUFFLE" in text and "± 0.00" not in text
    assert main(["leaderboard", "output", "--against", "neo"]) == 0
    assert f"{-float(neo['gain_high']):+.2f} to {-float(neo['gain_low']):+.2f}" in Path(
        "output/ranking.md"
    ).read_text("utf-8")
    assert main(["leaderboard", "output", "--against", "tnet"]) == 1


def test_latex_has_domain_columns_bold_best_and_citations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"severity": 5, "samples": 9, "round": 1, "calibration_error": 0}
    for method, errors, description in (
        ("tent", (10, 40), ""),
        ("roid", (20, 20), SPECIAL_CHARACTERS),
        ("source", (50, 50), ""),
    ):
        segments = [
            row | {"corruption": name, "error": e} for name, e in zip(("fog", "[a_b]"), errors, strict=True)
        ]
        store_result(
            method, sum(errors) / 2, method=method, segments=segments, settings={}, description=description
        )
    write_ranking()
    text = Path("output/ranking.tex").read_text("utf-8")
    assert (
        r"~\cite{tent} & \textbf{10.0} & 40.0 & 25.0 & $+25.0$" in text
        and "2 corruptions at severity 5" in text
    )
    assert "author = {Wang and others}" in Path("output/ranking.bib").read_text("utf-8")
    if shutil.which("pdflatex"):
        preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
        Path("paper.tex").write_text(preamble + r"\begin{document}\input{output/ranking}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)
