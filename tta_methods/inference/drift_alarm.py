"""An online test of whether a stream's color, contrast and spectrum differ from the training images'.

Each image's descriptor is whitened with the source's moments, and clipped to its expected norm. The drift
score is the squared norm of the mean of these vectors over a window, in [0, 1]. A camera shift moves all
images in one direction. A change of the class prior moves them little, and clipping bounds each outlier.
"""

import math

import torch
from torch import Tensor

from tta_methods.models.source_statistics import InputStatistics
from tta_methods.ops.input_alignment import InputAlignment, compute_image_descriptors

WINDOW_IMAGES = 64
ALARM_THRESHOLD = 0.2  # Twice the score of a window that holds the most atypical single class.
CLEAR_THRESHOLD = 0.6 * ALARM_THRESHOLD
DOMAIN_IMAGES = 32  # Images after a detection that locate the new domain.
RECENT_IMAGES = 16  # Images that tell a further shift from a return to the source domain.


class DriftAlarm:
    """Detects a shift from the `source` statistics, and each further shift while the alarm is active.

    Attributes:
        score: The drift score of the latest window. Missing images count as unshifted.
        is_active: Whether the score has exceeded `ALARM_THRESHOLD`, and not yet fallen to `CLEAR_THRESHOLD`.
        shift_count: The number of shifts detected.
    """

    def __init__(self, source: InputStatistics) -> None:
        self.score = 0.0
        self.is_active = False
        self.shift_count = 0
        self._source = InputAlignment(source)
        self._window = torch.zeros(0, 0)  # whitened descriptors, oldest first
        self._images_since_shift = 0
        self._domain_center: Tensor | None = None

    def update(self, images: Tensor) -> None:
        """Add `images`, shape `(batch, channels, height, width)`, in [0, 1]."""
        band_count = self._source.count_shared_bands(*images.shape[2:])
        self.update_descriptors(compute_image_descriptors(images)[:, : 2 + band_count].cpu())

    def update_descriptors(self, descriptors: Tensor) -> None:
        """Add the leading rows of image `descriptors`, shape `(batch, rows, channels)`."""
        differences = (descriptors - self._source.source_mean[: descriptors.shape[1]]).flatten(1)
        width = differences.shape[1]
        if width != self._window.shape[1]:  # the first batch, or another image size
            self._window, self._domain_center = torch.zeros(0, width), None
        whitened = differences @ self._source.whitening[:width, :width].T
        self._window = torch.cat([self._window, whitened])[-WINDOW_IMAGES:]
        self._images_since_shift += len(descriptors)

        self.score = compute_drift_score(self._window, WINDOW_IMAGES)
        was_active = self.is_active
        self.is_active = self.score > (CLEAR_THRESHOLD if was_active else ALARM_THRESHOLD)
        if self.is_active and (not was_active or self._detect_further_shift()):
            self.shift_count += 1
            self._images_since_shift, self._domain_center = 0, None

    def _detect_further_shift(self) -> bool:
        window = self._window[-self._images_since_shift :]
        if self._domain_center is None:
            if len(window) >= DOMAIN_IMAGES:
                self._domain_center = window.median(0).values
            return False
        return (
            compute_drift_score(window - self._domain_center, WINDOW_IMAGES) > ALARM_THRESHOLD
            and compute_drift_score(window[-RECENT_IMAGES:], RECENT_IMAGES) > ALARM_THRESHOLD
        )


def compute_drift_score(whitened: Tensor, image_count: int) -> float:
    """Return the drift score of `whitened` descriptors, shape `(N, width)`, in a window of `image_count`."""
    norms = whitened.norm(dim=1, keepdim=True).clamp(min=math.sqrt(whitened.shape[1]))
    return float(((whitened / norms).sum(0) / image_count).square().sum())
