import csv
from pathlib import Path

import pytest

from tests.helpers.commands import TINY_MODELS_PLUGIN, load_runs
from tests.helpers.methods import CLIP_METHODS
from tta_methods import InputError
from tta_methods.benchmark.experiment import Experiment
from tta_methods.benchmark.sweeps.grid import list_shipped_sweeps, read_sweep
from tta_methods.cli import main
from tta_methods.config.loader import parse_overrides
from tta_methods.registry import METHODS, available

SHIPPED_RUNS = {
    "adma/ingredients": 5, "adma/main": 8, "adma/mask_ratio": 7, "adma/targets": 9, "keel/ablation": 10,
    "keel/rivals": 24, "midea/batch_size": 5, "midea/ema": 8, "midea/ingredients": 4, "midea/main": 10,
    "midea/readings": 6,
    "midea/mask_ratio": 4, "midea/mim_weight": 5, "midea/seeds": 6, "keel/situations": 21,
}  # fmt: skip


def read_sweep_text(tmp_path, text, **overrides):
    (tmp_path / "sweep.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    return read_sweep(str(tmp_path / "sweep.yaml"), overrides)


@pytest.mark.parametrize("name", sorted(set(list_shipped_sweeps()) - {"keel/domains"}))
def test_shipped_sweep_runs(name, command):
    keys = ["CORRUPTION.TYPE", "fog", "COTTA.VIEWS", 2, "VIDA.VIEWS", 2, "ADMA.TARGET_MODEL", ""]
    keys += ["CORRUPTION.SKIP_EX", 0, "CORRUPTION.NUM_EX", 3, "MODEL.IMAGE_SIZE", 0]
    overrides = parse_overrides(
        command("cifar10_c/", "BENCHMARK", "cifar10_c", "SOURCE.DATA_DIR", "", *keys)[3:]
    )
    for run in read_sweep(name, overrides):
        assert Experiment(run.cfg).run(run.cfg).skipped_batches == 0
    assert len(load_runs()) == len(read_sweep(name, {"CORRUPTION.TYPE": "fog"})) == SHIPPED_RUNS[name]
    assert main(["leaderboard", "output"]) == 0
    ranked = csv.DictReader(Path("output/ranking.csv").read_text().splitlines())
    variants = [(row["protocol"], row["variant"]) for row in ranked]
    assert (  # This checkpoint has no source statistics, so Keel with and without them is one variant.
        len(set(variants))
        == len(variants)
        == {"midea/seeds": 2, "keel/rivals": 11, "keel/situations": 14}.get(name, SHIPPED_RUNS[name])
    )


def test_domains_sweep_has_every_classification_method(data_dir, checkpoints):
    keys = {"DATA_DIR": data_dir / "source", "SOURCE.DATA_DIR": data_dir / "clean"}
    keys |= {"CORRUPTION.TYPE": "cifar10_c", "MODEL.CKPT_PATH": checkpoints["cifar10_c"]}
    names = [run.cfg.method.name for run in read_sweep("keel/domains", {k: str(v) for k, v in keys.items()})]
    assert set(names) == {name for name in available() if METHODS[name].classifies} - CLIP_METHODS
    assert names.count("source") == 1


def test_read_sweep_treats_lists_as_axes_unless_the_key_takes_a_list(tmp_path):
    text = "rng_seed: [1, 2]\nCORRUPTION:\n  TYPE: [fog, snow]\nGRID:\n- CFG: [folder/tent, folder/sar]\n"
    text += "  OPTIM: {LR: [1e-5, 1]}\n"
    text += "- CFG: folder/source\n  CORRUPTION.SEVERITY: [[1], [1, 2]]\n  RNG_SEED: 7\n"
    cfgs = [run.cfg for run in read_sweep_text(tmp_path, text)]
    assert {(c.model.adaptation, c.rng_seed, c.settings.lr) for c in cfgs[:8]} == {
        (method, seed, lr) for method in ("tent", "sar") for seed in (1, 2) for lr in (1e-5, 1)
    }
    assert [(c.corruption.severity, c.rng_seed) for c in cfgs[8:]] == [((1,), 7), ((1, 2), 7)]
    assert all(c.corruption.type == ("fog", "snow") for c in cfgs)
    assert len(read_sweep_text(tmp_path, text, RNG_SEED="3")) == 6
    for class_prior, count in (("[3, 1]", 1), ("[unknown, balanced]", 2), ("[[3, 1], balanced]", 2)):
        assert len(read_sweep_text(tmp_path, f"CFG: folder/keel\nKEEL.CLASS_SHARES: {class_prior}")) == count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RNG_SEED: [1]", "without CFG"),
        ("GRID:\n  CFG: folder/tent", "without CFG"),
        ("GRID: [folder/tent]", "list of blocks"),
        ("CFG: folder/tent\nRNG_SEED: []", "from 1 to 10,000"),
        ("CFG: folder/tent\nRNG_SEEDS: [1]", "Did you mean 'RNG_SEED'"),
        ("CFG: folder/tent\nCFG: folder/sar", "second time, on line 2"),
        ("CFG: folder/midea\nMIDEA.MASK_RATIO: [0.5, 50]", "cannot be '50'"),
    ],
)
def test_read_sweep_rejects_an_invalid_run(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_sweep_text(tmp_path, text)


def test_sweep_isolates_failures_and_skips_finished_runs(command, capsys):
    Path("sweep.yaml").write_text("CFG: cifar10_c/tent\nCORRUPTION.NUM_EX: [99, 2]\n")
    arguments = [
        "sweep",
        "sweep.yaml",
        "--jobs",
        "2",
        *command("cifar10_c/", "CORRUPTION.TYPE", "fog", *TINY_MODELS_PLUGIN)[3:],
    ]
    assert main(arguments) == 1
    printed = capsys.readouterr().err
    assert "Unfinished: cifar10_c/tent CORRUPTION.NUM_EX 99" in printed and "need 99 images" in printed
    assert len(load_runs()) == 1 and Path("output/ranking.md").exists()
    assert main([*arguments, "--dry-run"]) == 0
    assert capsys.readouterr().out == "cifar10_c/tent CORRUPTION.NUM_EX 99\n"
