"""`compute_source_statistics` and `tta-bench calibrate`."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from tests.helpers.images import write_image
from tests.helpers.patterns import compute_statistics
from tests.helpers.segmentation import write_segmentation_sample
from tta_methods import InputError, Predictor, SourceStatistics, compute_source_statistics, create, load_model
from tta_methods.cli import main
from tta_methods.io.tensor_files import read_tensors

OPTIONS = {"device": "cpu", "precision": "fp32"}
CLASS_COUNTS = {"bird": 12, "airplane": 8, "automobile": 5}
CLASS_PRIOR = [8 / 25, 5 / 25, 12 / 25]  # in the model's order


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in CLASS_COUNTS.items():
        for index in range(count):
            write_image(Path("train", name, f"{name}{index:02}.png"), [count, index])
    return Path("train")


@pytest.fixture
def calibrate(train, checkpoints):
    def run(data, *options, model=checkpoints["folder"]):
        arguments = [data, "--model", model, *options, "PRECISION", "fp32", "TEST.NUM_WORKERS", 0]
        return main(["calibrate", *map(str, arguments)])

    return run


def read_images(directory):
    return torch.stack([to_tensor(Image.open(path)) for path in sorted(directory.rglob("*.png"))])


def test_calibrate_equals_accumulator_on_decoded_images(calibrate, train, checkpoints, capsys):
    assert calibrate(train) == 0
    assert "25 images, with their class prior" in capsys.readouterr().out
    labels = torch.tensor([0] * 8 + [1] * 5 + [2] * 12)
    expected = compute_statistics(load_model(checkpoints["folder"]), read_images(train), labels, 8, **OPTIONS)
    actual = SourceStatistics.load("statistics.safetensors")
    torch.testing.assert_close(actual.to_tensors()[0], expected.to_tensors()[0])
    assert actual.class_prior.tolist() == pytest.approx(CLASS_PRIOR)


def test_statistics_file_holds_no_image_and_no_single_images_features(calibrate, train, checkpoints):
    calibrate(train)
    images = read_images(train)
    output = create("source", load_model(checkpoints["folder"]), **OPTIONS).model(images, tokens=False)
    tensors, _ = read_tensors(Path("statistics.safetensors"))
    compared_count = 0
    for name, tensor in tensors.items():
        assert len(images) not in tensor.shape, name
        assert tensor.shape[-2:] != images.shape[-2:] or "covariance" in name, name
        for rows in (output.feature, F.normalize(output.feature, dim=1), output.logits):
            if tensor.shape[-1:] == rows.shape[-1:]:
                differences = tensor.reshape(-1, 1, rows.shape[1]) - rows
                assert differences.abs().amax(2).min() > 1e-5, name
                compared_count += 1
    assert compared_count >= 6


@pytest.mark.parametrize(
    "build_data",
    [
        ImageFolder,
        lambda root: DataLoader(ImageFolder(root, to_tensor), batch_size=5),
        lambda root: ((path, path.parent.name) for path in sorted(root.rglob("*.png"))),
    ],
)
def test_compute_source_statistics_gives_same_result_for_dataset_and_directory(
    train, checkpoints, build_data
):
    expected, actual = (
        compute_source_statistics(load_model(checkpoints["folder"]), data, **OPTIONS)
        for data in (train, build_data(train))
    )
    torch.testing.assert_close(actual.to_tensors()[0], expected.to_tensors()[0])


@pytest.mark.parametrize("directories", [("", "", ""), ("monday", "tuesday", "tuesday/late")])
def test_calibrate_accepts_unlabeled_images(calibrate, train, directories):
    for name, directory in zip(CLASS_COUNTS, directories, strict=True):
        shutil.copytree(train / name, Path("unlabeled", directory), dirs_exist_ok=True)
    assert calibrate("unlabeled") == 0
    statistics = SourceStatistics.load("statistics.safetensors")
    assert (statistics.image_count, statistics.class_prior) == (25, None)
    assert len(statistics.centroids)


def test_calibrate_skips_and_names_unreadable_file(calibrate, train, capsys):
    (train / "airplane/broken.png").write_bytes(b"\x89PNG")
    assert calibrate(train) == 0
    assert "airplane/broken.png" in "".join(capsys.readouterr())
    assert SourceStatistics.load("statistics.safetensors").class_prior.tolist() == pytest.approx(CLASS_PRIOR)


@pytest.mark.parametrize("model_name", ["acdc", "label_maps"])
def test_calibrate_reads_only_images_for_segmenter(calibrate, checkpoints, model_name):
    for index in range(16):
        write_segmentation_sample(
            Path(f"own/images/{index}.png"), Path(f"own/labels/{index}.png"), index, [0, 1]
        )
    model = checkpoints[model_name]
    assert calibrate("own", "MODEL.IMAGE_SIZE", "48x32", model=model) == 0
    unlabeled = compute_source_statistics(model, "own/images", image_size="48x32", **OPTIONS)
    assert SourceStatistics.load("statistics.safetensors").compute_hash() == unlabeled.compute_hash()
    predictor = Predictor(model, source_statistics="statistics.safetensors", image_size="48x32", **OPTIONS)
    assert predictor("own/images/0.png").label_map.shape == (54, 96)
    assert predictor.method.used_source_data


@pytest.mark.parametrize(
    ("data", "out", "message"),
    [
        ("empty", "a.safetensors", "No images in empty"),
        ("missing", "a.safetensors", "missing is not a directory"),
        ("train/bird", "a.safetensors", "at least 16 images, got 12"),
        ("train", "a.safetensors", "zebra"),
        ("train", "a.txt", "must end in .safetensors"),
        ("train", "weights.safetensors", "is not a source statistics file"),
    ],
)
def test_calibrate_rejects_bad_input_and_writes_nothing(calibrate, checkpoints, capsys, data, out, message):
    Path("empty").mkdir()
    write_image(Path("train/zebra/0.png"), 0)
    shutil.copy(checkpoints["folder"], "weights.safetensors")
    assert calibrate(data, "--out", out) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().glob("a.*"))
    assert Path("weights.safetensors").read_bytes() == checkpoints["folder"].read_bytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [(3, "got int"), ([("train/bird/bird00.png", 7)], "got 7"), ([-torch.ones(3, 8, 8)], "Remove Normalize")],
)
def test_compute_source_statistics_rejects_bad_dataset(train, checkpoints, data, message):
    with pytest.raises(InputError, match=message):
        compute_source_statistics(checkpoints["folder"], data, **OPTIONS)
