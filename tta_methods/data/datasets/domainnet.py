"""DomainNet's archives, and DomainNet-126: the 126 classes of four domains that AdaContrast's lists name."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tta_methods.data.classes import DOMAINNET126
from tta_methods.data.dataset import Dataset, format_fetch_instructions, register_dataset
from tta_methods.data.download.archives import Archive
from tta_methods.data.images import ImageFiles
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.io.text import read_text

IMAGES_URL = "http://csr.bu.edu/ftp/visda/2019/multi-source"
LISTS_URL = (
    "https://raw.githubusercontent.com/mariodoebler/test-time-adaptation/"
    "8b2ed63255d906b6b0afaefc6ae630b9ec4bdaa1/classification/datasets/domainnet126_lists"
)
IMAGE_ARCHIVES = {
    domain: Archive(f"{domain}.zip", size, md5, f"{IMAGES_URL}/{directory}{domain}.zip")
    for domain, directory, size, md5 in (
        ("clipart", "groundtruth/", 13 * 10**8, "cd0d8f2d77a4e181449b78ed62bccf1e"),
        ("infograph", "", 44 * 10**8, "720380b86f9e6ab4805bb38b6bd135f8"),
        ("painting", "groundtruth/", 37 * 10**8, "1ae32cdb4f98fe7ab5eb0a351768abfd"),
        ("quickdraw", "", 5 * 10**8, "bdc1b6f09f277da1a263389efe0c7a66"),
        ("real", "", 56 * 10**8, "dcc47055e8935767784b7162e7c7cca6"),
        ("sketch", "", 25 * 10**8, "658d8009644040ff7ce30bb2e820850f"),
    )
}
TARGET_DOMAINS = {  # for each source domain
    "real": ("clipart", "painting", "sketch"),
    "clipart": ("sketch", "real", "painting"),
    "painting": ("real", "sketch", "clipart"),
    "sketch": ("painting", "clipart", "real"),
}


class DomainNet(Dataset):
    """Base class of the subsets of DomainNet. They share one directory of `<domain>/<class>/<image>`."""

    directory_name = "DomainNet-126"

    @abstractmethod
    def list_class_directories(self) -> Sequence[str]:
        """Return the names of the class directories that the subset reads."""

    def list_requested_domains(self) -> list[str]:
        """Return the natural domains of the request, each once."""
        return list(dict.fromkeys(self.split_domain(domain)[0] for domain in self.request.domains))

    def select_samples(self, images: LabelledImages) -> LabelledImages:
        return images.select_shuffled_range(self.request.skip, self.request.count)

    def get_extraction_path(self, member: PurePosixPath) -> PurePosixPath | None:
        is_required = (
            len(member.parts) == 3
            and member.parts[0] in self.list_natural_domains()
            and member.parts[1] in self.list_class_directories()
        )
        return member if is_required else None


@register_dataset("domainnet126")
class DomainNet126(DomainNet):
    """Four natural domains, each defined by a text file of image paths and labels."""

    missing_checkpoint_message = (
        "domainnet126 needs a model trained on one of its domains. Set MODEL.CKPT_PATH to AdaContrast's "
        "best_<domain>_2020.pth (linked from https://github.com/DianCh/AdaContrast), or to another one."
    )
    archives = (
        *(
            Archive(f"{domain}_list.txt", size, md5, f"{LISTS_URL}/{domain}_list.txt")
            for domain, size, md5 in (
                ("clipart", 801_252, "c0a990c9e3c01e01fd56a9fca3327e60"),
                ("painting", 1_342_584, "41853b0a9b03dfc44d0f19c129f2fa3c"),
                ("real", 2_573_477, "a42d3e913fab951033d3231faaadd446"),
                ("sketch", 987_469, "d49b8469358aadafce79f1394383f95c"),
            )
        ),
        *(IMAGE_ARCHIVES[domain] for domain in sorted(TARGET_DOMAINS)),
    )

    def list_natural_domains(self) -> Sequence[str]:
        return list(TARGET_DOMAINS)

    def get_default_domain_order(self, checkpoint: str) -> Sequence[str]:
        # AdaContrast names each checkpoint after its source domain.
        words = re.split(r"[^a-z]+", Path(checkpoint).stem.lower())
        return TARGET_DOMAINS[next((word for word in words if word in TARGET_DOMAINS), "real")]

    def load(self, domain: str) -> LabelledImages:
        if not self._get_list_path(domain).is_file():
            raise InputError(
                f"{self._get_list_path(domain)} does not exist. {format_fetch_instructions(self)}"
            )
        names, labels = self._read_list(domain)
        if missing := [name for name in names if not (self.root / name).is_file()]:
            raise InputError(
                f"{self.root} lacks {len(missing)} images: {format_truncated_list(missing, 2)}. "
                f"{format_fetch_instructions(self)}"
            )
        return LabelledImages(ImageFiles(self.root, names), DOMAINNET126, labels, ordered=True)

    def list_missing_archives(self) -> list[Archive]:
        names = []
        for domain in self.list_requested_domains():
            if not self._get_list_path(domain).is_file():
                names.append(self._get_list_path(domain).name)
                is_complete = (self.root / domain).is_dir()
            else:
                is_complete = all((self.root / name).is_file() for name in self._read_list(domain)[0])
            if not is_complete:
                names.append(f"{domain}.zip")
        return [archive for archive in self.archives if archive.name in names]

    def list_class_directories(self) -> Sequence[str]:
        return DOMAINNET126

    def _get_list_path(self, domain: str) -> Path:
        return self.root / f"{domain}_list.txt"

    def _read_list(self, domain: str) -> tuple[list[str], list[int]]:
        lines = [line.split() for line in read_text(self._get_list_path(domain)).splitlines() if line.strip()]
        valid_labels = set(map(str, range(len(DOMAINNET126))))
        if not lines or any(len(line) != 2 or line[1] not in valid_labels for line in lines):
            raise InputError(
                f"Each line of {self._get_list_path(domain)} must contain a path and a label from 0 to 125."
            )
        return [name for name, _ in lines], [int(label) for _, label in lines]
