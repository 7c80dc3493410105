import subprocess
import sys

import numpy as np
import pytest

from tests.helpers.images import make_image
from tta_methods.data.corruptions.imagenet_c import IMAGENET_C_CORRUPTIONS, corrupt_image
from tta_methods.data.corruptions.simple import SIMPLE_CORRUPTIONS

IMAGE = np.asarray(make_image(0, side=96))
STOCHASTIC_CORRUPTIONS = {"glass_blur", "motion_blur", "snow", "frost", "fog", "elastic_transform", "spatter"}


@pytest.mark.parametrize("name", IMAGENET_C_CORRUPTIONS)
def test_corrupt_image_depends_only_on_the_seed(name):
    np.random.seed(5)
    first, repeated, other = (corrupt_image(IMAGE, name, 3, seed) for seed in (1, 1, 2))
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert first.shape == IMAGE.shape and first.dtype == np.uint8 and (first != IMAGE).any()
    assert np.array_equal(first, repeated)
    assert np.array_equal(first, other) != (name in STOCHASTIC_CORRUPTIONS or name.endswith("noise"))


def test_corrupt_image_runs_without_opencv():
    program = """
import os, sys
os.environ["NUMBA_DISABLE_JIT"] = "1"  # compiling takes longer than interpreting on this image
sys.modules["cv2"] = None  # as without libGL: importing it raises ImportError
import numpy as np
from tta_methods.data.corruptions.imagenet_c import IMAGENET_C_CORRUPTIONS, corrupt_image
import tta_methods.data.corruptions.cache  # what a worker imports
for name in IMAGENET_C_CORRUPTIONS:
    for severity in range(1, 6):
        corrupt_image(np.full((32, 48, 3), 99, np.uint8), name, severity, 0)
assert sys.modules["cv2"] is None and "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("severity", range(1, 6))
@pytest.mark.parametrize("name", ["defocus_blur", "snow", "frost", "spatter"])
def test_opencv_shim_matches_opencv(name, severity):
    library = pytest.importorskip("imagecorruptions", exc_type=ImportError)
    assert library.corruptions.cv2.__name__ == "cv2"
    np.random.seed(severity)
    difference = np.abs(
        library.corrupt(IMAGE, severity, name).astype(int) - corrupt_image(IMAGE, name, severity, severity)
    )
    # Frost and light spatter use another bicubic kernel and another edge detector.
    approximate = name == "frost" or (name == "spatter" and severity <= 3)
    assert difference.mean() < (1.5 if approximate else 0.01)


@pytest.mark.parametrize("name", SIMPLE_CORRUPTIONS)
def test_simple_corruption_is_seeded_and_increases_with_severity(name):
    image = np.asarray(make_image(0, 48)) // 2
    assert np.array_equal(corrupt_image(image, name, 3, seed=1), corrupt_image(image, name, 3, seed=1))
    changes = [
        np.abs(corrupt_image(image, name, severity, 1) - image.astype(int)).mean() for severity in range(1, 6)
    ]
    assert changes == sorted(set(changes))
