"""CIFAR-10-C and CIFAR-100-C in their published layout."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import ClassVar

import numpy as np

from tta_methods.data.classes import CIFAR10, CIFAR100
from tta_methods.data.dataset import CorruptedDataset, Domain, register_dataset
from tta_methods.data.download.archives import Archive, create_zenodo_archive
from tta_methods.data.images import ImageRows
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError

NUM_SEVERITIES = 5
PAPERS_CIFAR_MODEL = "vit_base_patch16_384"
MISSING_CHECKPOINT_TEMPLATE = (
    "{0}_c needs a model trained on {0}: set MODEL.CKPT_PATH. Use the ViDA authors' .t7 file (linked from "
    "https://github.com/Yangsenqiao/vida), or fine-tune one with `tta-bench fit {0} --out {0}.safetensors`."
)


class CifarC(CorruptedDataset):
    """One .npy file per corruption, whose rows are the five severities in order."""

    classes: ClassVar[Sequence[str]]
    uses_second_crop = False

    def load(self, domain: str) -> LabelledImages:
        all_labels = self._load_array("labels")
        self.images_per_severity, remainder = divmod(len(all_labels), NUM_SEVERITIES)
        labels = all_labels[: self.images_per_severity]
        is_valid = all_labels.ndim == 1 and set(labels.tolist()) <= set(range(len(self.classes)))
        if remainder or not is_valid or (all_labels != np.tile(labels, NUM_SEVERITIES)).any():
            raise InputError(
                f"{self.root / 'labels.npy'} must contain the same labels five times, "
                f"each from 0 to {len(self.classes) - 1}."
            )
        for corruption in {domain.corruption for domain in self.domains}:
            images = self._load_array(corruption)
            if (images.dtype, len(images), images.shape[3:]) != (np.uint8, len(all_labels), (3,)):
                raise InputError(
                    f"{self.root / corruption}.npy must contain {len(all_labels)} uint8 RGB images, "
                    f"got {images.dtype} of shape {images.shape}."
                )
        rows = ImageRows(self.root, range(len(labels)))
        return LabelledImages(rows, self.classes, labels.tolist(), ordered=True)

    def get_domain_images(self, images: LabelledImages, domain: Domain) -> LabelledImages:
        start = (domain.severity - 1) * self.images_per_severity + images.images.rows.start
        rows = ImageRows(self.root / f"{domain.corruption}.npy", range(start, start + len(images)))
        return replace(images, images=rows)

    @staticmethod
    def is_papers_model(architecture: str, checkpoint: str) -> bool:
        # The papers' weights have no published checksum, so the file's suffix identifies them.
        return Path(checkpoint).suffix == ".t7" and architecture.startswith(PAPERS_CIFAR_MODEL)

    def list_missing_archives(self) -> list[Archive]:
        names = ["labels", *(domain.corruption for domain in self.domains)]
        return [] if all(_is_complete(self.root / f"{name}.npy") for name in names) else list(self.archives)

    def get_extraction_path(self, member: PurePosixPath) -> PurePosixPath | None:
        # Extract every corruption: adding one later would repeat the entire download.
        return PurePosixPath(member.name) if re.fullmatch(r"\w+\.npy", member.name) else None

    def _load_array(self, name: str) -> np.ndarray:
        path: Path = self.root / f"{name}.npy"
        command = f"`tta-bench fetch --cfg {self.name}/base DATA_DIR {shlex.quote(str(self.root.parent))}`"
        if not path.is_file():
            (archive,) = self.archives
            raise InputError(
                f"{path} is missing. {command} downloads {archive.name} ({archive.size / 1e9:.1f} GB) from "
                f"{archive.page}. Or set DATA_DIR to the directory that contains {self.directory_name}."
            )
        if not _is_complete(path):
            raise InputError(f"{path} is damaged or truncated. {command} replaces it.")
        return np.load(path, mmap_mode="r")


@register_dataset("cifar10_c")
class Cifar10C(CifarC):
    """CIFAR-10-C (Hendrycks and Dietterich, 2019)."""

    directory_name = "CIFAR-10-C"
    classes = CIFAR10
    missing_checkpoint_message = MISSING_CHECKPOINT_TEMPLATE.format("cifar10")
    archives = (
        create_zenodo_archive(2535967, "CIFAR-10-C.tar", 2_918_471_680, "56bf5dcef84df0e2308c6dcbcbbd8499"),
    )


@register_dataset("cifar100_c")
class Cifar100C(CifarC):
    """CIFAR-100-C (Hendrycks and Dietterich, 2019)."""

    directory_name = "CIFAR-100-C"
    classes = CIFAR100
    missing_checkpoint_message = MISSING_CHECKPOINT_TEMPLATE.format("cifar100")
    archives = (
        create_zenodo_archive(3555552, "CIFAR-100-C.tar", 2_918_473_216, "11f0ed0f1191edbf9fa23466ae6021d3"),
    )


def _is_complete(path: Path) -> bool:
    try:
        return np.lib.format.open_memmap(path, "r").ndim > 0
    except (ValueError, EOFError, FileNotFoundError):
        return False
