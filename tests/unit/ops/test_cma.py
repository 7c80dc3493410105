import torch

from tta_methods.ops.cma import CMA
from tta_methods.runtime.generator import Generator


def test_cma_minimizes_a_rotated_ill_conditioned_quadratic():
    search = CMA(6, 12, 1.0)
    generator = Generator(0)
    transform = torch.linalg.qr(generator.normal(6, 6)).Q * torch.logspace(0, 2, 6)
    for _ in range(150):
        points = search.ask(generator)
        search.tell(points, ((points - 3) @ transform).square().sum(1))
    assert (search.mean - 3).abs().max() < 1e-3
