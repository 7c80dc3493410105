import copy

import timm
import torch
from torch import nn

from tests.helpers.equations import assert_near
from tests.helpers.patterns import create_pattern_classifier, draw_images, draw_labels, reduce_contrast
from tta_methods.ops.feature_alignment import FeatureAlignment, find_alignment_layers

ON, OFF = torch.tensor(True), torch.tensor(False)


def test_layers_are_batch_norms_of_first_half():
    with torch.device("meta"):
        names = list(find_alignment_layers(timm.create_model("resnet18")))
    assert (names[0], names[-1], len(names)) == ("bn1", "layer2.1.bn2", 10)
    assert not find_alignment_layers(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2)))


def test_alignment_matches_equations_and_folds_into_network():
    network, source = create_pattern_classifier(has_batch_norm=True), torch.tensor([[0.4] * 3, [0.012] * 3])
    alignment, weight, mean, square = FeatureAlignment(network, {"0": source}), 0, 0, 0
    for seed, (count, factor) in enumerate([(4, 0.5), (1, 0.8), (8, 0.6)]):
        images = reduce_contrast(draw_images(draw_labels(count), seed), factor) + 0.02 * seed
        weight = weight * (31 / 32) ** count + count
        mean += count / weight * (images.mean((0, 2, 3), keepdim=True) - mean)
        square += count / weight * (images.square().mean((0, 2, 3), keepdim=True) - square)
        expected = network((images - mean) * ((0.012 + 1e-5) / (square - mean**2 + 1e-5)).sqrt() + 0.4)
        alignment.advance(count, restart=OFF)
        with alignment.attach(network, ON, count):
            assert_near(network(images), expected, atol=1e-3)
    alignment.fold_into(folded := copy.deepcopy(network))
    assert_near(folded(images), expected, atol=1e-3)


def test_disabled_alignment_changes_nothing():
    network, images = (
        create_pattern_classifier(has_batch_norm=True),
        reduce_contrast(draw_images(draw_labels(4))),
    )
    alignment, expected = FeatureAlignment(network, {}), network(images)
    with alignment.attach(network, OFF, 4):
        assert torch.equal(network(images), expected)
    assert torch.equal(alignment.stream_moments, alignment.source_moments) and alignment.image_weight == 0
