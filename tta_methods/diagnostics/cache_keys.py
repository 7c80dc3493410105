"""Content hashes of the inputs that determine whether `check` may reuse a cached pass."""

import sys
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

from tta_methods.inference.frames import DirectoryFrames, FrameSource, collate_frames
from tta_methods.inference.predictor import Predictor
from tta_methods.io.files import hash_file, hash_values

PROBE_IMAGE_SHAPE = (240, 320, 3)


def hash_frames(frames: FrameSource) -> str:
    """Hash the name and content of each of `frames` in a directory, or the content of a video file."""
    names = sorted(frames.names) if isinstance(frames, DirectoryFrames) else [""]
    return hash_values([(name, frames.get_version(name).content_hash) for name in names])


def hash_checkpoint(path: Path) -> str:
    """Hash the checkpoint file at `path`, or the files of a model directory."""
    return _hash_files(path.glob("*")) if path.is_dir() else hash_file(path)


def hash_modules(names: Iterable[str]) -> str:
    """Hash the plug-ins in `names`, each a .py path or as the name of an imported module or package."""
    paths = []
    for name in names:
        module = sys.modules.get(name)
        paths.append(Path(getattr(module, "__file__", None) or name))
        for directory in getattr(module, "__path__", ()):
            paths += Path(directory).rglob("*.py")
    return _hash_files(paths)


def hash_behavior(source: Predictor) -> str:
    """Hash the classes of `source`, and its input and logits for a fixed image, which reflect its code."""
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=PROBE_IMAGE_SHAPE, dtype=np.uint8))
    images = collate_frames([source.reader.create_frame(image)], source.method.runtime.device)
    tensors = (images, source.runner.predict(images))
    return hash_values(
        source.classes, [sha256(x.float().cpu().numpy().tobytes()).hexdigest() for x in tensors]
    )


def _hash_files(paths: Iterable[Path]) -> str:
    return hash_values([(path.name, hash_file(path)) for path in sorted(paths) if path.is_file()])
