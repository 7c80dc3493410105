"""Verify and extract published archives. Their content is not trusted until the checksum matches."""

import hashlib
import io
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from tta_methods.errors import InputError
from tta_methods.io.files import annotate_os_error

MAX_MEMBER_BYTES = 10**9  # the published members are under 0.16 GB
MAX_ARCHIVE_BYTES = 50 * 10**9  # compressed or extracted; the published archives are under 23 GB
CHUNK_BYTES = 2**20
ZIP_SIGNATURE = b"PK\x03\x04"
MD5_HEX_LENGTH = 32

# A member's name, its size in bytes, and a function that opens it if it is a regular file.
Member = tuple[str, int, Callable[[], Any] | None]


@dataclass(frozen=True)
class Archive:
    """A downloadable file of a data set.

    Attributes:
        name: The file name.
        size: The size in bytes, for messages only.
        checksum: The MD5 or SHA-256 digest in hexadecimal.
        url: The download URL.
        page: The URL of the page that describes it.
        streamed: Whether it is extracted while downloading, because it is too large to store as well.
    """

    name: str
    size: int
    checksum: str
    url: str
    page: str = ""
    streamed: bool = False

    def get_url(self, mirror: str | None = None) -> str:
        """Return the download URL, with its scheme and host replaced by `mirror` if that is given."""
        return re.sub("^[a-z]+://[^/]+", lambda _: mirror.rstrip("/"), self.url) if mirror else self.url


class DamagedArchiveError(InputError):
    """An archive was received completely, but it is not the published file."""


def create_zenodo_archive(record: int, name: str, size: int, md5: str) -> Archive:
    """Return the file `name` of a Zenodo `record`, with its `size` in bytes and its `md5` digest."""
    page = f"https://zenodo.org/records/{record}"
    return Archive(name, size, md5, f"{page}/files/{name}?download=1", page)


def validate_archive_size(byte_count: int, label: object) -> None:
    """Raise `DamagedArchiveError`, naming `label`, if `byte_count` exceeds `MAX_ARCHIVE_BYTES`."""
    if byte_count > MAX_ARCHIVE_BYTES:
        raise DamagedArchiveError(f"{label} is larger than {MAX_ARCHIVE_BYTES / 1e9:.0f} GB.")


def unpack_archive(
    file: IO[bytes],
    label: str,
    checksums: Collection[str],
    get_extraction_path: Callable[[PurePosixPath], PurePosixPath | None],
    output_directory: Path,
    on_read: Callable[[int], None],
) -> None:
    """Extract a zip file, or a tar stream in a single pass.

    Args:
        file: The archive, open for reading.
        label: Its name in error messages.
        checksums: The accepted digests. No file reaches `output_directory` unless one matches.
        get_extraction_path: Maps a member to its relative output path, or to `None` to skip it.
        output_directory: The destination.
        on_read: Called with the byte count of each read.
    """
    staging_directory = output_directory / ".unpacking"
    reader = _ChecksumReader(file, label, checksums, on_read)
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    try:
        stream = io.BufferedReader(reader, CHUNK_BYTES)
        if file.seekable() and stream.peek(len(ZIP_SIGNATURE)).startswith(ZIP_SIGNATURE):
            reader.verify_checksum()
            paths = _extract_members(_read_zip_members(file), label, get_extraction_path, staging_directory)
        else:
            paths = _extract_members(_read_tar_members(stream), label, get_extraction_path, staging_directory)
            reader.verify_checksum()
        for path in paths:
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / path).replace(output_directory / path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def verify_checksum(path: Path, checksums: Collection[str]) -> None:
    """Raise `DamagedArchiveError` unless the digest of the file at `path` is one of `checksums`."""
    with path.open("rb") as file:
        _ChecksumReader(file, str(path), checksums, lambda byte_count: None).verify_checksum()


def _read_tar_members(stream: IO[bytes]) -> Iterator[Member]:
    archive: Any
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        while member := archive.next():
            archive.members.clear()  # tarfile would retain a million headers
            yield member.name, member.size, partial(archive.extractfile, member) if member.isfile() else None


def _read_zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            open_member = None if member.is_dir() else partial(archive.open, member)
            yield member.filename, member.file_size, open_member


def _extract_members(
    members: Iterator[Member],
    label: str,
    get_extraction_path: Callable[[PurePosixPath], PurePosixPath | None],
    directory: Path,
) -> set[PurePosixPath]:
    paths = set()
    total_size = 0
    try:
        for name, size, open_member in members:
            total_size += size
            parsed = PureWindowsPath(name)  # splits on both separators
            if parsed.anchor or ".." in parsed.parts:
                raise DamagedArchiveError(f"{label} contains {name!r}, a path outside its directory.")
            if size > MAX_MEMBER_BYTES or total_size > MAX_ARCHIVE_BYTES:
                raise DamagedArchiveError(f"{label} exceeds the size limit at {name!r}.")
            if open_member and (path := get_extraction_path(PurePosixPath(name))):
                with annotate_os_error(directory / path):
                    (directory / path).parent.mkdir(parents=True, exist_ok=True)
                    with (directory / path).open("wb") as output:
                        shutil.copyfileobj(open_member(), output)
                paths.add(path)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DamagedArchiveError(f"{label} is not a complete archive: {error}.") from error
    return paths


class _ChecksumReader(io.RawIOBase):
    """Hashes and counts the bytes that are read through it."""

    def __init__(
        self, file: IO[bytes], label: str, checksums: Collection[str], on_read: Callable[[int], None]
    ) -> None:
        self.file = file
        self.label = label
        self.checksums = checksums
        self.on_read = on_read
        self.byte_count = 0
        algorithm = "md5" if len(min(checksums)) == MD5_HEX_LENGTH else "sha256"
        self.hasher = hashlib.new(algorithm, usedforsecurity=False)

    def verify_checksum(self) -> None:
        while self.read(CHUNK_BYTES):  # the checksum also covers the bytes after the last member
            pass
        if self.hasher.hexdigest() not in self.checksums:
            raise DamagedArchiveError(
                f"{self.label} is damaged or truncated: its {self.hasher.name.upper()} is not the "
                "publisher's."
            )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.file.read(len(buffer))
        buffer[: len(data)] = data
        self.hasher.update(data)
        self.byte_count += len(data)
        validate_archive_size(self.byte_count, self.label)
        self.on_read(len(data))
        return len(data)
