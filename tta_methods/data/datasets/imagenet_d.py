"""ImageNet-D and ImageNet-D109: the DomainNet classes that Rusak et al. map onto ImageNet's."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import ClassVar

from tta_methods.data.class_directories import DirectoryListing
from tta_methods.data.classes import IMAGENET_FILES, load_imagenet_wnids
from tta_methods.data.dataset import format_fetch_instructions, register_dataset
from tta_methods.data.datasets.domainnet import IMAGE_ARCHIVES, DomainNet
from tta_methods.data.download.archives import Archive
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError, format_truncated_list

# For each class that merges several DomainNet classes, the directories other than its own.
MERGED_DIRECTORIES = {
    "baseball": ("baseball_bat",),
    "bathtub": ("hot_tub",),
    "bed": ("couch",),
    "bird": ("swan",),
    "bus": ("school_bus",),
    "car": ("police_car",),
    "clock": ("alarm_clock",),
    "computer": ("keyboard", "laptop"),
    "cup": ("coffee_cup", "mug"),
    "fan": ("ceiling_fan",),
    "ice_cream": ("lollipop", "popsicle"),
    "telephone": ("cell_phone",),
    "truck": ("pickup_truck", "van"),
}


@register_dataset("imagenet_d")
class ImageNetD(DomainNet):
    """ImageNet-D: 164 DomainNet classes, each matching one or more of a model's 1,000 ImageNet classes."""

    archives = tuple(IMAGE_ARCHIVES.values())
    image_counts: ClassVar[dict[str, int]] = {
        "clipart": 26_023,
        "infograph": 28_752,
        "painting": 39_556,
        "quickdraw": 90_500,
        "real": 97_095,
        "sketch": 37_066,
    }

    @cached_property
    def imagenet_indices(self) -> dict[str, list[int]]:
        """The ascending ImageNet class indices of each class, by class name in the published order."""
        indices = json.loads((IMAGENET_FILES / "imagenet_d_classes.json").read_bytes())
        return {
            name: group for name, group in indices.items() if len(group) == 1 or not self.restricts_classes
        }

    def list_natural_domains(self) -> Sequence[str]:
        return list(self.image_counts)

    def get_default_domain_order(self, checkpoint: str) -> Sequence[str]:
        return [domain for domain in self.image_counts if domain != "quickdraw"]

    def load(self, domain: str) -> LabelledImages:
        if missing := [name for name in self._class_names if not (self.root / domain / name).is_dir()]:
            raise InputError(
                f"{self.root / domain} lacks {len(missing)} of the {len(self._class_names)} class "
                f"directories of {self.name}: {format_truncated_list(missing, 2)}. "
                f"{format_fetch_instructions(self)}"
            )
        paths = self._list_images(domain)
        self.mark_if_partial(self.root / domain, len(paths), self.image_counts[domain])
        groups = [
            [load_imagenet_wnids()[index] for index in group] for group in self.imagenet_indices.values()
        ]
        classes = sorted(group[0] for group in groups) if self.restricts_classes else load_imagenet_wnids()
        labels = {
            name: classes.index(group[0]) for name, group in zip(self.imagenet_indices, groups, strict=True)
        }
        return LabelledImages(
            ImageFiles(self.root, [path.as_posix() for path in paths]),
            classes,
            [labels[self._class_names[path.parts[1]]] for path in paths],
            class_aliases={wnid: group[0] for group in groups for wnid in group[1:]},
        )

    def list_missing_archives(self) -> list[Archive]:
        return [
            IMAGE_ARCHIVES[domain]
            for domain in self.list_requested_domains()
            if len(self._list_images(domain)) < self.image_counts[domain]
        ]

    def list_class_directories(self) -> Sequence[str]:
        return list(self._class_names)

    @cached_property
    def _class_names(self) -> dict[str, str]:
        """The class name of each DomainNet directory that the data set reads."""
        return {
            directory: name
            for name in self.imagenet_indices
            for directory in (name, *MERGED_DIRECTORIES.get(name, ()))
        }

    def _list_images(self, domain: str) -> list[PurePosixPath]:
        """Return paths relative to `root`, by class and then by file name, as Döbler et al. list them."""
        paths = [
            PurePosixPath(domain, directory, name)
            for directory in self._class_names
            for name in DirectoryListing.from_directory(self.root / domain / directory).images
        ]
        return sorted(paths, key=lambda path: (self._class_names[path.parts[1]], path.name))


@register_dataset("imagenet_d109")
class ImageNetD109(ImageNetD):
    """ImageNet-D109: the 109 classes of ImageNet-D that match exactly one ImageNet class."""

    restricts_classes = True
    image_counts: ClassVar[dict[str, int]] = {
        "clipart": 16_049,
        "infograph": 15_700,
        "painting": 23_926,
        "quickdraw": 56_000,
        "real": 58_526,
        "sketch": 22_298,
    }
