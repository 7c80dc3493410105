import pytest
import torch

from tta_methods.ops.masking import mask_top_scores
from tta_methods.runtime.generator import Generator


@pytest.mark.parametrize(
    ("patches", "ratio", "count"), [(196, 0.5, 98), (49, 0.5, 24), (100, 0.29, 29), (4, 0.1, 0)]
)
def test_mask_top_scores_masks_exactly_the_highest(patches, ratio, count):
    scores = Generator(patches).uniform(5, patches)
    assert torch.equal(mask_top_scores(scores, ratio), scores.argsort(descending=True).argsort() < count)
    assert (mask_top_scores(torch.zeros(5, patches), ratio).sum(1) == count).all()
