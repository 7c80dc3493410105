"""Corrupt clean image files once, and cache the results on disk."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tta_methods.data.class_directories import normalize_unicode
from tta_methods.data.corruptions.imagenet_c import (
    CLEAN,
    IMAGENET_C_CORRUPTIONS,
    MIN_IMAGE_SIDE,
    corrupt_image,
)
from tta_methods.data.dataset import DatasetRequest, Domain
from tta_methods.data.decoding import is_opaque_8bit
from tta_methods.data.images import ImageFiles, crop_like_imagenet_c, stretch_image
from tta_methods.errors import require_extra
from tta_methods.io.files import atomic_write, hash_file, hash_values

JPEG_QUALITY = 85  # as in ImageNet-C
END_MARKERS = (b"\xff\xd9", b"\x60\x82")  # the last two bytes of a JPEG file, and of a PNG file
LIBRARY_VERSION = "1.1.5"  # of imagecorruptions-imaug, which the extra pins
CACHE_VERSION = 1  # increment it whenever the same input would give different pixels


def build_corruption_cache(
    clean_images: ImageFiles,
    domains: Sequence[Domain],
    size: Sequence[int],
    request: DatasetRequest,
    on_progress: Callable[[int, int], None],
) -> dict[Domain, ImageFiles]:
    """Generate the corrupted files that are not yet cached.

    Args:
        clean_images: The images to corrupt.
        domains: The corruptions and severities.
        size: The height and width of the generated images.
        request: Provides the cache directory, the crop and the number of processes.
        on_progress: Called with the completed and the total number of images.

    Returns:
        The cached files of each domain, in the order of `clean_images`.
    """
    size = [max(side, MIN_IMAGE_SIDE) for side in size]
    parameters: list[object] = [CACHE_VERSION, LIBRARY_VERSION, size]
    if request.use_full_frame:
        parameters.append("whole")
    directories = {
        domain: request.cache_directory / "corrupted" / domain.corruption / str(domain.severity)
        for domain in domains
    }
    cached_names = [_compute_cached_name(clean_images, name, parameters) for name in clean_images.names]
    jobs = []
    for name, cached_name in zip(clean_images.names, cached_names, strict=True):
        paths = {domain: directory / cached_name for domain, directory in directories.items()}
        if missing_paths := {domain: path for domain, path in paths.items() if not _is_complete(path)}:
            jobs.append((replace(clean_images, names=[name]), missing_paths, size, request.use_full_frame))
    if any(domain.corruption in IMAGENET_C_CORRUPTIONS for _, paths, *_ in jobs for domain in paths):
        require_extra("imagecorruptions", "corruptions", "Applying ImageNet-C's corruptions to your images")
    if jobs:
        _run_jobs(jobs, min(request.num_workers, len(jobs)), on_progress)
    return {domain: ImageFiles(directory, cached_names) for domain, directory in directories.items()}


def _run_jobs(jobs: Sequence[tuple], num_workers: int, on_progress: Callable[[int, int], None]) -> None:
    with ExitStack() as stack:
        map_jobs: Any = map
        if num_workers > 1:
            pool = ProcessPoolExecutor(num_workers, initializer=_exit_with_parent)
            stack.callback(pool.shutdown, cancel_futures=True)
            map_jobs = pool.map
        for completed_count, _ in enumerate(map_jobs(_corrupt_file, *zip(*jobs, strict=True)), 1):
            on_progress(completed_count, len(jobs))


def _exit_with_parent() -> None:
    """End this worker when its parent is killed. `ProcessPoolExecutor` would leave it running."""
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()


def _compute_cached_name(images: ImageFiles, name: str, parameters: list[object]) -> str:
    """Hash the file's content into the name, so that an edited image is corrupted again."""
    path = images.root / name
    decoding = [] if is_opaque_8bit(path) else [images.white_level]
    return f"{hash_values(parameters, normalize_unicode(name), hash_file(path), *decoding)}.jpg"


def _is_complete(path: Path) -> bool:
    """Cached files are not fsynced, so a power failure can leave one empty or truncated."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() in END_MARKERS
    return False


def _corrupt_file(file: ImageFiles, paths: dict[Domain, Path], size: list[int], use_full_frame: bool) -> None:
    image = file.read(0)
    name = normalize_unicode(file.names[0])
    pixels = np.asarray(stretch_image(image, size) if use_full_frame else crop_like_imagenet_c(image, size))
    for domain, path in paths.items():
        seed = int(hash_values(name, domain), 16) % 2**32
        with atomic_write(path, durable=False) as temporary:
            if domain.corruption == CLEAN:  # lossless, despite the suffix
                Image.fromarray(pixels).save(temporary, "PNG", compress_level=1)
            else:
                Image.fromarray(corrupt_image(pixels, *domain, seed)).save(temporary, quality=JPEG_QUALITY)
