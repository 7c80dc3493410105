import csv
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from tests.helpers.commands import read_prediction_rows
from tests.helpers.images import make_image, write_image
from tta_methods import load_model
from tta_methods.cli import main
from tta_methods.data.classes import CIFAR10
from tta_methods.diagnostics.labels import NO_CLASS_LABEL, read_labels
from tta_methods.errors import InputError
from tta_methods.inference.frames import DirectoryFrames
from tta_methods.label_space import LabelSpace
from tta_methods.models.checkpoint import save_model

RUNTIME_KEYS = ("PRECISION", "fp32", "TEST.NUM_WORKERS", "0")
SPECIAL_CLASS_NAMES = ["<b>", "=cmd()", *CIFAR10[2:]]


@pytest.fixture(scope="module")
def shifted_stream(tmp_path_factory, balanced_checkpoint):
    """A directory with a model that has collapsed onto one class, images, and their true classes."""
    root, model = (
        tmp_path_factory.mktemp("shifted"),
        load_model(balanced_checkpoint, classes=SPECIAL_CLASS_NAMES),
    )
    names = [f"{('<b>', '=cmd()')[seed % 2]}{seed}.png" for seed in range(200)]
    with torch.no_grad():
        labels = model(2 * torch.stack([to_tensor(make_image(seed)) for seed in range(200)]) - 1).argmax(1)
        model.head.bias[0] += 8
    save_model(model, root / "model.safetensors")
    for seed, name in enumerate(names):
        write_image(root / "in" / name, seed)
    assert run_check(root / "in", root / "model.safetensors", "--out", root / "check") == 0
    return root, {name: SPECIAL_CLASS_NAMES[label] for name, label in zip(names, labels, strict=True)}


def run_check(images, model, *arguments):
    return main(["check", *map(str, [images, "--model", model, *arguments, *RUNTIME_KEYS])])


@pytest.fixture
def rerun_check(shifted_stream, tmp_path, monkeypatch):
    """Repeat that check on a copy of its output directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shifted_stream[0] / "check", "check")

    def run(*arguments):
        assert run_check(shifted_stream[0] / "in", shifted_stream[0] / "model.safetensors", *arguments) == 0
        return json.loads(Path("check/check.json").read_text())

    return run


def write_labels(path, true_labels, count=None):
    names = [row["image"] for row in read_prediction_rows(path)]
    labels = [true_labels[name.removeprefix("'")] for name in names[:count]] + [""] * len(names)
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([("image", "class"), *zip(names, labels, strict=False)])


@pytest.mark.usefixtures("skip_rendering")
def test_check_reaches_a_verdict_from_one_round_of_labels_that_adapt_reproduces(
    shifted_stream, rerun_check, steps, capsys
):
    (root, true_labels), first = shifted_stream, rerun_check()
    assert (first["verdict"], first["drifted"], first["arguments"][:2]) == (
        "unclear",
        None,
        ["--method", "source"],
    )
    assert [candidate["method"] for candidate in first["candidates"]] == ["keel", "keel", "neo"]
    assert [(row["method"], row["reason"]) for row in first["skipped_candidates"]] == [("adma", "no_labels")]
    assert 35 <= len(read_prediction_rows("check/to_label.csv")) <= 60
    write_labels("check/to_label.csv", true_labels)
    filled, second = Path("check/to_label.csv").read_bytes(), rerun_check("--labels", "check/to_label.csv")
    assert second["verdict"] == "helps" and steps.count == 25  # one pass, with the labels' prior
    best = max(second["candidates"], key=lambda candidate: candidate["estimate"])
    assert f"--class-shares {best['class_shares']}" in capsys.readouterr().out.splitlines()[-1]
    rerun_check()
    assert Path("check/to_label.csv").read_bytes() == filled

    model, accuracies = str(root / "model.safetensors"), []
    for out, result in (("a.csv", first), ("b.csv", second)):
        assert main(["adapt", str(root / "in"), "--model", model, "--out", out, *result["arguments"]]) == 0
        is_correct = [
            true_labels[r["image"].lstrip("'")] == r["class"].lstrip("'") for r in read_prediction_rows(out)
        ]
        accuracies.append(100 * np.mean(is_correct))
    assert best["low"] < accuracies[1] - accuracies[0] < best["high"]

    for name, label in true_labels.items():  # copies under other names
        Path("sorted", label).mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "in" / name, Path("sorted", label, f"copy of {name}"))
    exact_result = rerun_check("--labels", "sorted")
    assert exact_result["source_scores"]["accuracy"]["estimate"] == pytest.approx(accuracies[0])
    balanced = exact_result["candidates"][1]
    assert balanced["is_exact"]
    assert balanced["estimate"] == pytest.approx(balanced["scores"]["accuracy"]["estimate"] - accuracies[0])


@pytest.mark.usefixtures("skip_rendering")
def test_check_requests_the_missing_labels_of_a_round(shifted_stream, rerun_check):
    write_labels("check/to_label.csv", shifted_stream[1], count=2)
    assert rerun_check("--labels", "check/to_label.csv")["verdict"] == "unclear"
    first, second = (read_prediction_rows(f"check/{name}.csv") for name in ("to_label", "to_label_2"))
    assert [bool(row["class"]) for row in second] == [True] * 2 + [False] * (len(first) - 2)


def test_check_detects_drift_only_from_a_shifted_reference(rerun_check):
    for seed in range(1000, 1060):
        write_image(Path(f"same/{seed}.png"), seed)
        Path("dark").mkdir(exist_ok=True)
        make_image(seed).point(lambda value: 0.7 * value).save(f"dark/{seed}.png")
    assert [rerun_check("--reference", name, "--methods", "neo")["drifted"] for name in ("same", "dark")] == [
        False,
        True,
    ]


@pytest.mark.usefixtures("skip_rendering")
def test_check_escapes_names_in_html_and_csv(rerun_check):
    page = Path("check/check.html").read_text()
    assert "&lt;b&gt;" in page and page.count("<b>") == page.count("</b>")
    assert {row["image"][:2] for row in read_prediction_rows("check/to_label.csv")} == {"<b", "'="}


@pytest.mark.usefixtures("skip_rendering")
def test_check_selects_source_for_one_class_and_recomputes_a_changed_input(
    balanced_checkpoint, tmp_path, steps
):
    for index in range(40):
        write_image(tmp_path / f"in/cat/{index}.png", 0)
    arguments = ("--out", tmp_path / "out", "--methods", "keel", "--labels", tmp_path / "in")
    assert run_check(tmp_path / "in", balanced_checkpoint, *arguments) == 0
    result = json.loads((tmp_path / "out/check.json").read_text())
    assert (result["verdict"], result["arguments"][1], steps.count) == ("no_gain", "source", 10)
    Path(tmp_path / "in/cat/0.png").write_bytes(b"broken")
    assert run_check(tmp_path / "in", balanced_checkpoint, *arguments) == 0 and steps.count == 20


def test_check_supports_segmentation_with_label_maps(data_dir, checkpoints, tmp_path):
    directory = data_dir / "own/train"
    arguments = ("--out", tmp_path, "--labels", directory / "labels", "--ignore-index", 3, "OPTIM.LR", 0.01)
    assert run_check(directory / "images", checkpoints["label_maps"], *arguments) == 0
    result = json.loads((tmp_path / "check.json").read_text())
    assert result["labels"] == 8 and [candidate["method"] for candidate in result["candidates"]] == [
        "keel",
        "midea",
    ]
    assert (tmp_path / "check.html").read_text().count("data:image/jpeg") in range(
        6, 19, 3
    )  # no overlay of midea


@pytest.mark.usefixtures("skip_rendering")
def test_check_matches_video_labels_by_frame_index(balanced_checkpoint, tmp_path):
    with av.open(tmp_path / "clip.mkv", "w") as video:
        track = video.add_stream("ffv1", rate=5, width=32, height=32, pix_fmt="bgr0")
        for seed in range(3):
            video.mux(track.encode(av.VideoFrame.from_image(make_image(seed))))
        video.mux(track.encode())
    (tmp_path / "labels.csv").write_text("image,class\n0,cat\n2.0,dog\n")
    assert (
        run_check(
            tmp_path / "clip.mkv", balanced_checkpoint, "--out", tmp_path, "--labels", tmp_path / "labels.csv"
        )
        == 0
    )
    assert json.loads((tmp_path / "check.json").read_text())["labels"] == 2


@pytest.fixture
def read_label_text(tmp_path):
    for name in ("a/été.png", "=1.png", "b/2.png", "c/2.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(tmp_path / "in" / name)

    def labels(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        label_space = LabelSpace(3, ["cat", "Éléphant", "=x"])
        return read_labels(tmp_path / "labels.csv", DirectoryFrames(tmp_path / "in"), label_space, None)

    return labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "image,class\na/été.png,Éléphant\n'=1.png,'=x\nb/2.png,(none)\nc/2.png,\n",
        "sep=;\r\nMy labels\r\n\r\nnote; Class ;IMAGE\r\nhm;éléphant ;C:\\in\\a\\été.png\r\n"
        ";=x;=1.png\r\n;(None);./b/2.png",
        "image\tclass\rété.png\t1\r=1.png\t2.0\rb/2.png\t(none)\r\t\r",
    ],
)
def test_read_labels_accepts_spreadsheet_variants(text, encoding, read_label_text):
    assert read_label_text(text, encoding) == {"a/été.png": 1, "=1.png": 2, "b/2.png": NO_CLASS_LABEL}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,kind\n=1.png,cat", "needs the columns image and class"),
        ("image,class\n=1.png,cta", "Did you mean 'cat'"),
        ("image,class\n2.png,cat", "does not name one image"),
        ("image,class\n=1.png,cat\n=1.png,=x", "given two classes"),
        ("image,class\n=1.png,", "gives no label"),
    ],
)
def test_read_labels_names_an_invalid_row(text, message, read_label_text):
    with pytest.raises(InputError, match=message):
        read_label_text(text)


@pytest.mark.parametrize("cell", [";cat", "\tcat", "\uff43\uff41\uff54"])
def test_read_labels_normalizes_a_typed_class(cell, read_label_text):
    assert read_label_text(f"image,class\nb/2.png,{cell}\n") == {"b/2.png": 0}


def test_read_labels_rejects_one_row_with_another_separator(read_label_text):
    with pytest.raises(InputError, match="with a tab"):
        read_label_text("image,class\nb/2.png,cat\nc/2.png\tcat\n")
