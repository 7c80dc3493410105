"""ImageNet-D and ImageNet-D109 on small directory trees."""

from pathlib import Path, PurePosixPath

import pytest
import torch
from torch import nn

from tests.helpers.images import write_image
from tta_methods import InputError, get_cfg, run_benchmark
from tta_methods.benchmark.inputs import BenchmarkInputs
from tta_methods.config.loader import load_config
from tta_methods.data.dataset import DATASETS, DatasetRequest, Domain

IMAGE_PATHS = ["airplane/a.png", "bed/b.png", "couch/a.png", "swan/a.png"]


class ConstantClassifier(nn.Module):
    def __init__(self, ranked_outputs):
        super().__init__()
        self.head = nn.Linear(3, 1000)
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)
        self.head.bias.data[ranked_outputs] = torch.arange(len(ranked_outputs), 0.0, -1)

    def forward(self, images):
        return self.head(images.mean((2, 3)))


def create_dataset(name, root):
    return DATASETS[name](DatasetRequest(root, root, [Domain("sketch", 0)]))


@pytest.fixture
def data_directory(tmp_path):
    for name in create_dataset("imagenet_d", tmp_path).list_class_directories():
        Path(tmp_path, "DomainNet-126/sketch", name).mkdir(parents=True)
    for index, path in enumerate([*IMAGE_PATHS, "anvil/a.png"]):  # anvil has no ImageNet counterpart
        write_image(tmp_path / "DomainNet-126/sketch" / path, index)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "ranked_outputs", "expected_error"),
    [
        ("imagenet_d", [895], 75),  # warplane counts as airplane
        ("imagenet_d", [100], 75),  # black swan counts as bird
        ("imagenet_d", [0, 831], 100),  # tench has no counterpart, and is not masked
        ("imagenet_d109", [895, 0, 831], 0),  # only studio couch is among the 109 classes
    ],
)
def test_imagenet_d_scores_mapped_predictions(name, ranked_outputs, expected_error, data_directory):
    cfg = get_cfg(f"{name}/source")
    cfg.merge_from_list(["DATA_DIR", str(data_directory), "SAVE_DIR", str(data_directory / "output")])
    cfg.merge_from_list(["CORRUPTION.TYPE", ["sketch"], "TEST.NUM_WORKERS", 0, "MODEL.IMAGE_SIZE", 32])
    cfg.merge_from_list(["MODEL.MEAN", [0.5], "MODEL.STD", [0.5]])
    result = run_benchmark(cfg, ConstantClassifier(ranked_outputs))
    assert (result.mean_error, result.protocol["subset"]) == (expected_error, "partial")


def test_imagenet_d_orders_merged_classes_by_file_name(data_directory):
    images = create_dataset("imagenet_d", data_directory).load("sketch")
    assert list(images.images.names) == [f"sketch/{IMAGE_PATHS[index]}" for index in (0, 2, 1, 3)]
    assert images.labels == [404, 831, 831, 7]


@pytest.mark.parametrize(
    ("name", "class_count", "output_count"), [("imagenet_d", 164, 464), ("imagenet_d109", 109, 109)]
)
def test_imagenet_d_has_the_published_classes_and_domains(name, class_count, output_count, tmp_path):
    dataset = create_dataset(name, tmp_path)
    groups = dataset.imagenet_indices.values()
    assert (len(groups), len({index for group in groups for index in group})) == (class_count, output_count)
    assert dataset.get_default_domain_order("") == ["clipart", "infograph", "painting", "real", "sketch"]


def test_imagenet_d_fetches_the_classes_that_a_tree_lacks(data_directory):
    (data_directory / "DomainNet-126/sketch/hot_tub").rmdir()
    dataset = create_dataset("imagenet_d109", data_directory)
    with pytest.raises(InputError, match=r"lacks 1 of the 112 class directories.*hot_tub.*tta-bench fetch"):
        dataset.load("sketch")
    assert [archive.name for archive in dataset.list_missing_archives()] == ["sketch.zip"]
    assert dataset.get_extraction_path(PurePosixPath("sketch/hot_tub/a.jpg"))
    assert not dataset.get_extraction_path(PurePosixPath("sketch/airplane/a.jpg"))


@pytest.mark.parametrize(
    ("name", "expected_classes"),
    [("imagenet_d", ["n01440764", "n04344873"]), ("imagenet_d109", ["n04344873"])],
)
def test_source_images_skip_the_classes_that_a_restricted_model_lacks(name, expected_classes, data_directory):
    for index, wnid in enumerate(["n01440764", "n04344873"]):  # tench and studio couch
        write_image(data_directory / "train" / wnid / "source.png", 10 + index)
    keys = [
        "DATA_DIR",
        data_directory,
        "SOURCE.DATA_DIR",
        data_directory / "train",
        "CORRUPTION.TYPE",
        "sketch",
    ]
    source = BenchmarkInputs.from_config(load_config(f"{name}/gtta", list(map(str, keys)))).source
    assert source.classes == expected_classes
    assert [source.classes[label] for label in source.labels] == [
        path.partition("/")[0] for path in source.images.names
    ]
