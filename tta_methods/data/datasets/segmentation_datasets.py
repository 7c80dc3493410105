"""The segmentation data sets: ACDC, Cityscapes, and custom images with label maps."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from tta_methods.data.corruptions.imagenet_c import STANDARD_CORRUPTIONS
from tta_methods.data.dataset import Dataset, register_dataset
from tta_methods.data.segmentation_dataset import SegmentationDataset, validate_not_binary_masks
from tta_methods.data.segmentation_layouts import (
    ACDC_CONDITIONS,
    Layout,
    find_acdc_domains,
    find_cityscapes_domains,
    find_custom_domains,
)


class LabelMapDataset(Dataset):
    """Base class of segmentation data sets. `find_domains` is a function of `segmentation_layouts`."""

    task = "segmentation"
    default_domains: ClassVar[Sequence[str]] = STANDARD_CORRUPTIONS
    find_domains: ClassVar[Any]

    @cached_property
    def _layout(self) -> Layout:
        return type(self).find_domains(self.root, self.request.split, self.request.ignore_index)

    def list_natural_domains(self) -> Sequence[str]:
        return list(self._layout)

    def load(self, domain: str) -> SegmentationDataset:
        return self._layout[domain]()

    def validate_domains(self, domains: Sequence[SegmentationDataset]) -> None:
        validate_not_binary_masks(domains)


@register_dataset("acdc")
class ACDC(LabelMapDataset):
    """Driving scenes in fog, at night, in rain and in snow."""

    find_domains = find_acdc_domains
    default_domains = ACDC_CONDITIONS


@register_dataset("cityscapes")
class Cityscapes(LabelMapDataset):
    """Driving scenes in clear weather, under generated corruptions."""

    find_domains = find_cityscapes_domains


@register_dataset("label_maps")
class LabelMaps(LabelMapDataset):
    """Custom `images` and `labels` directories."""

    find_domains = find_custom_domains
