import hashlib
import shutil

import numpy as np
import pytest

from tests.helpers.images import write_image
from tta_methods import InputError
from tta_methods.data.class_directories import list_images
from tta_methods.data.classes import CIFAR10, CIFAR100, IMAGENET_FILES, match_classes
from tta_methods.data.dataset import DatasetRequest, Domain
from tta_methods.data.datasets.cifar_c import Cifar10C
from tta_methods.data.datasets.digits import write_digit_directories
from tta_methods.data.datasets.image_folder import ImageFolder
from tta_methods.data.datasets.imagenet_c import ImageNetC, load_robustbench_image_names
from tta_methods.data.selection import Selection
from tta_methods.label_space import LabelSpace

FOG, SNOW = Domain("fog", 5), Domain("snow", 2)


def get_imagenet_labels(images):
    return images.match_label_space(LabelSpace(1000)).targets


def select_imagenet_c(request):
    selection = Selection(ImageNetC(request))
    return selection.dataset.subset, selection.domains[FOG]


def read_corrupted_stream(root, cache, domains=(FOG,), **options):
    selection = Selection(ImageFolder(DatasetRequest(root, cache, domains, **options)))
    selection.generate_corruptions((32, 32), lambda done, total: None)
    return np.array(
        [[images.read(i) for i in range(len(images))] for images in map(selection.domains.get, domains)]
    )


def test_imagenet_files_match_robustbench():
    hashes = {path.suffix: hashlib.sha256(path.read_bytes()).hexdigest() for path in IMAGENET_FILES.iterdir()}
    assert hashes[".txt"] == "d4121626d07722a0126c35b1563042e46a546f1a05ce705f2cdc635896d58574"
    assert hashes[".json"] == "b1c9c3a901b0910ac844cabe252e7fe4b29b2660a4fbc448cb82f4e7e122b2d5"


def test_imagenet_c_selects_the_robustbench_list_or_all_images(tmp_path):
    directory = tmp_path / "ImageNet-C/fog/5"
    for name in [*load_robustbench_image_names(), "n02066245/ILSVRC2012_val_1.JPEG"]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()

    subset, listed = select_imagenet_c(DatasetRequest(tmp_path, tmp_path, [FOG]))
    assert (subset, listed.images.names) == ("robustbench", load_robustbench_image_names())
    assert get_imagenet_labels(listed)[:10] == [979, 441, 980, 737, 581, 70, 540, 760, 470, 629]
    _, all_images = select_imagenet_c(DatasetRequest(tmp_path, tmp_path, [FOG], subset="all"))
    assert len(all_images.labels) == 5001 and 147 in get_imagenet_labels(all_images)
    with pytest.raises(InputError, match="need 50000 images, but the RobustBench list"):
        select_imagenet_c(DatasetRequest(tmp_path, tmp_path, [FOG], count=50_000))
    (directory / load_robustbench_image_names()[7]).unlink()
    with pytest.raises(InputError, match=f"lacks 1 of the 5000 images: {load_robustbench_image_names()[7]}"):
        select_imagenet_c(DatasetRequest(tmp_path, tmp_path, [FOG]))


def test_imagenet_c_marks_a_partial_tree_and_keeps_its_labels(data_dir, caplog):
    subset, dataset = select_imagenet_c(DatasetRequest(data_dir, data_dir, [FOG, SNOW]))
    assert (subset, get_imagenet_labels(dataset)) == ("partial", [979, 441, 980])
    assert "not comparable" in caplog.text
    with pytest.raises(InputError, match="lacks 4997"):
        select_imagenet_c(DatasetRequest(data_dir, data_dir, [FOG], subset="robustbench"))


def test_cifar_c_severity_selects_a_fifth_of_the_rows(data_dir):
    dataset = Selection(Cifar10C(DatasetRequest(data_dir, data_dir, [SNOW], skip=1, count=2))).domains[SNOW]
    assert dataset.labels == [8, 8]
    rows = np.load(data_dir / "CIFAR-10-C/snow.npy")
    assert np.array_equal([dataset.read(index) for index in range(2)], rows[5:7])


def test_cifar_c_names_a_truncated_file(data_dir, tmp_path):
    root = shutil.copytree(data_dir / "CIFAR-10-C", tmp_path / "CIFAR-10-C")
    (root / "fog.npy").write_bytes((root / "fog.npy").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"fog\.npy is damaged"):
        Selection(Cifar10C(DatasetRequest(tmp_path, tmp_path, [FOG])))


def test_image_folder_is_independent_of_workers_and_length(data_dir, tmp_path):
    domains = [Domain(name, 5) for name in ("glass_blur", "impulse_noise", "gaussian_noise")]
    expected = read_corrupted_stream(data_dir / "clean", tmp_path / "a", domains)
    assert np.array_equal(
        read_corrupted_stream(data_dir / "clean", tmp_path / "b", domains, num_workers=2), expected
    )
    subset = read_corrupted_stream(data_dir / "clean", tmp_path / "c", domains[::-1], skip=4, count=3)
    assert np.array_equal(subset, expected[::-1, 4:7])


def test_corruption_cache_is_reused_until_an_image_changes(data_dir, tmp_path):
    root, cache = shutil.copytree(data_dir / "clean", tmp_path / "clean"), tmp_path / "cache"
    before = read_corrupted_stream(root, cache)
    written = {path: path.stat().st_mtime_ns for path in cache.rglob("*.jpg")}
    write_image(root / list_images(root)[2], seed=99)
    changed = (read_corrupted_stream(root, cache) != before).any(axis=(0, 2, 3, 4))
    assert changed.tolist() == [index == 2 for index in range(9)]
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())


def test_list_images_returns_a_fixed_shuffle(data_dir):
    assert [name[-5] for name in list_images(data_dir / "clean")] == list("046732581")


def test_list_images_skips_hidden_and_unlabeled_files(tmp_path):
    for name in ("a b/1.JPG", "é/deep/2.png", "a b/._1.JPG", "a b/notes.txt", ".trash/3.png", "top.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert sorted(list_images(tmp_path)) == ["a b/1.JPG", "é/deep/2.png"]


def test_digits_splits_are_disjoint(tmp_path):
    train, test = (set(list_images(write_digit_directories(tmp_path) / split)) for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (1000, 797, set())


def test_match_classes_matches_by_name_or_raises():
    assert match_classes(["cat", "dog"], LabelSpace(3, ["ant", "dog", "cat"])) == [2, 1]
    assert match_classes(CIFAR100, LabelSpace(100, sorted(map(str, range(100)))))[:4] == [0, 1, 12, 23]
    assert sorted(set(CIFAR100)) == CIFAR100 and len(CIFAR100) == 100
    with pytest.raises(InputError, match="does not know the classes airplane"):
        match_classes(CIFAR10, LabelSpace(1000, None))
    with pytest.raises(InputError, match="100 unnamed classes"):
        match_classes(CIFAR10, LabelSpace(100, None))


@pytest.mark.parametrize(
    "labels", [[0.5] * 20, [-1] * 20, [10] * 20, ["cat"] * 20, [[0, 1]] * 20, [0] * 19 + [1]]
)
def test_cifar_c_rejects_invalid_labels(labels, data_dir, tmp_path):
    np.save(shutil.copytree(data_dir / "CIFAR-10-C", tmp_path / "CIFAR-10-C") / "labels.npy", labels)
    with pytest.raises(InputError, match=r"labels\.npy must contain"):
        Selection(Cifar10C(DatasetRequest(tmp_path, tmp_path, [FOG])))
