import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import tta_methods
from tests.helpers.commands import TINY_FIT, load_runs, read_leaderboard
from tests.helpers.images import write_image
from tests.helpers.methods import CLIP_METHODS
from tests.helpers.paths import REPOSITORY_ROOT
from tta_methods.cli import main
from tta_methods.config.loader import load_config
from tta_methods.config.yaml_files import list_shipped_configs
from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS

FOG_ONLY = ("CORRUPTION.TYPE", "fog")
# A random model passes no filter, and the slowest teachers would move by less than rounding in one step.
FAST_ADAPTATION = {
    "adacontrast": ("ADACONTRAST.QUEUE_LENGTH", 8),
    "deyo": ("DEYO.ENTROPY_MARGIN", 1.1, "DEYO.DROP_MARGIN", 0, "OPTIM.LR", 1),
    "dpcore": ("DPCORE.FIRST_STEPS", 2, "DPCORE.THRESHOLD", 9),
    "foa": ("FOA.POPULATION", 2),
    "memo": ("MEMO.VIEWS", 2),
    "rotta": ("ROTTA.UPDATE_EVERY", 3, "ROTTA.EMA", 0.5),
    "cotta": ("COTTA.VIEWS", 2, "COTTA.EMA", 0.5),
    "midea": ("MIDEA.EMA_OTHER", 0.5),
    "scalar": ("SCALAR.EMA_OTHER", 0.5),
    "eata": ("EATA.ENTROPY_MARGIN", 1.1),
    "keel": ("KEEL.MAX_CLASS_IMBALANCE", 1000),
    "sar": ("SAR.ENTROPY_MARGIN", 1.1, "OPTIM.LR", 1),
    "vida": ("VIDA.VIEWS", 2, "VIDA.EMA", 0.5),
}
BENCHMARK = REPOSITORY_ROOT / "benchmark.py"


@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if name.startswith(("cifar", "folder", "imagenet_c"))]
)
def test_shipped_config_runs_and_adapts(name, bench, request):
    method = load_config(name).model.adaptation
    keys = ("CORRUPTION.TYPE", "fog,fog", "CORRUPTION.NUM_EX", 3, "PRECISION", "fp32")
    if method in CLIP_METHODS:
        keys += ("MODEL.CKPT_PATH", request.getfixturevalue("clip_directory"), "CLIP.PROMPT_MODE", "custom")
    assert bench(name, *keys, *FAST_ADAPTATION.get(method, ())) == 0
    ((directory, result, arrays),) = load_runs()
    assert result["format_version"] == 1 and result["skipped_batches"] == 0
    assert [(s["corruption"], s["severity"], s["samples"]) for s in result["segments"]] == [("fog", 5, 3)] * 2
    is_repeated = name.endswith(
        ("/pea", "/input_alignment")
    )  # a repeated batch leaves their averages unchanged
    assert np.array_equal(*arrays["confidences"]) == (
        is_repeated or method in ("source", "norm", "lame", "zero")
    )
    assert "mean error" in (directory / "log.txt").read_text()


def test_run_reports_a_fallback_to_the_source_model(bench, balanced_checkpoint):
    for seed in range(120):
        write_image(Path(f"varied/cat/{seed}.png"), seed)
    keys = (
        "DATA_DIR",
        "varied",
        "MODEL.CKPT_PATH",
        balanced_checkpoint,
        "CORRUPTION.TYPE",
        "none",
        "TEST.BATCH_SIZE",
        4,
    )
    assert bench("folder/tent", *keys, "OPTIM.LR", 1, "GUARD.ENABLED", True, "TEST.WITH_SOURCE", True) == 0
    (_, _, source), (_, result, guarded) = load_runs()
    same = (source["confidences"] == guarded["confidences"])[0]
    assert result["fallbacks"] == 1 and 40 < result["images_from_source"] < 100
    assert same[-result["images_from_source"] :].all() and not same[4 : -result["images_from_source"]].any()
    assert result["share_from_source"] == (fraction := result["images_from_source"] / 120)
    assert f"modified: lr 1, guarded; fallbacks: 1; {100 * fraction:.0f} % predicted by Source" in [
        row["marks"] for row in read_leaderboard()
    ]


@pytest.mark.usefixtures("small_digit_dataset", "skip_rendering")
def test_quickstart_fits_once_and_compares_source_midea_and_keel(bench, capsys):
    for is_first_run in (True, False):
        assert (
            bench(
                "quickstart/midea", *TINY_FIT, *FOG_ONLY, "CORRUPTION.NUM_EX", 20, "TEST.REPORT", is_first_run
            )
            == 0
        )
        printed = capsys.readouterr()
        assert ("Training" in printed.err) == ("Report: " in printed.out) == is_first_run
        assert "gain over source" in printed.out and "without adapting" in printed.out
    assert [result["method"] for _, result, _ in load_runs()] == ["source", "midea", "keel"] * 2
    assert (
        load_runs()[2][1]["settings"]["class_shares"] == "unknown"
        and (load_runs()[1][0] / "report.html").exists()
    )
    settings = load_runs()[1][1]["settings"]
    assert settings["mim_weight"] > 0 and settings["consistency_weight"] > 0 and settings["dual_ema"]


def test_gradual_run_has_131_segments_and_a_consistent_leaderboard(bench):
    assert bench("imagenet_c/tent", "SETTING", "gradual", "TEST.WITH_SOURCE", True, "OPTIM.LR", 0.1) == 0
    expected = [("gaussian_noise", s) for s in (5, 4, 3, 2, 1)]
    expected += [(name, s) for name in STANDARD_CORRUPTIONS[1:] for s in (1, 2, 3, 4, 5, 4, 3, 2, 1)]
    assert len(expected) == 131
    rows, means = {row["method"]: row for row in read_leaderboard()}, {}
    for _, result, arrays in load_runs():
        assert [(s["corruption"], s["severity"]) for s in result["segments"]] == expected
        assert arrays["labels"].tolist() == [979, 441, 980]
        errors, row = 100 * (arrays["predictions"] != arrays["labels"]), rows[result["method"]]
        assert len(set(errors.mean(1))) > 1
        for name in STANDARD_CORRUPTIONS:
            assert float(row[name]) == pytest.approx(
                errors[[c == name for c, _ in expected]].mean(), abs=1e-4
            )
        means[result["method"]] = errors.mean()
        assert (float(row["mean"]), result["mean_error"]) == pytest.approx([errors.mean()] * 2, abs=1e-4)
        assert float(row["gain"]) == pytest.approx(means["source"] - errors.mean(), abs=1e-4)
        assert float(row["images_per_second"]) > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_run_equals_a_manual_loop(workers, bench, data_dir, checkpoints):
    options = (
        "CORRUPTION.TYPE",
        "snow,fog",
        "CORRUPTION.SEVERITY",
        "5,1",
        "TEST.BATCH_SIZE",
        3,
        "OPTIM.LR",
        0.01,
    )
    assert bench("cifar100_c/adma", *options, "TEST.NUM_WORKERS", workers, "DEVICE", "cpu") == 0
    expected = []
    for rows in (slice(16, 20), slice(0, 4)):  # a fresh method for each severity
        method = tta_methods.create(
            "adma", tta_methods.load_model(checkpoints["cifar100_c"]), lr=0.01, device="cpu"
        )
        for name in ("snow", "fog"):
            pixels = np.load(data_dir / f"CIFAR-100-C/{name}.npy")[rows]
            images = torch.stack([to_tensor(Image.fromarray(image)) for image in pixels])
            expected.append(torch.cat([method(batch) for batch in images.split(3)]).argmax(1).tolist())
    assert load_runs()[0][2]["predictions"].tolist() == expected
    assert expected[0] != expected[1]


def test_stored_config_reproduces_the_run(bench):
    assert bench("folder/midea", "CORRUPTION.TYPE", "snow,fog", "MIDEA.LR_PER_IMAGE", 0.01) == 0
    assert main(["run", "--cfg", str(load_runs()[0][0] / "config.yaml")]) == 0
    (_, first, first_arrays), (_, second, second_arrays) = load_runs()
    assert (first["protocol"], first["settings"]) == (second["protocol"], second["settings"])
    assert np.array_equal(first_arrays["predictions"], second_arrays["predictions"])


def test_leaderboard_separates_protocols_and_escapes_formulas(bench):
    assert bench("imagenet_c/source", *FOG_ONLY) == 0
    assert bench("imagenet_c/tent", *FOG_ONLY, "DESC", "=cmd()") == 0
    Path("output/foreign").mkdir()
    Path("output/foreign/result.json").write_text("[]")
    assert bench("imagenet_c/tent", *FOG_ONLY, "MODEL.PREPROCESSING", "paper") == 0
    source, same, other = read_leaderboard()
    assert source["protocol"] == same["protocol"] != other["protocol"]
    assert (same["description"], same["preprocessing"], same["rank"]) == ("'=cmd()", "checkpoint", "2")
    assert (other["gain"], other["preprocessing"], other["rank"]) == ("", "paper", "1")


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (
            "cifar10_c/midea",
            ["DATA_DIR", "."],
            "CIFAR-10-C.tar (2.9 GB) from https://zenodo.org/records/2535967",
        ),
        ("cifar10_c/midea", ["MODEL.CKPT_PATH", ""], "tta-bench fit cifar10"),
        ("cifar10_c/midea", ["MODEL.CKPT_PATH", "gone.t7"], "No checkpoint at"),
        ("folder/midea", ["DATA_DIR", "."], "one directory per class"),
        ("folder/midea", ["CORRUPTION.NUM_EX", 10], "need 10 images"),
        ("folder/rmt", ["SOURCE.DATA_DIR", ""], "Set SOURCE.DATA_DIR"),
        ("cifar10_c/tent", ["TEST.FORGETTING", True], "needs TEST.CLEAN_DIR"),
        ("cifar10_c/tent", ["--dialect", "cotta"], "must come before"),
        ("cifar10_c/tent", ["MODEL.IMAGE_SIZE", 100_000], "less than or equal to 4096"),
        ("cifar10_c/tent", ["CORRUPTION.ROUNDS", 10**11], "less than or equal to 10000"),
        ("cifar10_c/scalar", ["SCALAR.QUEUE_LENGTH", 10**15], "Out of memory"),
        ("imagenet_c/midea", ["SETTING", "gradual", "CORRUPTION.SEVERITY", "4,5"], "takes one"),
    ],
)
def test_run_rejects_invalid_input_before_creating_output(name, overrides, message, bench, capsys):
    assert bench(name, *overrides) == 1
    assert message in capsys.readouterr().err
    assert not Path("output").exists()


@pytest.mark.parametrize("name", ["folder/source", "imagenet_c/source"])
def test_run_names_a_corrupt_image_from_a_worker(name, bench, data_dir, capsys):
    is_image_folder = name.startswith("folder")
    shutil.copytree(
        data_dir / ("clean" if is_image_folder else "ImageNet-C/fog"),
        "mine" if is_image_folder else "mine/ImageNet-C/fog",
    )
    broken = max(path for path in Path("mine").glob("*/*" if is_image_folder else "*/fog/5/*/*"))
    broken.write_bytes(b"not an image")
    assert bench(name, *FOG_ONLY, "DATA_DIR", "mine", "TEST.NUM_WORKERS", 2) == 1
    printed = capsys.readouterr().err
    assert broken.name in printed and "Traceback" not in printed


def test_benchmark_script_explains_missing_data(tmp_path):
    command = [sys.executable, BENCHMARK, "--cfg", BENCHMARK.parent / "cfgs/imagenet_c/midea.yaml"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.count("\n") == 1
    assert "ImageNet-C lacks gaussian_noise/5" in process.stderr
    assert (
        "`tta-bench fetch`" in process.stderr
        and "noise.tar, blur.tar, weather.tar, digital.tar" in process.stderr
    )


def test_list_command_prints_methods_and_configs(capsys):
    assert main(["list"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in [*tta_methods.available(), "quickstart/", "midea_bs1"])
