import pytest
import torch
from scipy.fft import dctn
from torch.testing import assert_close

from tta_methods.models.dct import MIN_FFT_SIDE_SUM, build_dct_matrix, compute_dct, compute_inverse_dct


@pytest.mark.parametrize(
    "size", [(5, 8), (1, MIN_FFT_SIDE_SUM), (6, MIN_FFT_SIDE_SUM + 1), (MIN_FFT_SIDE_SUM, 7)]
)
def test_dct_matches_scipy_and_inverts(size):
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    matrices = [build_dct_matrix(side, images.device) for side in size]
    spectrum = compute_dct(images, *matrices)
    assert_close(spectrum, torch.from_numpy(dctn(images.numpy(), axes=(2, 3), norm="ortho")))
    assert_close(compute_inverse_dct(spectrum, *matrices), images)


def test_dct_of_large_images_exports_without_fft():
    matrices = [build_dct_matrix(side, torch.device("cpu")) for side in (2, MIN_FFT_SIDE_SUM)]

    class Transform(torch.nn.Module):
        def forward(self, images):
            return compute_inverse_dct(compute_dct(images, *matrices), *matrices)

    graph = str(torch.export.export(Transform(), (torch.zeros(1, 1, 2, MIN_FFT_SIDE_SUM),)).graph)
    assert "matmul" in graph and "fft" not in graph
