import os
import subprocess
import sys
from pathlib import Path

import av
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.functional import to_tensor

from tests.helpers.commands import TINY_MODELS_PLUGIN, read_prediction_rows
from tests.helpers.images import make_image, write_image
from tta_methods import create, load_model
from tta_methods.cli import main
from tta_methods.data.classes import CIFAR10

NAMES = [f"frame{index}.png" for index in range(1, 12)]
CUSTOM_MODEL_SETTINGS = {
    "midea": {"restore": 0.002, "max_class_imbalance": 0.045},
    "adma": {"few_classes_rate": 0.1, "max_class_imbalance": 0.045},
}


@pytest.fixture
def adapt(tmp_path, monkeypatch, checkpoints):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        write_image(Path("images", name), seed)

    def run_adapt(source, *arguments, model="cifar10_c", method=("--method", "midea")):
        fixed = ["--model", checkpoints[model], "--batch-size", 2, *method]
        keys = ["OPTIM.LR", 0.01, "PRECISION", "fp32", "DEVICE", "cpu", "TEST.NUM_WORKERS", 0]
        return main(["adapt", *map(str, [source, *fixed, *arguments, *keys])])

    return run_adapt


def run_reference_loop(checkpoint, name="midea", **settings):
    settings = CUSTOM_MODEL_SETTINGS.get(name, {}) | settings
    method = create(name, load_model(checkpoint), lr=0.01, precision="fp32", device="cpu", **settings)
    images = torch.stack([to_tensor(make_image(seed)) for seed in range(len(NAMES))])
    return method, torch.cat([method(batch) for batch in images.split(2)]).softmax(1)


def assert_predicts(rows, probabilities):
    assert [row["class"] for row in rows] == [CIFAR10[index] for index in probabilities.argmax(1)]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        probabilities.amax(1).tolist(), abs=1e-4
    )


def test_adapt_predicts_a_directory_in_natural_order(adapt, checkpoints, capsys):
    assert adapt("images") == 0
    assert [(row["image"], row["answered_by"]) for row in read_prediction_rows()] == [
        (name, "midea") for name in NAMES
    ]
    assert_predicts(read_prediction_rows(), run_reference_loop(checkpoints["cifar10_c"])[1])
    assert "Fallbacks to the source model: 0." in capsys.readouterr().err


def test_adapt_defaults_to_keel_or_the_stored_method(adapt, checkpoints):
    assert adapt("images", "KEEL.MAX_CLASS_IMBALANCE", 1000, method=()) == 0
    assert {row["answered_by"] for row in read_prediction_rows()} == {"keel"}
    assert_predicts(
        read_prediction_rows(),
        run_reference_loop(checkpoints["cifar10_c"], "keel", max_class_imbalance=1000)[1],
    )

    assert adapt("images", "--out", "earlier.csv") == 0
    write_image(Path("images/frame12.png"), 12)
    assert adapt("images", "--out", "earlier.csv", method=()) == 0
    assert [row["answered_by"] for row in read_prediction_rows("earlier.csv")] == ["midea"] * 12


def test_adapt_predicts_a_video_like_its_frames(adapt, checkpoints, steps):
    with av.open("clip.mkv", "w") as video:
        track = video.add_stream("ffv1", rate=5, width=32, height=32, pix_fmt="bgr0")
        for seed in range(len(NAMES)):
            video.mux(track.encode(av.VideoFrame.from_image(make_image(seed))))
        video.mux(track.encode())
    steps.stop_at = (2,)
    assert [adapt("clip.mkv"), adapt("clip.mkv")] == [130, 0]
    assert [row["image"] for row in read_prediction_rows()] == [str(index) for index in range(len(NAMES))]
    assert_predicts(read_prediction_rows(), run_reference_loop(checkpoints["cifar10_c"])[1])


def test_adapt_resumes_after_a_signal_a_kill_and_new_images(adapt, checkpoints, steps):
    later = {name: Path("images", name).rename(name) for name in NAMES[8:]}
    steps.stop_at = (2,)
    assert adapt("images") == 130 and len(read_prediction_rows()) == 4
    with Path("predictions.csv").open("a") as file:  # as after a kill: rows that the state has not recorded
        file.write("frame5.png,0,airplane,0.5,midea\r\nframe6.p")
    assert adapt("images") == 0 and len(read_prediction_rows()) == 8
    for name, path in later.items():
        path.rename(Path("images", name))
    assert adapt("images") == adapt("images") == 0 and steps.count == 6
    assert_predicts(read_prediction_rows(), run_reference_loop(checkpoints["cifar10_c"])[1])


def test_adapt_resumes_a_state_on_another_directory(adapt, checkpoints):
    Path("tomorrow").mkdir()
    for index, name in enumerate(NAMES[6:], 1):
        Path("images", name).rename(f"tomorrow/frame{index}.png")
    assert adapt("images", "--state", "camera.safetensors") == 0
    assert adapt("tomorrow", "--state", "camera.safetensors", "--out", "tomorrow.csv") == 0
    assert_predicts(
        read_prediction_rows() + read_prediction_rows("tomorrow.csv"),
        run_reference_loop(checkpoints["cifar10_c"])[1],
    )


def test_adapt_exports_merged_adapters_that_timm_loads(adapt, checkpoints):
    assert adapt("images", "--method", "adma", "--export", "out.safetensors", "ADMA.ADAPTERS", True) == 0
    program = """
import sys, timm, torch
exec(open(sys.argv[1]).read())
model = timm.create_model("two_block_vit", checkpoint_path="out.safetensors", num_classes=10).eval()
torch.save(model(torch.linspace(-1, 1, 6144).view(2, 3, 32, 32)), "logits.pt")
assert "tta_methods" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, TINY_MODELS_PLUGIN[1]], check=True)
    method, _ = run_reference_loop(checkpoints["cifar10_c"], "adma", adapters=True)
    expected = method.predict(torch.linspace(0, 1, 6144).view(2, 3, 32, 32))
    assert_close(torch.load("logits.pt"), expected, atol=1e-4, rtol=0)


def test_adapt_escapes_names_and_writes_imagenet_descriptions(adapt):
    names = ["=cmd().png", "<b>.png", "'=cmd().png", 'a,"b"\n.png', "été/@1.PNG", os.fsdecode(b"\xff.png")]
    for name in names:
        write_image(Path("odd", name), 0)
    assert adapt("odd", model="imagenet_c") == adapt("odd", model="imagenet_c") == 0
    assert sorted(row["image"] for row in read_prediction_rows()) == sorted(
        "'" * (name[0] in "='") + name for name in names
    )
    assert {row["class"] for row in read_prediction_rows()} <= {"valley", "beer glass", "volcano"}


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("nowhere", [], "no directory or video"),
        ("notes.csv", [], "not a video"),
        ("images", ["--out", "notes.csv"], "notes.csv exists"),
        ("images", ["--state", "notes.csv"], "not a saved state"),
        ("images", ["--export", "model.bin"], "must end in .safetensors"),
        ("images", ["--method", "rmt"], "needs labelled source images"),
        ("images", ["--method", "vida", "--export", "a.safetensors"], "not the output of one fixed network"),
    ],
)
def test_adapt_rejects_invalid_arguments_before_any_work(source, arguments, message, adapt, capsys):
    Path("notes.csv").write_text("my,notes")
    assert adapt(source, *arguments) == 1
    assert message in capsys.readouterr().err
    assert Path("notes.csv").read_text() == "my,notes" and not Path("predictions.csv").exists()


def test_adapt_rejects_a_state_of_other_weights_or_another_method(adapt, capsys):
    assert adapt("images") == 0
    assert adapt("images", model="cifar100_c") == adapt("images", "--method", "tent") == 1
    stderr = capsys.readouterr().err
    assert (
        "with these weights" in stderr
        and "a state of midea" in stderr
        and len(read_prediction_rows()) == len(NAMES)
    )


def write_diverse_images(count):
    for seed in range(count):
        write_image(Path(f"varied/{seed}.png"), seed)


def test_adapt_falls_back_to_source_after_a_collapse(predict, balanced_checkpoint, capsys):
    write_diverse_images(120)
    assert predict("varied", "--out", "source.csv", model=balanced_checkpoint) == 0
    collapsing = ("--method", "tent", "GUARD.ENABLED", True, "OPTIM.LR", 1)
    assert predict("varied", *collapsing, model=balanced_checkpoint) == 0
    predicted_by = [row["answered_by"] for row in read_prediction_rows()]
    alarm = predicted_by.index("source")
    assert 30 <= alarm <= 70 and predicted_by == ["tent"] * alarm + ["source"] * (120 - alarm)
    assert read_prediction_rows()[alarm:] == read_prediction_rows("source.csv")[alarm:]
    stderr = capsys.readouterr().err
    assert "source model: 1." in stderr and f"predicted {120 - alarm} images" in stderr


def run_with_defaults(directory, model, *arguments):
    return main(
        ["adapt", directory, "--model", str(model), *arguments, "PRECISION", "fp32", "TEST.NUM_WORKERS", "0"]
    )


def test_adapt_explains_paused_adaptation_and_a_class_prior_resumes_it(predict, balanced_checkpoint, capsys):
    for index in range(40):
        write_image(Path(f"same/{index}.png"), 0)
    assert run_with_defaults("same", balanced_checkpoint) == 0 and {
        row["answered_by"] for row in read_prediction_rows()
    } == {"source"}
    last = " ".join(capsys.readouterr().err.split()).partition("keel paused adaptation for 100%")[2]
    assert f"{read_prediction_rows()[0]['class']!r}, 100%" in last and "--class-shares balanced" in last
    assert (
        run_with_defaults("same", balanced_checkpoint, "--class-shares", "balanced", "--out", "again.csv")
        == 0
    )
    assert {row["answered_by"] for row in read_prediction_rows("again.csv")} == {"keel"}
    assert "paused adaptation" not in capsys.readouterr().err
    assert run_with_defaults("same", balanced_checkpoint, "--class-shares", "1,2", "--out", "bad.csv") == 1
    assert "expected 10, got 2" in capsys.readouterr().err and not Path("bad.csv").exists()


def test_adapt_shuffles_only_class_directories_given_a_class_prior(predict, balanced_checkpoint):
    for root, directories, is_shuffled in (
        ("pets", ("cat", "dog"), True),
        ("days", ("monday", "tuesday"), False),
    ):
        names = [f"{directory}/{index}.png" for directory in directories for index in range(8)]
        for seed, name in enumerate(names):
            write_image(Path(root, name), seed)
        arguments = ("--class-shares", "balanced", "--out", f"{root}.csv")
        assert run_with_defaults(root, balanced_checkpoint, *arguments) == 0
        rows = [row["image"] for row in read_prediction_rows(f"{root}.csv")]
        assert sorted(rows) == names and (rows != names) == is_shuffled


def test_adapt_matches_unguarded_keel_without_a_fallback(predict, balanced_checkpoint):
    write_diverse_images(160)
    assert run_with_defaults("varied", balanced_checkpoint, "--class-shares", "balanced") == 0
    method = create("keel", load_model(balanced_checkpoint), precision="fp32", class_shares="balanced")
    images, rows = torch.stack([to_tensor(make_image(seed)) for seed in range(160)]), read_prediction_rows()
    assert {row["answered_by"] for row in rows} == {"keel"}
    assert_predicts(rows, torch.cat([method(batch) for batch in images.split(8)]).softmax(1))
