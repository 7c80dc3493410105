"""Uncropped copies of the images that a user is asked to label."""

from collections.abc import Collection
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from tta_methods.diagnostics.recording import encode_thumbnail
from tta_methods.inference.deployment_config import DeploymentConfig
from tta_methods.inference.frames import UNKNOWN_VERSION, Frame, FrameReader, FrameSource, FrameVersion

PREVIEW_SIDE = 800


class PreviewReader(FrameReader):
    """Decodes images without a model's preprocessing."""

    @property
    def min_decode_side(self) -> int:
        return PREVIEW_SIDE

    def create_frame(
        self, image: Image.Image, name: str = "", version: FrameVersion = UNKNOWN_VERSION
    ) -> Frame:
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        return Frame(name, version, np.asarray(image))


class _Complement:
    """Contains every name that is not in `names`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = set(names)

    def __contains__(self, name: object) -> bool:
        return name not in self._names


def read_previews(frames: FrameSource, names: Collection[str], cfg: DeploymentConfig) -> dict[str, bytes]:
    """Return a JPEG file for each of the readable `frames` in `names`, decoded as `cfg` says."""
    no_metadata: Any = None
    reader = PreviewReader(cfg.task, no_metadata, 0, cfg.input.white_level)
    with closing(frames.read_frames(_Complement(names), reader)) as stream:
        return {
            frame.name: encode_thumbnail(frame.pixels, PREVIEW_SIDE)
            for frame in stream
            if frame.pixels is not None
        }
