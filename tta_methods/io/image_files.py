"""Find and log the files of a run that hold copies of input images."""

import logging
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tta_methods.io.results import ANALYSIS_DIRECTORY, PREDICTIONS_FILE, SAMPLES_FILE

logger = logging.getLogger(__name__)

# For each file pattern, the array that holds images.
IMAGE_ARRAYS = {
    SAMPLES_FILE: "jpegs",
    PREDICTIONS_FILE: "shown_images",
    f"{ANALYSIS_DIRECTORY}/*.npz": "images",
}


def find_image_files(run_directories: Iterable[Path]) -> list[Path]:
    """Return the files in `run_directories` that hold input images. No array is decompressed."""
    paths = []
    for directory in run_directories:
        for pattern, array_name in IMAGE_ARRAYS.items():
            for path in sorted(directory.glob(pattern)):
                with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                    if f"{array_name}.npy" in archive.namelist():
                        paths.append(path)
    return paths


def log_image_files(paths: Iterable[Path]) -> None:
    """Log every one of `paths` as holding input images, or nothing if there are none."""
    if lines := "".join(f"\n  {path}" for path in paths):
        logger.info(f"These files hold copies of input images:{lines}")
