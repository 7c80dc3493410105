"""ImageNet-C in its published layout."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from tta_methods.data.class_directories import label_images, list_images
from tta_methods.data.classes import IMAGENET_FILES
from tta_methods.data.corruptions.imagenet_c import IMAGENET_C_CORRUPTIONS
from tta_methods.data.dataset import CorruptedDataset, Domain, register_dataset
from tta_methods.data.download.archives import Archive, create_zenodo_archive
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError, format_truncated_list

PAPERS_IMAGENET_MODEL = "vit_base_patch16_224.augreg_in21k_ft_in1k"
ARCHIVE_CORRUPTIONS = {
    "noise.tar": IMAGENET_C_CORRUPTIONS[:3],
    "blur.tar": IMAGENET_C_CORRUPTIONS[3:7],
    "weather.tar": IMAGENET_C_CORRUPTIONS[7:11],
    "digital.tar": IMAGENET_C_CORRUPTIONS[11:15],
    "extra.tar": IMAGENET_C_CORRUPTIONS[15:],
}
NUM_IMAGES = 50_000
FETCH_COMMAND = "`tta-bench fetch`, with the arguments of this run,"

logger = logging.getLogger(__name__)


def load_robustbench_image_names() -> list[str]:
    """Return the relative paths of RobustBench's 5,000 evaluation images, in the papers' order."""
    return (IMAGENET_FILES / "imagenet_test_image_ids.txt").read_text("ascii").split()


@register_dataset("imagenet_c")
class ImageNetC(CorruptedDataset):
    """ImageNet-C (Hendrycks and Dietterich, 2019), as `<corruption>/<severity>/<wnid>/<image>`."""

    directory_name = "ImageNet-C"
    default_model = PAPERS_IMAGENET_MODEL
    archives = tuple(
        replace(create_zenodo_archive(2235448, *fields), streamed=True)
        for fields in (
            ("noise.tar", 22_565_673_785, "e80562d7f6c3f8834afb1ecf27252745"),
            ("blur.tar", 7_112_704_951, "2d8e81fdd8e07fef67b9334fa635e45c"),
            ("weather.tar", 12_797_438_995, "33ffea4db4d93fe4a428c40a6ce0c25d"),
            ("digital.tar", 7_757_510_705, "89157860d7b10d5797849337ca2e5c03"),
            ("extra.tar", 15_789_490_144, "d492dfba5fc162d8ec2c3cd8ee672984"),
        )
    )

    def load(self, domain: str) -> LabelledImages:
        if missing := [domain for domain in self.domains if not self._get_directory(domain).is_dir()]:
            archives = self._find_archives(missing)
            directories = format_truncated_list((f"{name}/{severity}" for name, severity in missing), 3)
            archive_names = format_truncated_list(archive.name for archive in archives)
            raise InputError(
                f"{self.root} lacks {directories}. {FETCH_COMMAND} downloads {archive_names} from "
                f"{archives[0].page}. Or set DATA_DIR to the directory that contains {self.directory_name}. "
                "To try a method without any download, run the config quickstart/midea."
            )
        self.subset, names = self._resolve_subset(self._get_directory(self.domains[0]), self.request.subset)
        return LabelledImages(ImageFiles(self.root, names), *label_images(names))

    def get_domain_images(self, images: LabelledImages, domain: Domain) -> LabelledImages:
        directory, names = self._get_directory(domain), images.images.names
        if not images.outputs and (missing := [name for name in names if not (directory / name).is_file()]):
            raise InputError(
                f"{directory} lacks {len(missing)} of the {len(names)} images: "
                f"{format_truncated_list(missing, 2)}. {FETCH_COMMAND} downloads them. "
                "See also CORRUPTION.SUBSET."
            )
        return replace(images, images=ImageFiles(directory, names))

    def get_image_id(self, path: Path) -> str:
        # The file name is the same under every corruption, and in ImageNet's validation set.
        return path.name

    @staticmethod
    def is_papers_model(architecture: str, checkpoint: str) -> bool:
        return architecture == PAPERS_IMAGENET_MODEL and not checkpoint

    def list_missing_archives(self) -> list[Archive]:
        return self._find_archives(
            [domain for domain in self.domains if not self._is_complete(self._get_directory(domain))]
        )

    def get_extraction_path(self, member: PurePosixPath) -> PurePosixPath | None:
        match = re.fullmatch(r"(\w+)/([1-5])/(n\d+/\w+\.JPEG)", str(member))
        is_requested = match and Domain(match[1], int(match[2])) in self.domains
        return (
            member
            if match and is_requested and (self._required_names is None or match[3] in self._required_names)
            else None
        )

    @cached_property
    def _required_names(self) -> frozenset[str] | None:
        return None if self.request.subset == "all" else frozenset(load_robustbench_image_names())

    def _is_complete(self, directory: Path) -> bool:
        if self._required_names is None:
            return sum(1 for _ in directory.glob("*/*.JPEG")) >= NUM_IMAGES
        return all((directory / name).is_file() for name in self._required_names)

    def _find_archives(self, domains: Sequence[Domain]) -> list[Archive]:
        return [
            archive
            for archive in self.archives
            if any(domain.corruption in ARCHIVE_CORRUPTIONS[archive.name] for domain in domains)
        ]

    def _get_directory(self, domain: Domain) -> Path:
        return self.root / domain.corruption / str(domain.severity)

    @staticmethod
    def _resolve_subset(directory: Path, subset: str) -> tuple[str, list[str]]:
        """Return the name of the subset that `subset` resolves to, and its image paths."""
        robustbench_names = load_robustbench_image_names()
        if subset == "robustbench":
            return subset, robustbench_names
        existing_names = list_images(directory)
        if subset == "all":
            if set(existing_names) == set(robustbench_names):
                logger.warning(
                    f"{directory} contains only the RobustBench list. "
                    f"{FETCH_COMMAND} downloads all {NUM_IMAGES:,} images."
                )
            return subset, existing_names
        if len(existing_names) >= len(robustbench_names):
            return "robustbench", robustbench_names
        logger.warning(
            f"{directory} contains {len(existing_names)} images, too few for the RobustBench list of "
            f"{len(robustbench_names)}. Using those images: the result is not comparable with "
            "published ImageNet-C figures."
        )
        order = {name: index for index, name in enumerate(robustbench_names)}
        return "partial", sorted(existing_names, key=lambda name: order.get(name, len(robustbench_names)))
