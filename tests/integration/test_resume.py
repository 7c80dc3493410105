import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.commands import load_runs, read_leaderboard, simulate_full_disk
from tests.helpers.images import make_noise, write_image
from tta_methods.data.corruptions.imagenet_c import corrupt_image
from tta_methods.data.datasets.imagenet_c import load_robustbench_image_names

# A GPU's gradients differ in their last bits from run to run.
STREAM = ("TEST.BATCH_SIZE", 3, "DEVICE", "cpu", "PRECISION", "fp32")
HIGH_LR_SETTINGS = {
    "midea": ("OPTIM.LR", 0.01),
    "adma": ("OPTIM.LR", 0.001, "ADMA.RESTORE", 0.01, "ADMA.MASKING", "random"),
    "cotta": ("OPTIM.LR", 0.01, "COTTA.VIEWS", 2, "COTTA.EMA", 0.5),
}


def read_checkpoint_position():
    for path in Path("output").glob("*/state.safetensors"):
        with path.open("rb") as file:  # once: the run may replace it at any moment
            header = file.read(int.from_bytes(file.read(8), "little"))
        return int(re.search(rb'\\"done\\": (\d+)', header)[1])  # parsing the JSON is too slow for polling
    return 0


def wait_until(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.005)


def assert_equal_runs(first, second):
    for name in ("predictions", "confidences"):
        assert np.array_equal(first[2][name], second[2][name])
    same = ("segments", "skipped_batches", "clean_error_before", "clean_error_after", "protocol", "run_id")
    assert [first[1][key] for key in same] == [second[1][key] for key in same]


@pytest.mark.parametrize("method", HIGH_LR_SETTINGS)
def test_resume_after_ten_random_kills_gives_identical_predictions(method, launch, bench):
    arguments = (
        f"cifar100_c/{method}",
        *STREAM,
        *HIGH_LR_SETTINGS[method],
        "CORRUPTION.ROUNDS",
        2,
        "TEST.SAVE_EVERY",
        0,
    )
    assert bench(*arguments, "TEST.SAVE_EVERY", 300) == 0
    generator = random.Random(method)
    for _ in range(10):
        before, process = read_checkpoint_position(), launch(*arguments)
        wait_until(lambda before=before: read_checkpoint_position() > before, process)
        time.sleep(generator.uniform(0, 0.04))  # in a step, or in a save
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert bench(*arguments, "TEST.SAVE_EVERY", 300) == 0
    uninterrupted, resumed = load_runs()
    assert (resumed[0] / "log.txt").read_text().count("Resuming") == 10
    assert_equal_runs(resumed, uninterrupted)
    assert len({(run[0] / "values.jsonl").read_text().count("\n") for run in (resumed, uninterrupted)}) == 1
    assert len(np.unique(resumed[2]["confidences"][[0, 15]])) == 8  # it did adapt
    assert sorted(p.name for p in resumed[0].iterdir() if p.name != ".lock") == [
        "config.yaml", "log.txt", "predictions.npz", "result.json", "values.jsonl"
    ]  # fmt: skip


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_run_saves_a_checkpoint_on_a_process_group_signal(signal_number, launch, bench):
    arguments = (
        "cifar100_c/midea",
        *STREAM,
        *HIGH_LR_SETTINGS["midea"],
        "TEST.NUM_WORKERS",
        2,
    )
    process = launch(*arguments)
    wait_until(lambda: any("error" in log.read_text() for log in Path().glob("output/*/log.txt")), process)
    os.killpg(process.pid, signal_number)
    process.join()
    assert process.exitcode == 128 + signal_number and read_checkpoint_position() >= 4
    assert bench(*arguments) == bench(*arguments, "TEST.NUM_WORKERS", 0) == 0
    assert_equal_runs(*load_runs())


@pytest.mark.parametrize(
    "keys",
    [
        ("SETTING", "reset_each_shift"),
        ("SETTING", "mixed_domains"),
        ("MODEL.RESET_AFTER_NUM_UPDATES", 5, "OPTIM.STEPS", 2),
        ("OPTIM.LR", 1e30),  # updates are skipped
        ("PRECISION", "bf16", "TEST.FORGETTING", True),
        ("ENGINE", "plain"),
    ],
    ids=str,
)
def test_resume_is_exact_for_every_protocol(keys, bench, steps):
    arguments = ("folder/midea", *STREAM, *HIGH_LR_SETTINGS["midea"], "CORRUPTION.TYPE", "fog,snow", *keys)
    steps.stop_at = (1, 3, 4, 6)
    assert [bench(*arguments) for _ in range(6)] == [130] * 4 + [0, 0]
    assert steps.count == 12
    assert_equal_runs(*load_runs())


def test_changed_config_or_model_starts_a_new_run(bench, steps, checkpoints):
    arguments, steps.stop_at = ("cifar10_c/tent", *STREAM, "CORRUPTION.TYPE", "fog"), (1,)
    assert bench(*arguments) == 130
    weights = bytearray(checkpoints["cifar10_c"].read_bytes())
    weights[-4] ^= 1
    Path("other.safetensors").write_bytes(weights)
    changes = [
        ("OPTIM.LR", 0.1),
        ("RNG_SEED", 2),
        ("PRECISION", "bf16"),
        ("MODEL.CKPT_PATH", "other.safetensors"),
    ]
    for change in changes:
        assert bench(*arguments, *change) == 0
    assert steps.count == 1 + 4 * 2 and read_checkpoint_position() == 3
    assert bench(*arguments, "TEST.NUM_WORKERS", 1) == 0
    assert steps.count == 10 and len(load_runs()) == 5


def test_resume_does_not_rerun_source(bench, steps, capsys):
    arguments, steps.stop_at = (
        ("cifar10_c/tent", *STREAM, "CORRUPTION.TYPE", "fog", "TEST.WITH_SOURCE", True),
        (3,),
    )
    assert [bench(*arguments), bench(*arguments)] == [130, 0]
    assert steps.count == 4 and "gain over source" in capsys.readouterr().out


def test_run_saves_a_checkpoint_before_a_corrupt_image(bench, steps, data_dir, capsys):
    for corruption in ("fog", "snow"):
        shutil.copytree(data_dir / "ImageNet-C" / corruption, f"ImageNet-C/{corruption}")
    arguments = (
        "imagenet_c/midea",
        *STREAM,
        *HIGH_LR_SETTINGS["midea"],
        "DATA_DIR",
        ".",
        "CORRUPTION.TYPE",
        "fog,snow",
    )
    path = Path("ImageNet-C/snow/5") / load_robustbench_image_names()[1]
    content = path.read_bytes()
    path.write_bytes(content[:300])
    assert bench(*arguments) == 1
    assert str(path) in capsys.readouterr().err and read_checkpoint_position() == 3
    path.write_bytes(content)
    assert bench(*arguments) == 0 and steps.count == 2
    assert bench(*arguments) == 0
    assert_equal_runs(*load_runs())


def test_resume_rejects_edited_images(bench, steps, data_dir, capsys):
    shutil.copytree(data_dir / "clean", "mine")
    arguments, steps.stop_at = ("folder/tent", *STREAM, "DATA_DIR", "mine", "CORRUPTION.TYPE", "fog"), (1,)
    assert bench(*arguments) == 130
    write_image(Path("mine/airplane/0.png"), seed=99)
    assert bench(*arguments) == 0
    assert steps.count == 1 + 3 and "its first 3 images have changed" in capsys.readouterr().err


def test_full_disk_error_names_the_file_and_preserves_the_checkpoint(bench, steps, capsys):
    arguments, steps.stop_at = (
        ("cifar10_c/midea", *STREAM, "CORRUPTION.TYPE", "fog,snow", "TEST.SAVE_EVERY", 0),
        (2,),
    )
    assert bench(*arguments) == 130
    for max_file_size, name in ((100_000, "state.safetensors"), (100, "config.yaml")):
        with simulate_full_disk(max_file_size):
            assert bench(*arguments) == 1
        assert f"{name}: File too large" in capsys.readouterr().err and read_checkpoint_position() == 4
    assert bench(*arguments) == bench(*arguments) == 0
    assert_equal_runs(*load_runs())


def test_resume_names_a_damaged_checkpoint(bench, steps, capsys):
    arguments, steps.stop_at = ("cifar10_c/tent", *STREAM, "CORRUPTION.TYPE", "fog"), (1,)
    assert bench(*arguments) == 130
    (path,) = Path("output").glob("*/state.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert bench(*arguments) == 1
    assert f"{path} is damaged" in capsys.readouterr().err


def test_concurrent_runs_share_a_cache_and_a_leaderboard(launch):
    keys = ("CORRUPTION.TYPE", "gaussian_noise", "CACHE_DIR", "cache", *STREAM)
    corrupt_image(make_noise(0, 32, 32, 3), "gaussian_noise", 1, seed=0)  # the forks inherit its imports
    processes = [launch("folder/tent", *keys, "RNG_SEED", seed) for seed in (1, 1, 1, 1, 2, 3, 4, 5)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    rows = read_leaderboard()
    assert sorted(row["run"] for row in rows) == sorted(directory.name for directory, _, _ in load_runs())
    assert [row["rank"] for row in rows] == list("12345678")
    assert len({(row["protocol"], row["mean"], row["samples"]) for row in rows}) == 1


@pytest.mark.parametrize("stop", [1, 3])
@pytest.mark.parametrize("edited", [False, True])
def test_resume_detects_a_same_size_edit_and_accepts_a_copy(stop, edited, bench, steps, checkpoints):
    files = [Path(domain, "bird", f"{index}.bmp") for domain in "ab" for index in range(4)]
    for seed, file in enumerate(files):
        write_image("mine" / file, seed)
    keys, steps.stop_at = ("MODEL.CKPT_PATH", checkpoints["folder"], "TEST.BATCH_SIZE", 2), (stop,)
    assert bench("domains/tent", *keys, "DATA_DIR", "mine") == 130
    shutil.copytree("mine", "copy", copy_function=shutil.copy)
    for file in files[: 4 * edited]:
        write_image("copy" / file, seed=99)
    assert bench("domains/tent", *keys, "DATA_DIR", "copy") == 0
    assert steps.count == 4 + stop * edited
