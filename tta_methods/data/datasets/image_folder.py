"""Custom clean images, as `DATA_DIR/<class>/<image>`."""

from collections.abc import Sequence

from tta_methods.data.corruptions.imagenet_c import CLEAN, STANDARD_CORRUPTIONS
from tta_methods.data.dataset import DEFAULT_DOMAIN, Dataset, Domain, register_dataset
from tta_methods.data.labelled import LabelledImages


@register_dataset("folder")
class ImageFolder(Dataset):
    """One directory per class, under generated corruptions."""

    default_domains = STANDARD_CORRUPTIONS
    is_precropped = True

    def list_natural_domains(self) -> Sequence[str]:
        return [DEFAULT_DOMAIN]

    def load(self, domain: str) -> LabelledImages:
        return LabelledImages.from_directory(self.root)

    def split_domain(self, domain: Domain) -> tuple[str, str]:
        # Clean images also go through the corruption cache, so that all domains have the same crop.
        return DEFAULT_DOMAIN, super().split_domain(domain)[1] or CLEAN
