"""The subset of a data set that one run reads."""

import filecmp
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tta_methods.data.classes import match_classes
from tta_methods.data.corruptions.cache import build_corruption_cache
from tta_methods.data.dataset import Dataset, Domain
from tta_methods.data.labelled import LabelledData
from tta_methods.errors import InputError
from tta_methods.label_space import LabelSpace


class Selection:
    """The requested images of each domain.

    Construction lists the files and rejects missing ones. Corruptions are generated later, because they
    depend on the model's input size.

    Args:
        dataset: The data set, with its request.

    Attributes:
        domain_parts: For each domain, its natural domain and the corruption to generate or `None`.
        natural_domains: The selected images of each natural domain.
        domains: The images of each domain.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.domain_parts = {
            dataset.normalize_domain(domain): dataset.split_domain(domain)
            for domain in dataset.request.domains
        }
        names = dict.fromkeys(natural_domain for natural_domain, _ in self.domain_parts.values())
        loaded = {name: dataset.load(name) for name in names}
        dataset.validate_domains(list(loaded.values()))
        self.natural_domains = {name: self._select_samples(images, name) for name, images in loaded.items()}
        self._assign_domain_images()

    @property
    def classes(self) -> list[str]:
        """The sorted union of the class names of all domains."""
        return sorted({name for images in self.natural_domains.values() for name in images.classes or ()})

    @property
    def clean_images(self) -> LabelledData | None:
        """The uncorrupted images on which to measure forgetting, if the data set has any."""
        return self.dataset.get_clean_images(next(iter(self.natural_domains.values())))

    @property
    def targets(self) -> list[int]:
        """The targets of all natural domains, concatenated."""
        return [target for images in self.natural_domains.values() for target in images.targets]

    def match_label_space(self, label_space: LabelSpace) -> None:
        """Map the classes of every domain to the model's `label_space`."""
        class_lists = {tuple(images.classes or ()) for images in self.natural_domains.values()}
        if (
            len(class_lists) > 1
            and not label_space.class_names
            and label_space.num_classes == len(self.classes)
        ):
            # Name the outputs after the union, or each domain would number its classes from 0.
            names = [self.classes[index] for index in match_classes(self.classes, label_space)]
            label_space = replace(label_space, class_names=names)
        self.natural_domains = {
            name: images.match_label_space(label_space) for name, images in self.natural_domains.items()
        }
        self._assign_domain_images()

    def generate_corruptions(self, size: Sequence[int], on_progress: Callable[[int, int], None]) -> None:
        """Cache the corrupted images at `size` (height, width), and call `on_progress(completed, total)`."""
        for name, images in self.natural_domains.items():
            domains_by_corruption = {
                Domain(corruption, domain.severity): domain
                for domain, (natural_domain, corruption) in self.domain_parts.items()
                if natural_domain == name and corruption
            }
            if not domains_by_corruption:
                continue
            cached = build_corruption_cache(
                images.images, list(domains_by_corruption), size, self.dataset.request, on_progress
            )
            for corruption, files in cached.items():
                self.domains[domains_by_corruption[corruption]] = replace(images, images=files)

    def list_files(self) -> set[Path]:
        """Return every input file of the stream. Generated corruptions are not inputs."""
        return {path for images in self._input_images.values() for path in images.list_files()}

    def count_shared_images(self, paths: set[Path]) -> int:
        """Return how many of `paths` are images of the stream, or copies of them with the same name."""
        get_image_id = self.dataset.get_image_id

        def get_key(path: Path) -> object:
            return get_image_id(path) or (path.name, path.stat().st_size)

        stream_paths = defaultdict(list)
        for path in self.list_files():
            stream_paths[get_key(path)].append(path)
        return sum(
            any(
                get_image_id(path) or filecmp.cmp(path, stream_path, shallow=False)
                for stream_path in stream_paths[get_key(path)]
            )
            for path in paths
        )

    def _assign_domain_images(self) -> None:
        self._input_images = {
            domain: self.dataset.get_domain_images(self.natural_domains[natural_domain], domain)
            for domain, (natural_domain, _) in self.domain_parts.items()
        }
        self.domains = dict(self._input_images)

    def _select_samples(self, images: LabelledData, natural_domain: str) -> LabelledData:
        request = self.dataset.request
        required_count = request.skip + max(request.count, 1)
        if required_count > len(images):
            origin: object = self.dataset.root / natural_domain
            if self.dataset.subset == "robustbench":
                origin = "the RobustBench list (see CORRUPTION.SUBSET)"
            raise InputError(
                f"CORRUPTION.NUM_EX {request.count} and SKIP_EX {request.skip} need {required_count} images, "
                f"but {origin} has {len(images)}. NUM_EX -1 selects all of them."
            )
        return self.dataset.select_samples(images).with_white_level(request.white_level)
