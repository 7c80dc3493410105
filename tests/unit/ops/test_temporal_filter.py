import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.helpers.equations import assert_near
from tta_methods.ops.temporal_filter import TemporalHMMFilter


def sample_uniform(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(3))
def test_temporal_filter_matches_its_equations(seed):
    labels = (5 * sample_uniform(seed, 20)).long().repeat_interleave(8)
    logits = 2 * F.one_hot(labels, 5) + 3 * sample_uniform(seed, 160, 5)
    hmm_filter = TemporalHMMFilter(5)
    correlation = 0.5
    mean_probabilities = torch.full((5,), 0.2)
    belief = torch.full((5,), 0.2)
    similarity = torch.corrcoef(logits)
    for t, z in enumerate(logits):
        closer_fraction = (
            np.mean([similarity[t, t - 1] > similarity[t, t - lag] for lag in range(10, 18)])
            if t >= 17
            else 0.5
        )
        correlation = correlation + (closer_fraction - correlation) / 64
        mean_probabilities = mean_probabilities + (z.softmax(0) - mean_probabilities) / 64
        expected = (
            z + (0.9 * belief / (mean_probabilities + mean_probabilities @ mean_probabilities) + 0.1).log()
            if correlation > 0.6
            else z
        )
        belief = expected.softmax(0)
        assert_near(hmm_filter(z[None])[0], expected)
    assert hmm_filter.is_active
