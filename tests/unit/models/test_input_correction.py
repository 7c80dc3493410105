import torch

from tests.helpers.equations import assert_near
from tta_methods.models.input_correction import QuantileMatching, compute_intensity_quantiles
from tta_methods.ops.statistics_accumulator import InputStatisticsAccumulator


def test_quantiles_move_only_toward_training_range():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(100, 3, 20, 30, generator=generator) ** torch.linspace(0.5, 1.5, 100).view(
        -1, 1, 1, 1
    )
    accumulator = InputStatisticsAccumulator()
    for batch in images.split(32):
        accumulator.update(batch)
    quantile_range, quantiles = accumulator.compute().quantile_range, compute_intensity_quantiles(images)
    assert_near(quantile_range, quantiles.quantile(torch.tensor([0.16, 0.84]), 0), atol=0.01)

    is_within = (quantiles == quantiles.clamp(*quantile_range)).all(1)
    assert is_within.any()
    assert_near(QuantileMatching(quantile_range, 1)(images)[is_within], images[is_within])
    matched = compute_intensity_quantiles(QuantileMatching(quantile_range, 0.5)(0.3 * images))
    assert_near(matched, (0.3 * quantiles + (0.3 * quantiles).clamp(*quantile_range)) / 2)
    assert QuantileMatching(quantile_range, 1)(torch.zeros(1, 3, 4, 4)).isfinite().all()
