"""The base class and the registry of data sets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, NamedTuple

from tta_methods.console import logger
from tta_methods.data.class_directories import normalize_unicode
from tta_methods.data.corruptions.imagenet_c import (
    CLEAN,
    GENERATED_CORRUPTIONS,
    IMAGENET_C_CORRUPTIONS,
    STANDARD_CORRUPTIONS,
)
from tta_methods.data.download.archives import Archive
from tta_methods.data.labelled import LabelledData
from tta_methods.data.segmentation_dataset import DEFAULT_IGNORE_INDEX
from tta_methods.errors import InputError, resolve_choice
from tta_methods.plugins import Registry

DEFAULT_DOMAIN = ""  # the natural domain of a data set with a single set of images


class Domain(NamedTuple):
    """One condition of a stream.

    Attributes:
        corruption: A corruption, a natural domain, or `<natural domain>/<corruption>`.
        severity: From 1 to 5, or 0 for an uncorrupted natural domain.
    """

    corruption: str
    severity: int


@dataclass(frozen=True)
class DatasetRequest:
    """The part of a data set that a run reads.

    Attributes:
        root: The value of `DATA_DIR`.
        cache_directory: The directory for generated files.
        domains: The domains of the stream.
        skip: The number of leading images to skip in each domain.
        count: The number of images per domain, or -1 for all that follow `skip`.
        subset: The value of `CORRUPTION.SUBSET`.
        num_workers: The number of processes that generate corruptions.
        split: The split of a segmentation data set.
        ignore_index: The label of pixels that are not scored.
        white_level: The value of white in files with more than 8 bits per channel.
        use_full_frame: Whether images are stretched, not cropped, to the model's size before corruption.
    """

    root: Path
    cache_directory: Path
    domains: Sequence[Domain]
    skip: int = 0
    count: int = -1
    subset: str = "auto"
    num_workers: int = 1
    split: str = "auto"
    ignore_index: int = DEFAULT_IGNORE_INDEX
    white_level: float | None = None
    use_full_frame: bool = False


class Dataset(ABC):
    """Base class for labeled data sets. Subclasses implement `load`, and get every generated corruption.

    Args:
        request: The part of the data set to read.

    Attributes:
        name: The registered name.
        task: `"classification"` or `"segmentation"`.
        directory_name: The directory of a published data set. `DATA_DIR` may be it or its parent.
        archives: The files that `tta-bench fetch` downloads.
        default_model: The default of `MODEL.ARCH`.
        default_domains: The default of `CORRUPTION.TYPE`. If empty, all natural domains are used.
        missing_checkpoint_message: If set, no pretrained model fits, and a run without a checkpoint fails
            with this message.
        is_precropped: Whether all images have one size, or are cropped to one before a run.
        uses_second_crop: Whether the papers' preprocessing resizes and crops the images again.
        restricts_classes: Whether the model's outputs are restricted to the classes of the data set.
        subset: The subset that was loaded, as results record it.
        root: The directory that contains the data.
    """

    name: ClassVar[str]
    task: ClassVar[str] = "classification"
    directory_name: ClassVar[str] = ""
    archives: ClassVar[Sequence[Archive]] = ()
    default_model: ClassVar[str] = "vit_base_patch16_224.augreg_in21k_ft_in1k"
    default_domains: ClassVar[Sequence[str]] = ()
    missing_checkpoint_message: ClassVar[str] = ""
    is_precropped: ClassVar[bool] = False
    uses_second_crop: ClassVar[bool] = True
    restricts_classes: ClassVar[bool] = False
    subset = "all"

    def __init__(self, request: DatasetRequest) -> None:
        self.request = request
        self.root = _resolve_root(request.root, PurePosixPath(self.directory_name).parts)

    @abstractmethod
    def load(self, domain: str) -> LabelledData:
        """Return all images of the natural `domain` in stream order. Raise `InputError` if any is missing."""

    def list_natural_domains(self) -> Sequence[str]:
        """Return the names that `load` accepts."""
        return self.default_domains or [DEFAULT_DOMAIN]

    def get_default_domain_order(self, checkpoint: str) -> Sequence[str]:
        """Return the domains of a stream whose config lists none, for the model at the path `checkpoint`."""
        return [name or CLEAN for name in self.list_natural_domains()]

    def split_domain(self, domain: Domain) -> tuple[str, str | None]:
        """Return the natural domain of `domain`, and the corruption to generate or `None`."""
        natural_domains = self.list_natural_domains()
        if DEFAULT_DOMAIN in natural_domains:
            natural_domain, corruption = DEFAULT_DOMAIN, domain.corruption
        else:
            natural_domain, _, corruption = normalize_unicode(domain.corruption).partition("/")
            if natural_domain not in natural_domains:
                natural_domain = resolve_choice(
                    natural_domain, natural_domains, "natural domain (CORRUPTION.TYPE)"
                )
        corruption = resolve_choice(corruption or CLEAN, GENERATED_CORRUPTIONS, "CORRUPTION.TYPE")
        return natural_domain, None if corruption == CLEAN else corruption

    def normalize_domain(self, domain: Domain) -> Domain:
        """Return `domain` in the spelling that results record."""
        natural_domain, corruption = self.split_domain(domain)
        if corruption is None:
            return Domain(natural_domain or CLEAN, 0)
        return Domain(f"{natural_domain}/{corruption}" if natural_domain else corruption, domain.severity)

    def select_samples(self, images: Any) -> LabelledData:
        """Return the requested subset of `images`, the result of `load`."""
        return images.select_range(self.request.skip, self.request.count)

    def mark_if_partial(self, directory: Path, image_count: int, published_count: int) -> None:
        """Warn and set `subset` if the `image_count` of `directory` is below `published_count`."""
        if image_count < published_count:
            self.subset = "partial"
            logger.warning(
                f"{directory} contains {image_count} of the {published_count:,} images, so the result is not "
                "comparable with published figures."
            )

    def get_domain_images(self, images: Any, domain: Domain) -> LabelledData:
        """Return the files of `domain` for the selected `images`. By default, domains share their files."""
        return images

    def get_clean_images(self, images: LabelledData) -> LabelledData | None:
        """Return the clean version of the selected `images` for measuring forgetting, or `None`."""
        return images if DEFAULT_DOMAIN in self.list_natural_domains() else None

    def validate_domains(self, domains: Sequence[Any]) -> None:  # noqa: B027
        """Raise `InputError` for a fault that is visible only across all loaded `domains`."""

    def get_image_id(self, path: Path) -> str | None:
        """Return an id that the image at `path` has under every corruption, or `None` to compare contents."""
        return None

    def load_training_images(self) -> LabelledData | None:
        """Return the images on which a run without a checkpoint fine-tunes its model, or `None`."""
        return None

    @staticmethod
    def is_papers_model(architecture: str, checkpoint: str) -> bool:
        """Return whether the ViDA, ADMA and MiDEA papers ran `architecture` and `checkpoint` here."""
        return False

    def get_acquisition_advice(self) -> str:
        """Return instructions for obtaining a data set that has no `archives`, or an empty string."""
        return ""

    def list_missing_archives(self) -> list[Archive]:
        """Return the archives that contain requested files that are not on disk."""
        return []

    def get_extraction_path(self, member: PurePosixPath) -> PurePosixPath | None:
        """Return the path under `root` for an archive's `member`, or `None` to skip it."""
        return None


class CorruptedDataset(Dataset):
    """Base class for data sets that are published with their corruptions applied."""

    default_domains = STANDARD_CORRUPTIONS
    is_precropped = True

    def list_natural_domains(self) -> Sequence[str]:
        return [DEFAULT_DOMAIN]

    def split_domain(self, domain: Domain) -> tuple[str, None]:
        return DEFAULT_DOMAIN, None

    def normalize_domain(self, domain: Domain) -> Domain:
        name = resolve_choice(domain.corruption, GENERATED_CORRUPTIONS, "CORRUPTION.TYPE")
        if name not in IMAGENET_C_CORRUPTIONS:
            raise InputError(f"{self.name} has no clean images, which CORRUPTION.TYPE {name!r} requires.")
        return Domain(name, domain.severity)

    def get_clean_images(self, images: LabelledData) -> None:
        return None

    @cached_property
    def domains(self) -> list[Domain]:
        """The requested domains, normalized."""
        return [self.normalize_domain(domain) for domain in self.request.domains]


def format_fetch_instructions(dataset: Dataset) -> str:
    """Return the sentences that tell a user how to obtain the missing files of `dataset`."""
    return (
        "Run `tta-bench fetch` with the arguments of this run, or set DATA_DIR to the directory that "
        f"contains {dataset.directory_name}."
    )


def _resolve_root(data_directory: Path, parts: tuple[str, ...]) -> Path:
    """Return the directory whose path ends in `parts`.

    `data_directory` may be any directory on that path, or the one into which the archive was extracted.
    """
    if data_directory.name in parts:
        return data_directory.joinpath(*parts[parts.index(data_directory.name) + 1 :])
    candidates = [data_directory.joinpath(*parts), data_directory.joinpath(*parts[-1:])]
    return next(filter(Path.is_dir, candidates), candidates[0])


DATASETS: Registry[Dataset] = Registry("data set", "tta_methods.data.datasets", "tta_methods.datasets")
register_dataset = DATASETS.register
