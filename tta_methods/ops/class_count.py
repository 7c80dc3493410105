"""Thresholds that papers publish separately for each number of classes."""

from collections.abc import Mapping

import numpy as np


def interpolate_by_class_count(published: Mapping[int, float], num_classes: int) -> float:
    """Interpolate the `published` values at `num_classes` on a log scale, clamping outside their range."""
    counts, values = zip(*published.items(), strict=True)
    return float(np.interp(np.log(num_classes), np.log(counts), values))
