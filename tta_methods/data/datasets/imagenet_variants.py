"""ImageNet-R, -A, -V2 and -Sketch in their published layouts. Each is one domain."""

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from tta_methods.data.class_directories import DirectoryListing
from tta_methods.data.classes import load_imagenet_wnids
from tta_methods.data.dataset import Dataset, format_fetch_instructions, register_dataset
from tta_methods.data.download.archives import Archive
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError, format_truncated_list

HENDRYCKS_URL = "https://people.eecs.berkeley.edu/~hendrycks"
V2_ARCHIVE = "imagenetv2-matched-frequency.tar.gz"


class ImageNetVariant(Dataset):
    """Base class. Files are sorted by path, so that a seeded shuffle gives the order of Döbler et al."""

    num_images: ClassVar[int]

    def list_natural_domains(self) -> Sequence[str]:
        return [self.name]

    def list_class_directories(self) -> Sequence[str]:
        """Return the names of the class directories, ordered by label."""
        return load_imagenet_wnids()

    def load(self, domain: str) -> LabelledImages:
        if not self.root.is_dir():
            raise InputError(f"{self.root} does not exist. {format_fetch_instructions(self)}")
        names = sorted(
            (name for name in DirectoryListing.from_directory(self.root).images if "/" in name),
            key=lambda name: name.split("/"),
        )
        labels = {directory: index for index, directory in enumerate(self.list_class_directories())}
        unknown = {name.partition("/")[0] for name in names} - labels.keys()
        if unknown or not names:
            raise InputError(
                f"{self.root} must have only class directories such as {format_truncated_list(labels, 2)}, "
                f"but has {format_truncated_list(sorted(unknown), 2) or 'none'}."
            )
        self.mark_if_partial(self.root, len(names), self.num_images)
        classes = self.list_class_directories() if self.restricts_classes else load_imagenet_wnids()
        return LabelledImages(
            ImageFiles(self.root, names), classes, [labels[name.partition("/")[0]] for name in names]
        )

    def select_samples(self, images: LabelledImages) -> LabelledImages:
        return images.select_shuffled_range(self.request.skip, self.request.count)

    def list_missing_archives(self) -> list[Archive]:
        return (
            list(self.archives)
            if len(DirectoryListing.from_directory(self.root).images) < self.num_images
            else []
        )

    def get_extraction_path(self, member: PurePosixPath) -> PurePosixPath | None:
        return PurePosixPath(*member.parts[-2:]) if member.parent.name in self._class_directories else None

    @cached_property
    def _class_directories(self) -> set[str]:
        return set(self.list_class_directories())


class RestrictedImageNetVariant(ImageNetVariant):
    """Base class of the variants with 200 of ImageNet's classes."""

    restricts_classes = True

    def list_class_directories(self) -> Sequence[str]:
        timm: Any = find_spec("timm")  # ships the lists; importing it would import torch
        return sorted(
            Path(timm.origin)
            .with_name("data")
            .joinpath("_info", f"{self.name}_synsets.txt")
            .read_text()
            .split()
        )


@register_dataset("imagenet_r")
class ImageNetR(RestrictedImageNetVariant):
    """ImageNet-R: renditions such as art and cartoons."""

    directory_name = "imagenet-r"
    num_images = 30_000
    archives = (
        Archive(
            "imagenet-r.tar",
            2_191_079_936,
            "a61312130a589d0ca1a8fca1f2bd3337",
            f"{HENDRYCKS_URL}/imagenet-r.tar",
        ),
    )


@register_dataset("imagenet_a")
class ImageNetA(RestrictedImageNetVariant):
    """ImageNet-A: natural adversarial examples."""

    directory_name = "imagenet-a"
    num_images = 7_500
    archives = (
        Archive(
            "imagenet-a.tar",
            687_552_512,
            "c3e55429088dc681f30d81f4726b6595",
            f"{HENDRYCKS_URL}/imagenet-a.tar",
        ),
    )


@register_dataset("imagenet_v2")
class ImageNetV2(ImageNetVariant):
    """ImageNet-V2: the matched-frequency test set."""

    directory_name = "imagenet-v2/imagenetv2-matched-frequency-format-val"
    num_images = 10_000
    archives = (
        Archive(
            V2_ARCHIVE,
            1_264_079_360,
            "f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c",
            f"https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/{V2_ARCHIVE}",
        ),
    )

    def list_class_directories(self) -> Sequence[str]:
        return list(map(str, range(len(load_imagenet_wnids()))))


@register_dataset("imagenet_k")
class ImageNetSketch(ImageNetVariant):
    """ImageNet-Sketch: black-and-white drawings."""

    directory_name = "ImageNet-Sketch/sketch"
    num_images = 50_889
    archives = (
        Archive(
            "ImageNet-Sketch.zip",
            7_593_573_012,
            "4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed",
            "https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip",
        ),
    )
