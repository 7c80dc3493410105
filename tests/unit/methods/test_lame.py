import pytest
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import make_random_batches


@pytest.mark.parametrize("affinity", ["rbf", "knn"])
def test_lame_matches_its_equations(affinity, model):
    (images,) = make_random_batches(9)
    phi = F.normalize(equations.compute_features(model, images))
    log_probabilities = equations.compute_logits(model, images).log_softmax(1)
    d = (phi[:, None] - phi).norm(dim=2)
    w = (-(d**2) / (2 * d.sort(1).values[:, 4].mean() ** 2)).exp()
    if affinity == "knn":
        w = ((d > 0) & (d <= d.sort(1).values[:, 5:6])).float()
    y = log_probabilities.softmax(1)
    for _ in range(100):
        y = (log_probabilities + w @ y).softmax(1)
    assert_near(create("lame", model, affinity=affinity, **FP32_CPU)(images).softmax(1), y)
