"""The quick start's data: the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, 1998)."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from tta_methods.data.dataset import register_dataset
from tta_methods.data.datasets.image_folder import ImageFolder
from tta_methods.data.labelled import LabelledImages

NUM_TRAINING_IMAGES = 1000  # of 1,797
WHITE_LEVEL = 16


@register_dataset("digits")
class Digits(ImageFolder):
    """A training split for fine-tuning, and a test split under generated corruptions."""

    def load(self, domain: str) -> LabelledImages:
        return LabelledImages.from_directory(write_digit_directories(self.request.cache_directory) / "test")

    def load_training_images(self) -> LabelledImages:
        return LabelledImages.from_directory(write_digit_directories(self.request.cache_directory) / "train")


def write_digit_directories(cache_directory: Path) -> Path:
    """Write `{train,test}/<class>/<index>.png` under `cache_directory` once, and return their root."""
    root = cache_directory / "digits"
    staging_directory = cache_directory / "digits.unfinished"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / "digits.lock"):
        if not root.exists():
            from sklearn.datasets import load_digits

            digits = load_digits()
            for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
                split = "train" if index < NUM_TRAINING_IMAGES else "test"
                directory = staging_directory / split / str(label)
                directory.mkdir(parents=True, exist_ok=True)
                image = Image.fromarray((pixels * 255 / WHITE_LEVEL).astype(np.uint8))
                image.save(directory / f"{index}.png")
            staging_directory.rename(root)
    return root
