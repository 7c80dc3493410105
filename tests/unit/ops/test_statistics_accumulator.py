import pytest
import torch
from torch.nn import functional as F

from tests.helpers.equations import assert_near
from tests.helpers.patterns import (
    UNNORMALIZED,
    compute_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
)
from tta_methods import InputError, create
from tta_methods.contract import create_tiny_segmenter
from tta_methods.ops import statistics_accumulator
from tta_methods.ops.input_alignment import compute_image_descriptors

LABELS = draw_labels(200)
IMAGES = draw_images(LABELS)


@pytest.mark.parametrize("batch_size", [7, 200])
def test_statistics_equal_those_of_all_images_at_once(batch_size):
    model = create_pattern_classifier(has_batch_norm=True)
    statistics = compute_statistics(model, IMAGES, LABELS, batch_size)
    descriptors, features, logits = compute_image_descriptors(IMAGES), model[:3](IMAGES), model(IMAGES)
    assert_near(statistics.input.mean, descriptors.mean(0))
    assert_near(statistics.input.covariance, descriptors.flatten(1).T.cov(correction=0))
    assert_near(statistics.layer_moments["0"], torch.stack([IMAGES.mean((0, 2, 3)), IMAGES.var((0, 2, 3))]))
    assert_near((statistics.feature_mean, statistics.feature_std), (features.mean(0), features.std(0)))
    assert_near(statistics.class_prior, LABELS.bincount() / 200)
    assert_near(statistics.class_logit_means, torch.stack([logits[k == LABELS].mean(0) for k in range(10)]))


def test_unlabelled_images_give_everything_but_class_prior():
    statistics = compute_statistics(create_pattern_classifier(), IMAGES)
    assert statistics.class_prior is None and len(statistics.centroids) >= 10
    assert statistics.class_logit_means.argmax(1).tolist() == list(range(10))


def test_statistics_hold_no_single_images_features():
    model, labels = create_pattern_classifier(), torch.tensor([0] * 40 + [1, 2])
    images = draw_images(labels)
    statistics = compute_statistics(model, images, labels)
    assert (F.normalize(model[:3](images), dim=1) @ statistics.centroids.T).max() < 0.995
    assert torch.cdist(model(images), statistics.class_logit_means).min() > 0.1


def test_memory_is_bounded_by_reservoir(monkeypatch):
    monkeypatch.setattr(statistics_accumulator, "RESERVOIR_SIZE", 32)
    accumulator = statistics_accumulator.SourceStatisticsAccumulator(
        create("source", create_pattern_classifier(), **UNNORMALIZED).model
    )
    sizes = []
    for images in IMAGES.split(50):
        accumulator.update(images)
        sizes.append(sum(value.numel() for value in vars(accumulator).values() if torch.is_tensor(value)))
    assert len(set(sizes)) == 1


def test_segmenter_has_only_input_statistics():
    statistics = compute_statistics(create_tiny_segmenter(), IMAGES[:16], device="cpu")
    assert statistics.image_count == 16 and statistics.centroids is None and not statistics.layer_moments


@pytest.mark.parametrize(
    ("count", "offset", "message"), [(15, 0, "at least 16 images"), (32, 5, "num_classes=10")]
)
def test_invalid_input_is_rejected(count, offset, message):
    with pytest.raises(InputError, match=message):
        compute_statistics(create_pattern_classifier(), IMAGES[:count], LABELS[:count] + offset)
