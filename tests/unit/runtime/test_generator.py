import pytest
import torch
from scipy.stats import kstest

from tta_methods.runtime.generator import Generator


def splitmix64(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_generator_matches_splitmix64_for_any_grouping(seed):
    generator, reference = Generator(seed), splitmix64(seed)
    drawn = torch.cat([generator.uniform(*shape).flatten() for shape in [(3,), (), (40, 5)]])
    assert drawn.tolist() == [((next(reference) >> 41) + 0.5) / 2**23 for _ in range(204)]


def test_generator_matches_distribution_moments():
    generator = Generator(1)
    assert kstest(generator.uniform(50_000, low=2, high=5), "uniform", (2, 3)).pvalue > 0.01
    assert kstest(generator.normal(50_000), "norm").pvalue > 0.01
