"""Write a label map and a color overlay for each segmented frame, at the frame's original size."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from tta_methods.data.overlays import build_palette, draw_overlay
from tta_methods.io.files import TEMPORARY_PREFIX
from tta_methods.io.ownership import OutputKind, remove_output, warn_if_not_owned, write_output

MAX_PALETTE_SIZE = 256
JPEG_QUALITY = 90


class LabelMapWriter:
    """Writes below `directory`, with one color for each of `class_names`."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self._directory = directory
        self._palette = build_palette(class_names)
        self._kind = OutputKind(
            "a label map or overlay from `adapt`", self._matches_content, is_editable=True
        )

    def write_label_map(self, name: str, image: Image.Image, labels: np.ndarray) -> None:
        """Write `labels`, of shape `(H, W)`, and their overlay on `image`, for the frame `name`."""
        if len(self._palette) <= MAX_PALETTE_SIZE:  # Viewers show the colors, and programs read the indices.
            label_map = Image.fromarray(labels.astype(np.uint8))
            label_map.putpalette(self._palette.tobytes())
        else:
            label_map = Image.fromarray(labels.astype(np.uint16))
        label_path, overlay_path = self._get_paths(name)
        with warn_if_not_owned(), write_output(label_path, self._kind, durable=False) as temporary:
            label_map.save(temporary)
        overlay = Image.fromarray(draw_overlay(np.asarray(image), labels, self._palette))
        with warn_if_not_owned(), write_output(overlay_path, self._kind, durable=False) as temporary:
            overlay.save(temporary, quality=JPEG_QUALITY)

    def remove_label_map(self, name: str) -> None:
        """Delete the files of the frame `name`, unless a user edited them."""
        for path in self._get_paths(name):
            with warn_if_not_owned():
                remove_output(path, self._kind)

    def remove_temporary_files(self) -> None:
        """Delete the temporary files of a killed process."""
        for path in self._directory.rglob(f"{TEMPORARY_PREFIX}*"):
            path.unlink()

    def _get_paths(self, name: str) -> tuple[Path, Path]:
        return self._directory / "labels" / f"{name}.png", self._directory / "overlays" / f"{name}.jpg"

    def _matches_content(self, path: Path) -> bool:
        """Recognize a file that has no recorded hash by its encoding."""
        with Image.open(path) as image:
            if isinstance(image, JpegImageFile):
                buffer = io.BytesIO()
                Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=JPEG_QUALITY)
                reference = JpegImageFile(io.BytesIO(buffer.getvalue()))
                return not image.getexif() and image.quantization == reference.quantization
            if len(self._palette) > MAX_PALETTE_SIZE:
                return image.mode == "I;16"
            return bytes(image.getpalette() or ()).startswith(self._palette.tobytes())
