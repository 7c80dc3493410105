"""Row ownership in `adapt`'s CSV file, detection of changed images, and recovery after a kill."""

import csv
import os
import random
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torchvision.transforms.functional import to_tensor

from tests.helpers.commands import read_prediction_rows
from tests.helpers.images import make_image, write_image
from tta_methods import create, load_model
from tta_methods.engine.method_runner import MethodRunner

OUT = Path("predictions.csv")


class Killed(BaseException):
    """Simulates SIGKILL: no handler catches it, so no state is saved."""


def write_images(directory, seeds):
    for index, seed in enumerate(seeds):
        write_image(Path(directory, f"{index}.bmp"), seed)  # all of one size


@pytest.fixture
def kill(monkeypatch):
    """Raise `Killed` before the `kill.after`-th next step, fsync or file replacement."""

    def inject_kill(function):
        def call(*arguments):
            inject_kill.after -= 1
            if inject_kill.after == 0:
                raise Killed
            return function(*arguments)

        return call

    inject_kill.after = 0
    for owner, name in ((MethodRunner, "__call__"), (os, "fsync"), (Path, "replace")):
        monkeypatch.setattr(owner, name, inject_kill(getattr(owner, name)))
    return inject_kill


@pytest.fixture
def get_expected(balanced_checkpoint):
    """Map an image's seed to its expected class index and confidence."""
    method = create("source", load_model(balanced_checkpoint), precision="fp32")
    confidences, classes = (
        method(torch.stack([to_tensor(make_image(s)) for s in range(200)])).softmax(1).max(1)
    )
    return lambda seed: (int(classes[seed]), pytest.approx(float(confidences[seed]), abs=2e-4))


def read_predictions(image=None):
    rows = [
        row
        for row in read_prediction_rows()
        if row["answered_by"] == "source" and image in (None, row["image"])
    ]
    return [(int(row["class_index"]), float(row["confidence"])) for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_writer_ends_with_one_correct_row_per_image_after_any_history(
    seed, predict, balanced_checkpoint, kill, get_expected
):
    generator, directory, image_seeds, notes = random.Random(seed), Path("images"), {}, []

    def write_random_image(name):
        image_seeds[name] = generator.choice([None, *generator.sample(range(200), 7)])
        write_image(directory / name, image_seeds[name] or 0)
        if image_seeds[name] is None:
            (directory / name).write_bytes(b"broken")

    def run_adapt(kill_after=0):
        kill.after = kill_after
        with suppress(Killed):
            assert (
                predict(directory, "TEST.SAVE_EVERY", generator.choice([0, 300]), model=balanced_checkpoint)
                == 0
            )
        kill.after = 0

    write_image(directory / "always.bmp", 0)
    for _ in range(12):
        for _ in range(generator.randrange(6)):
            write_random_image(f"{generator.randrange(14)}.bmp")
        if image_seeds and generator.random() < 0.4:
            del image_seeds[name := generator.choice(sorted(image_seeds))]
            (directory / name).unlink()
        if OUT.exists() and read_prediction_rows() and generator.random() < 0.4:
            notes.append(f"{generator.randrange(14)}.bmp,3,cat,1.0,me {len(notes)}")
            OUT.write_text(
                f"{OUT.read_text('utf-8-sig').rstrip()}\n{notes[-1]}",
                generator.choice(["utf-8", "utf-8-sig"]),
            )
        run_adapt(generator.choice([0, generator.randrange(1, 18), generator.randrange(1, 18)]))
    run_adapt()
    for name, image in image_seeds.items():
        rows = [
            row["answered_by"]
            for row in read_prediction_rows()
            if row["image"] == name and row["answered_by"][:2] != "me"
        ]
        assert len(rows) == 1 and (
            rows[0].startswith("skipped")
            if image is None
            else read_predictions(name) == [get_expected(image)]
        )
    assert [line for line in OUT.read_text().splitlines() if ",me " in line] == notes
    assert not list(Path().glob(".writing-*"))


@pytest.mark.parametrize("kill_index", range(1, 9))
def test_writer_preserves_the_rows_of_another_state(kill_index, predict, kill, capsys):
    write_images("a", range(4))
    write_images("b", range(10, 14))
    kill.after = kill_index
    with pytest.raises(Killed):
        predict("a", "--state", "a.safetensors")
    if predict("b", "--state", "b.safetensors") == 0:
        written = OUT.read_bytes()
        assert predict("a", "--state", "a.safetensors") == 1 and OUT.read_bytes() == written
    assert "this state did not write it" in capsys.readouterr().err


def test_writer_preserves_corrections_and_extra_columns(predict):
    write_images("images", range(4))
    assert predict("images") == 0
    edited = [row | {"note": ""} for row in read_prediction_rows()]
    edited[0]["class"], edited[1]["note"], edited[2]["class"] = "my class", "blurred", "also mine"
    with OUT.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["note", *list(edited[0])[:5]])
        writer.writeheader()
        writer.writerows(edited)
    write_images("images", [10, 11, 2, 3, 4])
    assert predict("images") == predict("images") == 0
    assert read_prediction_rows()[:4] == edited and [row["image"] for row in read_prediction_rows()[4:]] == [
        "0.bmp",
        "1.bmp",
        "4.bmp",
    ]


def test_writer_rejects_a_concurrent_writer(predict, monkeypatch, capsys):
    write_images("images", range(4))
    original, statuses = MethodRunner.__call__, []

    def start_second_writer(runner, images):
        monkeypatch.setattr(MethodRunner, "__call__", original)
        second_writer = threading.Thread(
            target=lambda: statuses.append(predict("images", "--state", "2.safetensors"))
        )
        second_writer.start()
        second_writer.join()
        return original(runner, images)

    with suppress(ImportError):
        monkeypatch.setattr("tta_methods.io.ownership.LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(MethodRunner, "__call__", start_second_writer)
    assert predict("images") == 0 and statuses == [1] and len(read_prediction_rows()) == 4
    assert "is locked by another writer" in capsys.readouterr().err


def test_writer_recomputes_only_images_whose_content_changed(
    predict, balanced_checkpoint, get_expected, seen
):
    write_images("images", range(4))
    assert predict("images", model=balanced_checkpoint) == 0
    times = Path("images/1.bmp").stat()
    write_images("images", [0, 21, 2, 3])
    os.utime("images/1.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert predict("images", model=balanced_checkpoint) == 0 and len(seen) == 5
    assert read_predictions() == [get_expected(seed) for seed in (0, 2, 3, 21)]


def test_writer_rejects_another_directory_with_the_same_names(predict, capsys):
    write_images("a", range(4))
    write_images("b", range(10, 14))
    assert predict("a") == 0
    written = OUT.read_bytes()
    shutil.rmtree("a")
    assert predict("b") == 1 and OUT.read_bytes() == written and "another input" in capsys.readouterr().err


def test_writer_resumes_an_earlier_file_of_the_same_state(predict, seen):
    write_images("a", range(3))
    write_images("b", range(3))
    for directory in "ab":
        assert predict(directory, "--state", "camera.safetensors", "--out", f"{directory}.csv") == 0
    write_images("a", range(5))
    assert predict("a", "--state", "camera.safetensors", "--out", "a.csv") == 0
    assert (len(read_prediction_rows("a.csv")), len(read_prediction_rows("b.csv")), len(seen)) == (5, 3, 8)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\r\n", "\n").strip().encode(),
        lambda text: text.replace(",", ";").replace(";0.", ";0,").encode("cp1252"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: "\n".join([*text.split()[:1], *text.split()[:0:-1], ",,,,"]).encode(),
    ],
)
def test_writer_resumes_a_resaved_and_moved_file(encode, predict, seen):
    write_images("old/images", range(3))
    write_image(Path("old/images/été.png"), 9)
    assert predict("old/images", "--out", "old/p.csv") == 0
    Path("old/p.csv").write_bytes(encode(Path("old/p.csv").read_bytes().decode()))
    shutil.copytree("old", "new", ignore=shutil.ignore_patterns(".*"))
    shutil.rmtree("old")
    write_images("new/images", range(4))
    assert predict("new/images", "--out", "new/p.csv") == 0 and len(seen) == 5
    assert sorted(row["image"] for row in read_prediction_rows("new/p.csv")) == [
        *(f"{n}.bmp" for n in range(4)),
        "été.png",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--state", "x.safetensors", "--export", "x.safetensors"],
        ["--out", "x.safetensors", "--state", "./x.safetensors"],
        ["--export", "predictions.state.safetensors"],
        ["--out", "."],
        ["--state", "images"],
    ],
)
def test_adapt_rejects_conflicting_outputs_before_any_work(arguments, predict, seen):
    write_images("images", range(2))
    assert (
        predict("images", *arguments) == 1
        and not seen
        and [path.name for path in Path().iterdir()] == ["images"]
    )


@pytest.mark.parametrize("lost_byte_count", [1, 9, 45, 1000])
@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_writer_recomputes_truncated_rows(
    lost_byte_count, padding, predict, balanced_checkpoint, get_expected
):
    write_images("images", range(6))
    assert predict("images", model=balanced_checkpoint) == 0
    OUT.write_bytes(OUT.read_bytes()[:-lost_byte_count] + padding * lost_byte_count)
    assert predict("images", model=balanced_checkpoint) == 0
    assert (
        read_predictions() == [get_expected(seed) for seed in range(6)] and len(read_prediction_rows()) == 6
    )


def test_adapt_removes_temporary_files_after_a_kill(predict, monkeypatch, kill):
    write_images("images", range(2))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "unlink", lambda *_, **__: None)
        kill.after = 2
        predict("images")
    assert list(Path().glob(".writing-*"))
    assert predict("images") == 0 and not list(Path().glob(".writing-*"))


def test_writer_records_a_corrupt_image_without_changing_other_rows(predict, capsys):
    write_images("clean", range(5))
    write_images("images", range(5))
    Path("images/1b.png").write_bytes(b"no image")
    Path("images/9.heic").write_bytes(b"ftypheic")
    method_arguments = ("--method", "tent", "OPTIM.LR", 0.1)
    assert (
        predict("images", *method_arguments) == predict("clean", "--out", "clean.csv", *method_arguments) == 0
    )
    skipped = [
        row
        for row in read_prediction_rows()
        if row["answered_by"].startswith("skipped: it is damaged, or in a format")
    ]
    assert [(row["image"], row["class_index"]) for row in skipped] == [("1b.png", "-1"), ("9.heic", "-1")]
    assert [row for row in read_prediction_rows() if row not in skipped] == read_prediction_rows("clean.csv")
    assert "2 images were skipped" in capsys.readouterr().err
    write_image(Path("images/1b.png"), 0)
    assert predict("images", *method_arguments) == 0 and len(read_prediction_rows()) == 7
    assert sum(row["class_index"] == "-1" for row in read_prediction_rows()) == 1
