"""Download and extract the published files that a config reads."""

import io
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from filelock import FileLock

from tta_methods.console import create_transfer_bar, logger
from tta_methods.data.dataset import DATASETS, Dataset
from tta_methods.data.download.archives import (
    CHUNK_BYTES,
    Archive,
    DamagedArchiveError,
    unpack_archive,
    validate_archive_size,
    verify_checksum,
)
from tta_methods.data.download.http import Download
from tta_methods.errors import InputError, format_truncated_list
from tta_methods.io.files import annotate_os_error


def fetch_dataset(
    dataset: Dataset, mirror: str | None, local_archives: Sequence[Path], keep_archives: bool
) -> Path:
    """Make the requested part of a data set available on disk.

    Args:
        dataset: The data set, with its request.
        mirror: A base URL that serves the publisher's paths, or `None` for the publisher.
        local_archives: Archives to extract. If there are none, the missing ones are downloaded.
        keep_archives: Whether to retain downloaded archives after extraction.

    Returns:
        The directory of the data set.
    """
    if not dataset.archives:
        names = format_truncated_list((cls.name for cls in DATASETS.list_classes() if cls.archives), 20)
        advice = dataset.get_acquisition_advice() or f"The published sets are {names}."
        raise InputError(f"There is nothing to fetch for {dataset.name}. {advice}")
    if missing_paths := [path for path in local_archives if not path.is_file()]:
        raise InputError(f"No archive at {format_truncated_list(missing_paths)}.")
    dataset.root.mkdir(parents=True, exist_ok=True)
    with FileLock(dataset.root / ".fetch.lock"):
        for path in local_archives:
            _unpack_file(path, [archive.checksum for archive in dataset.archives], dataset)
        if not local_archives:
            _download_missing_archives(dataset, mirror, keep_archives)
        if missing_names := [archive.name for archive in dataset.list_missing_archives()]:
            raise InputError(
                f"{dataset.root} still lacks images from {format_truncated_list(missing_names)}."
            )
    return dataset.root


def _download_missing_archives(dataset: Dataset, mirror: str | None, keep_archives: bool) -> None:
    archives = dataset.list_missing_archives()
    local_paths = {
        archive: directory / archive.name
        for archive in archives
        for directory in (dataset.request.root, dataset.root.parent, dataset.root)
        if (directory / archive.name).is_file() and not _is_image_list(archive)
    }
    if remote_archives := [archive for archive in archives if archive not in local_paths]:
        sizes = ", ".join(f"{archive.name} {archive.size / 1e9:.1f} GB" for archive in remote_archives)
        total_size = sum(archive.size for archive in remote_archives)
        host = urlsplit(remote_archives[0].get_url(mirror)).netloc
        logger.info(f"Downloading {total_size / 1e9:.1f} GB from {host}: {sizes}.")
    for archive in archives:
        url = archive.get_url(mirror)
        if archive in local_paths:
            _unpack_file(local_paths[archive], [archive.checksum], dataset)
        elif archive.streamed and not keep_archives:
            with io.BufferedReader(Download(url), CHUNK_BYTES) as stream:
                _unpack_stream(stream, url, archive.name, archive.size, [archive.checksum], dataset)
        else:
            _download_and_unpack(archive, url, dataset, keep_archives)


def _is_image_list(archive: Archive) -> bool:
    """A text file of image paths is stored without extraction."""
    return archive.name.endswith(".txt")


def _download_and_unpack(archive: Archive, url: str, dataset: Dataset, keep_archive: bool) -> None:
    """Download to a `.part` file, from which a later call resumes."""
    partial_path = dataset.root / f"{archive.name}.part"
    try:
        with annotate_os_error(partial_path), partial_path.open("ab") as output, create_transfer_bar() as bar:
            task = bar.add_task(archive.name, total=archive.size, completed=output.tell())
            with Download(url, output.tell()) as download:
                while data := download.read(CHUNK_BYTES):
                    validate_archive_size(download.position, url)
                    bar.advance(task, output.write(data))
        if _is_image_list(archive):
            verify_checksum(partial_path, [archive.checksum])
        else:
            _unpack_file(partial_path, [archive.checksum], dataset)
    except DamagedArchiveError as error:
        partial_path.unlink()
        raise InputError(f"{error} It came from {url} and was deleted. Fetch it again.") from error
    if keep_archive or _is_image_list(archive):
        partial_path.replace(dataset.root / archive.name)
    else:
        partial_path.unlink()


def _unpack_file(path: Path, checksums: Collection[str], dataset: Dataset) -> None:
    size = path.stat().st_size
    validate_archive_size(size, path)
    with path.open("rb") as file:
        _unpack_stream(file, str(path), path.name, size, checksums, dataset)


def _unpack_stream(
    file: IO[bytes], label: str, name: str, size: int, checksums: Collection[str], dataset: Dataset
) -> None:
    with create_transfer_bar() as bar:
        on_read = partial(bar.advance, bar.add_task(f"unpacking {name}", total=size))
        unpack_archive(file, label, checksums, dataset.get_extraction_path, dataset.root, on_read)
    logger.info(f"Verified and extracted {name}.")
