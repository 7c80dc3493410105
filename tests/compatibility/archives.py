"""Extracts a release's archive, and compares its files with those of the current version."""

import tarfile
from pathlib import Path

from torch.testing import assert_close

from tests.compatibility.generators import architectures  # noqa: F401

TOLERANCE = {"atol": 1e-3, "rtol": 0}  # the archives were generated on another CPU


def open_archive(release):
    archive = tarfile.open(Path(__file__).with_name(f"{release}.tar.xz"))  # noqa: SIM115
    archive.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.11.4
    return archive


def extract_archive(release, directory):
    with open_archive(release) as archive:
        archive.extractall(directory)
    return directory


def assert_same_rows(actual, expected):
    """Compare the columns that `expected` has: `confidence` within `TOLERANCE`, the others exactly."""
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert_close(float(actual_row["confidence"]), float(expected_row["confidence"]), **TOLERANCE)
        assert (actual_row | {"confidence": 0}).items() >= (expected_row | {"confidence": 0}).items()
