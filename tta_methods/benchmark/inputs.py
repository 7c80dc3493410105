"""The images that a benchmark reads: the stream, the source data and the clean evaluation set."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from tta_methods.benchmark.segments import list_domains, plan_segments
from tta_methods.config.schema import Config
from tta_methods.data.classes import load_imagenet_wnids
from tta_methods.data.labelled import LabelledData
from tta_methods.data.selection import Selection
from tta_methods.engine.builders import build_dataset, load_clean_images, load_source_images
from tta_methods.errors import InputError
from tta_methods.io.files import get_file_signature, hash_values
from tta_methods.protocols.base import Segment


@dataclass(frozen=True)
class BenchmarkInputs:
    """The data of a benchmark, listed but not yet decoded or corrupted.

    Attributes:
        segments: The plan of the stream, with the data set's spelling of each domain.
        selection: The images of those domains.
        source: The labeled source data, if the method uses any.
        clean: The images that measure forgetting, under `TEST.FORGETTING`.
    """

    segments: list[Segment]
    selection: Selection
    source: LabelledData | None
    clean: LabelledData | None

    @classmethod
    def from_config(cls, cfg: Config) -> Self:
        """Return the inputs of `cfg`. Raise `InputError` if the source data overlaps the stream."""
        segments = plan_segments(cfg)
        dataset = build_dataset(cfg, list_domains(segments))
        selection = Selection(dataset)
        # A model that is restricted to the data set's classes has no output for ImageNet's others.
        is_restricted = dataset.restricts_classes and not cfg.model.classes
        excluded_classes = set(load_imagenet_wnids()) - set(selection.classes) if is_restricted else ()
        source = load_source_images(cfg, excluded_classes)
        if source and (shared_count := selection.count_shared_images(source.images.list_files())):
            raise InputError(
                f"{shared_count} source images are also in the stream, which would leak their labels. Use "
                "another SOURCE.DATA_DIR, or split this one with CORRUPTION.NUM_EX N and SOURCE.SKIP_EX N."
            )
        normalize = cache(dataset.normalize_domain)
        segments = [replace(segment, domains=tuple(map(normalize, segment.domains))) for segment in segments]
        return cls(segments, selection, source, _load_forgetting_images(cfg, selection))

    def compute_signature(self) -> str:
        """Return a hash that changes when an input file is edited, added or removed."""
        return hash_values(
            [
                [(path.absolute(), get_file_signature(path)) for path in sorted(data.list_files())]
                for data in (self.selection, self.source, self.clean)
                if data
            ]
        )


def _load_forgetting_images(cfg: Config, selection: Selection) -> LabelledData | None:
    if not cfg.test.forgetting:
        return None
    if cfg.test.clean_dir:
        images_per_domain = len(next(iter(selection.domains.values())))
        return load_clean_images(cfg, cfg.test.clean_dir, False).select_range(0, images_per_domain)
    if selection.clean_images is None:
        raise InputError(f"{cfg.dataset.name} has no clean images. TEST.FORGETTING needs TEST.CLEAN_DIR.")
    return selection.clean_images
