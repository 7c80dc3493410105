"""Predictors on the pattern task of `tests.helpers.patterns`."""

from functools import cache

import numpy as np

from tests.helpers.patterns import (
    SIDE,
    UNNORMALIZED,
    compute_pattern_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
    reduce_contrast,
)
from tta_methods import Predictor

get_pattern_statistics = cache(lambda: compute_pattern_statistics(create_pattern_classifier()))


def create_pattern_predictor(*arguments, model=None, **options):
    options = {"source_statistics": get_pattern_statistics(), "image_size": SIDE, **UNNORMALIZED, **options}
    return Predictor(model or create_pattern_classifier(), *arguments, **options)


def draw_frames(count, seed=0, is_shifted=False):
    images = draw_images(draw_labels(count, seed), seed)
    images = reduce_contrast(images) if is_shifted else images
    return list((255 * images).round().byte().permute(0, 2, 3, 1).numpy())


def stack_probabilities(predictions):
    return np.stack([prediction.probabilities for prediction in predictions])
