"""Pair images with their label maps, in the directory layout of ACDC, of Cityscapes, or of custom data."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import ExifTags

from tta_methods.data import cityscapes_classes
from tta_methods.data.class_directories import find_images, get_natural_sort_key, normalize_unicode
from tta_methods.data.classes import read_class_names
from tta_methods.data.dataset import DEFAULT_DOMAIN
from tta_methods.data.decoding import open_image
from tta_methods.data.images import ImageFiles
from tta_methods.data.segmentation_dataset import SegmentationDataset
from tta_methods.errors import InputError, format_truncated_list

ACDC_CONDITIONS = ("fog", "night", "rain", "snow")
CLASSES_FILE = "classes.txt"
ASPECT_RATIO_TOLERANCE = 0.02
MAX_UNTRANSPOSED_ORIENTATION = 4  # higher EXIF orientations swap width and height
# For each natural domain, a function that lists its files. Only requested domains are listed.
Layout = dict[str, Callable[[], SegmentationDataset]]


def find_acdc_domains(root: Path, split: str, ignore_index: int) -> Layout:
    """Return ACDC's conditions under `root`. The default `split` is train. ACDC fixes its `ignore_index`."""
    archives = "rgb_anon_trainvaltest.zip and gt_trainval.zip from https://acdc.vision.ee.ethz.ch/download"
    root = _find_dataset_root(root, "ACDC", ("rgb_anon", "gt"), archives)
    split = split.replace("auto", "train")
    suffixes = ("_rgb_anon.png", "_gt_labelTrainIds.png")
    return {
        name: partial(
            _load_published_split,
            root / "rgb_anon" / name / split,
            root / "gt" / name / split,
            suffixes,
            None,
        )
        for name in ACDC_CONDITIONS
    }


def find_cityscapes_domains(root: Path, split: str, ignore_index: int) -> Layout:
    """Return Cityscapes under `root`. The default `split` is val. Cityscapes fixes its `ignore_index`."""
    archives = "leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip from cityscapes-dataset.com"
    root = _find_dataset_root(root, "Cityscapes", ("leftImg8bit", "gtFine"), archives)
    split = split.replace("auto", "val")
    suffixes = ("_leftImg8bit.png", "_gtFine_labelIds.png")
    directories = (root / "leftImg8bit" / split, root / "gtFine" / split)
    return {
        DEFAULT_DOMAIN: partial(_load_published_split, *directories, suffixes, cityscapes_classes.RAW_IDS)
    }


def find_custom_domains(root: Path, split: str, ignore_index: int) -> Layout:
    """Return the domains with `images` and `labels` directories: `root`, or else its subdirectories.

    Pixels labeled `ignore_index` are not scored. Custom data has no `split`.
    """
    if _has_custom_layout(root):
        return {DEFAULT_DOMAIN: partial(_load_custom_directory, root, ignore_index)}
    directories = _list_custom_subdirectories(root)
    if not directories:
        raise InputError(
            f"{root} must contain the directories images and labels, or such a pair in each subdirectory."
        )
    return {
        normalize_unicode(directory.name): partial(_load_custom_directory, directory, ignore_index)
        for directory in directories
    }


def load_clean_split(root: Path, split: str, ignore_index: int) -> SegmentationDataset | None:
    """Return the `split` under `root` in any layout, with `ignore_index`, or `None` without label maps."""
    if _has_custom_layout(root):
        return _load_custom_directory(root, ignore_index)
    if (root / "leftImg8bit").is_dir():
        return find_cityscapes_domains(root, split, ignore_index)[DEFAULT_DOMAIN]()
    if (root / "rgb_anon").is_dir():
        conditions = [load() for load in find_acdc_domains(root, split, ignore_index).values()]
        images = _concatenate_files(root, [condition.images for condition in conditions])
        label_maps = _concatenate_files(root, [condition.maps for condition in conditions])
        return SegmentationDataset(images, label_maps, cityscapes_classes.NAMES)
    if directories := _list_custom_subdirectories(root):
        raise InputError(
            f"{root} contains several sets of label maps. Name one: {format_truncated_list(directories)}."
        )
    return None


def _concatenate_files(root: Path, file_lists: list[ImageFiles]) -> ImageFiles:
    names = [str((files.root / name).relative_to(root)) for files in file_lists for name in files.names]
    return ImageFiles(root, names)


def _find_dataset_root(root: Path, name: str, subdirectories: tuple[str, str], archives: str) -> Path:
    for candidate in (root, root / name, root / name.lower()):
        if all((candidate / subdirectory).is_dir() for subdirectory in subdirectories):
            return candidate
    raise InputError(
        f"{root} lacks {name}'s directories {' and '.join(subdirectories)}. "
        f"Register, and extract {archives} there."
    )


def _load_published_split(
    image_directory: Path, label_directory: Path, suffixes: tuple[str, str], raw_ids: list[int] | None
) -> SegmentationDataset:
    image_suffix, label_suffix = suffixes
    names = [name for name in _list_sorted_images(image_directory) if name.endswith(image_suffix)]
    expected = {name: name.removesuffix(image_suffix) + label_suffix for name in names}
    label_names = {name: label for name, label in expected.items() if (label_directory / label).is_file()}
    images, label_maps = _pair_files(image_directory, label_directory, names, label_names)
    return SegmentationDataset(images, label_maps, cityscapes_classes.NAMES, raw_ids=raw_ids)


def _has_custom_layout(directory: Path) -> bool:
    return (directory / "images").is_dir() and (directory / "labels").is_dir()


def _list_custom_subdirectories(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob("*/images") if _has_custom_layout(path.parent))


def _load_custom_directory(directory: Path, ignore_index: int) -> SegmentationDataset:
    image_directory = directory / "images"
    label_directory = directory / "labels"
    names = _list_sorted_images(image_directory)
    labels_by_stem: dict[str, str] = {}
    for label in find_images(label_directory):
        if label.lower().endswith((".jpg", ".jpeg")):
            raise InputError(
                f"{label_directory / label} is a JPEG file, which changes labels at their edges. Use PNG."
            )
        existing = labels_by_stem.setdefault(_get_stem(label), label)
        if existing != label:
            raise InputError(f"{label_directory} contains both {label} and {existing}. Keep one.")
    label_names = {
        name: labels_by_stem[_get_stem(name)] for name in names if _get_stem(name) in labels_by_stem
    }
    images, label_maps = _pair_files(image_directory, label_directory, names, label_names)
    classes = _read_class_file(directory, ignore_index)
    for name, label in label_names.items():
        image_ratio = _read_aspect_ratio(image_directory / name)
        label_ratio = _read_aspect_ratio(label_directory / label)
        if not math.isclose(image_ratio, label_ratio, rel_tol=ASPECT_RATIO_TOLERANCE):
            raise InputError(
                f"{label_directory / label} has another shape than its image: the aspect ratio is "
                f"{label_ratio:.2f}, expected {image_ratio:.2f} after EXIF orientation."
            )
    return SegmentationDataset(images, label_maps, classes, ignore_index)


def _pair_files(
    image_directory: Path, label_directory: Path, names: list[str], label_names: dict[str, str]
) -> tuple[ImageFiles, ImageFiles]:
    if not names:
        raise InputError(f"No images in {image_directory}.")
    if unlabeled := [name for name in names if name not in label_names]:
        raise InputError(f"{label_directory} has no label map for {format_truncated_list(unlabeled, 3)}.")
    return ImageFiles(image_directory, names), ImageFiles(
        label_directory, [label_names[name] for name in names]
    )


def _list_sorted_images(directory: Path) -> list[str]:
    return sorted(find_images(directory), key=lambda name: get_natural_sort_key(normalize_unicode(name)))


def _get_stem(name: str) -> str:
    return normalize_unicode(name).rpartition(".")[0]


def _read_aspect_ratio(path: Path) -> float:
    with open_image(path) as file:
        # `getexif` decodes a PNG file whose header has no EXIF data.
        exif = file.getexif() if file.format != "PNG" or "exif" in file.info else {}
        if exif.get(ExifTags.Base.Orientation, 1) > MAX_UNTRANSPOSED_ORIENTATION:
            return file.height / file.width
        return file.width / file.height


def _read_class_file(directory: Path, ignore_index: int) -> list[str] | None:
    """Return the names in `CLASSES_FILE` of `directory` or else of its parent, or `None` without one."""
    for path in (directory / CLASSES_FILE, directory.absolute().parent / CLASSES_FILE):
        if path.is_file():
            names = read_class_names(path, allow_blank_lines=False)
            # A last line for the ignored label, such as "void", is not a class.
            return names[:-1] if ignore_index == len(names) - 1 else names
    return None
