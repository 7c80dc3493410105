"""CCC (Press et al., 2023), read from local tar shards. Each domain is one ordered stream."""

import hashlib
import io
import shlex
import tarfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tta_methods.console import logger
from tta_methods.data.classes import load_imagenet_wnids
from tta_methods.data.dataset import Dataset, Domain, register_dataset
from tta_methods.data.images import Images, get_subset_slice
from tta_methods.data.labelled import LabelledImages
from tta_methods.errors import InputError, resolve_choice
from tta_methods.io.files import atomic_write, get_file_signature, hash_values

GENERATOR_URL = "https://github.com/oripress/CCC"
DEFAULT_STREAM = "baseline_20_transition+speed_1000_seed_44"


@dataclass(frozen=True)
class ShardImages(Images):
    """`Images` that are JPEG members of tar files, read without extraction.

    Attributes:
        shards: The tar files.
        locations: Each image's shard index, byte offset and byte length, shape `(num_images, 3)`.
    """

    shards: Sequence[Path]
    locations: np.ndarray

    def read(self, index: int) -> Image.Image:
        shard_index, offset, length = self.locations[index].tolist()
        shard = self.shards[shard_index]
        with shard.open("rb") as file:
            file.seek(offset)
            content = file.read(length)
        try:
            return Image.open(io.BytesIO(content), formats=["JPEG"]).convert("RGB")
        except OSError as error:
            raise InputError(f"Cannot read the image at byte {offset:,} of {shard}.") from error

    def compute_fingerprint(self, indices: Iterable[int] | None = None) -> str:
        lengths = self.locations[slice(None) if indices is None else np.asarray(indices), 2]
        return hashlib.sha256(lengths.tobytes()).hexdigest()[:16]

    def select_range(self, skip: int, count: int) -> "ShardImages":
        return replace(self, locations=self.locations[get_subset_slice(skip, count, len(self.locations))])

    def list_files(self) -> set[Path]:
        return set(self.shards)


@register_dataset("ccc")
class CCC(Dataset):
    """Continuously Changing Corruptions, as `CCC/<stream>/serial_<index>.tar`."""

    directory_name = "CCC"
    default_model = "resnet50.tv_in1k"
    is_precropped = True

    def get_acquisition_advice(self) -> str:
        return (
            f"CCC is generated from ImageNet's validation set by generate.py of {GENERATOR_URL}. "
            f"This command writes the default stream, {DEFAULT_STREAM}: python generate.py --imagenetval "
            f"IMAGENET/val --dest {shlex.quote(str(self.root))} --baseline 20 --processind 3 "
            "--totalprocesses 9"
        )

    def list_natural_domains(self) -> Sequence[str]:
        names = sorted({path.parent.name for path in self.root.glob("*/serial_00000.tar")})
        if not names:
            raise InputError(f"{self.root} has no <stream>/serial_00000.tar. {self.get_acquisition_advice()}")
        return names

    def get_default_domain_order(self, checkpoint: str) -> Sequence[str]:
        return [DEFAULT_STREAM]

    def split_domain(self, domain: Domain) -> tuple[str, None]:
        stream = resolve_choice(domain.corruption, self.list_natural_domains(), "stream (CORRUPTION.TYPE)")
        return stream, None

    def load(self, domain: str) -> LabelledImages:
        """Return the stream `domain`. Shards beyond the requested images are not opened."""
        request = self.request
        shards = []
        tables: list[np.ndarray] = []
        for shard_index, shard in enumerate(sorted((self.root / domain).glob("serial_*.tar"))):
            if request.count != -1 and sum(map(len, tables)) >= request.skip + request.count:
                break
            expected_name = f"serial_{shard_index:05d}.tar"
            if shard.name != expected_name:
                raise InputError(f"{shard.parent} lacks {expected_name}: the shards must be consecutive.")
            shards.append(shard)
            tables.append(np.insert(self._load_shard_index(shard), 0, shard_index, axis=1))
        table = np.concatenate(tables)
        return LabelledImages(ShardImages(shards, table[:, :3]), load_imagenet_wnids(), table[:, 3].tolist())

    def _load_shard_index(self, shard: Path) -> np.ndarray:
        """Cache `_build_shard_index`, which reads 75,000 tar headers."""
        key = hash_values(shard.absolute(), get_file_signature(shard))
        path = self.request.cache_directory / "ccc" / f"{key}.npy"
        if not path.exists():
            logger.info(f"Indexing {shard}.")
            with atomic_write(path) as temporary:
                np.save(temporary, _build_shard_index(shard))
        return np.load(path)


def _build_shard_index(shard: Path) -> np.ndarray:
    """Return each image's byte offset, byte length and label, shape `(num_images, 3)`."""
    locations = {}
    labels = {}
    try:
        archive: Any
        with tarfile.open(shard, "r:") as archive:
            for member in archive:
                sample, _, kind = member.name.rpartition("/")[2].partition(".")
                if kind == "input.jpg":
                    locations[sample] = member.offset_data, member.size
                elif kind == "output.cls":
                    labels[sample] = int(archive.extractfile(member).read())
            # tarfile raises no error for a file that is truncated between two members.
            has_end_marker = archive.offset < shard.stat().st_size
        has_valid_labels = set(labels.values()) <= set(range(len(load_imagenet_wnids())))
        if not (has_end_marker and locations and has_valid_labels):
            raise ValueError("the end marker, the images or their labels are missing")
        return np.array([(*location, labels[sample]) for sample, location in locations.items()], np.int64)
    except (tarfile.TarError, KeyError, ValueError) as error:
        raise InputError(f"{shard} is not a complete shard of CCC: {error}.") from error
