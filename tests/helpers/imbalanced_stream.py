"""Synthetic predictions on a stream with a 70 % class, and simulated rounds of labels for them."""

from dataclasses import replace

import numpy as np

from tta_methods.diagnostics.candidates import SOURCE, Candidate
from tta_methods.diagnostics.check_result import CheckResult
from tta_methods.diagnostics.prediction_cache import Features, PredictionCache
from tta_methods.label_space import LabelSpace


def make_predictions(labels, recalls, seed=0, class_count=7):
    """Each row of `recalls` is a candidate's recall on class 0 and on the others. Errors are correlated."""
    generator = np.random.default_rng(seed)
    difficulty = generator.random(len(labels))
    wrong = (labels + generator.integers(1, class_count, len(labels))) % class_count
    predictions = []
    for dominant_recall, rare_recall in recalls:
        draws = np.where(generator.random(len(labels)) < 0.8, difficulty, generator.random(len(labels)))
        predictions.append(np.where(draws < np.where(labels, rare_recall, dominant_recall), labels, wrong))
    return np.array(predictions)[..., None]


def make_stream(recalls, image_count=1000, class_count=7):
    """Return a cache for Source and a candidate per further row of `recalls`, and the true classes."""
    prior = [0.7, *[0.3 / (class_count - 1)] * (class_count - 1)]
    labels = np.random.default_rng(1).choice(class_count, image_count, p=prior)
    cache = PredictionCache(
        candidates=[SOURCE, *map(Candidate, ["norm", "neo", "keel"][: len(recalls) - 1])],
        label_space=LabelSpace(class_count, [f"class {index}" for index in range(class_count)]),
        architecture="tiny",
        is_shuffled=False,
        unreadable_count=0,
        source_prediction_counts=[0] * len(recalls),
        names=[f"{index}.png" for index in range(image_count)],
        sampling_keys=np.random.default_rng(0).random(image_count),
        predictions=make_predictions(labels, recalls, class_count=class_count),
        confidences=np.ones((len(recalls), image_count)),
        features=Features(np.zeros((image_count, 1)), np.zeros((image_count, 1))),
        thumbnails={},
    )
    return cache, labels


def label_rounds(cache, labels, seed, round_count, **fields):
    """Return the result after `round_count` rounds of a sample that is drawn anew with `seed`."""
    cache = replace(cache, sampling_keys=np.random.default_rng([seed, 1]).random(len(labels)))
    result = CheckResult(cache, {}, [], **fields)
    for _ in range(round_count):
        indices = [index for stratum in result.sample.pending_strata for index in stratum.missing_indices]
        result = replace(result, labels=result.labels | {cache.names[i]: int(labels[i]) for i in indices})
    return result
