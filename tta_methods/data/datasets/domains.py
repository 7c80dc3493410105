"""Custom natural domains, as `DATA_DIR/<domain>/<class>/<image>`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tta_methods.data.class_directories import (
    get_natural_sort_key,
    is_visible_name,
    normalize_unicode,
)
from tta_methods.data.dataset import Dataset, register_dataset
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError


@register_dataset("domains")
class Domains(Dataset):
    """One directory per domain, each with one directory per class."""

    default_model = "vit_small_patch16_224.augreg_in21k_ft_in1k"

    def list_natural_domains(self) -> Sequence[str]:
        return list(self._directories)

    def load(self, domain: str) -> LabelledImages:
        return LabelledImages.from_directory(self._directories[domain])

    @cached_property
    def _directories(self) -> dict[str, Path]:
        directories = [
            path
            for path in self.root.glob("*/")
            if is_visible_name(path.name) and path.is_dir() and any(map(Path.is_dir, path.iterdir()))
        ]
        if not directories:
            raise InputError(
                f"{self.root} must contain one directory per domain, each with one directory per class. "
                "For class directories without domains, use the data set `folder`."
            )
        directories.sort(key=lambda path: get_natural_sort_key(path.name))
        return {normalize_unicode(path.name): path for path in directories}
