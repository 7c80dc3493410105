"""Linear layers in int8."""

import pytest
import torch
from timm.models import VisionTransformer
from torch.testing import assert_close

from tests.helpers.commands import load_runs
from tests.helpers.images import make_image
from tests.helpers.methods import HIGH_LR_SETTINGS, create_test_method
from tta_methods import Predictor
from tta_methods.contract import check_contract, make_random_batches
from tta_methods.errors import InputError
from tta_methods.io.states import read_state_metadata
from tta_methods.runtime import int8
from tta_methods.runtime.generator import Generator

pytestmark = pytest.mark.skipif(not int8.has_int8(), reason="needs an x86 CPU with AVX2")


@pytest.fixture
def disable_size_thresholds(monkeypatch):
    monkeypatch.setattr(int8, "MIN_FEATURES", 1)
    monkeypatch.setattr(int8, "MIN_ELEMENT_COUNT", 1)


@pytest.mark.parametrize("seed", range(6))
def test_int8_linear_matches_quantized_product(seed, disable_size_thresholds):
    draws, width, outputs = Generator(seed), 2 * (7 + 31 * seed), 5 + 40 * seed
    # Whole numbers times each row's own power of two, which rounding must restore from a little noise.
    inputs, weight = (
        (254 * draws.uniform(3, 20, width) - 127).round(),
        (126 * draws.uniform(outputs, width) - 63).round(),
    )
    inputs[..., 0], weight[:, 0], weight[:, 1] = -127, 100, -27
    inputs_scale, weight_scale = (
        2 ** (4 * draws.normal(*item.shape[:-1], 1)).round() for item in (inputs, weight)
    )
    noisy_inputs, noisy_weight = inputs.clone(), weight.clone()
    for item in (noisy_inputs, noisy_weight):
        item[..., 2:] += 0.9 * (draws.uniform(*item[..., 2:].shape) - 0.5) * (item[..., 2:].abs() < 60)
    bias = draws.normal(outputs) if seed % 2 else None
    expected = (inputs @ weight.T) * inputs_scale * weight_scale.T + (0 if bias is None else bias)
    assert_close(int8.int8_linear(noisy_inputs * inputs_scale, noisy_weight * weight_scale, bias), expected)


@pytest.mark.parametrize("pair", [(1, 1), (-1, -1), (1, 0), (0, -1), (1, -1), (0.7, 0.3)])
def test_int8_linear_does_not_overflow(pair, disable_size_thresholds):
    inputs, weight = torch.tensor([[1.0], [-1.0]]).expand(2, 512), torch.tensor(pair).float().repeat(16, 256)
    assert_close(int8.int8_linear(inputs, weight, None), inputs @ weight.T, atol=1e-3, rtol=0.01)


def test_int8_linear_isolates_zero_and_non_finite_rows(disable_size_thresholds):
    inputs, weight, bias = (Generator(0).normal(*shape) for shape in ((5, 16), (8, 16), (8,)))
    weight[3] = 0
    whole = int8.int8_linear(inputs, weight, bias)
    inputs[0], inputs[1, 4], inputs[2, 4] = 0, torch.nan, torch.inf
    result = int8.int8_linear(inputs, weight, bias)
    assert result[0].equal(bias) and not result[1:3].isfinite().any() and result[3:].equal(whole[3:])
    weight[5, 0] = torch.nan
    assert int8.int8_linear(inputs, weight, bias)[:, 5].isnan().all()


def test_int8_vit_predicts_in_int8_and_trains_in_fp32():
    torch.manual_seed(0)
    model, (images,) = (
        VisionTransformer(32, 4, num_classes=10, embed_dim=128, depth=2, num_heads=2),
        make_random_batches(16),
    )
    for name, differs in (("source", True), ("tent", False)):
        exact, rounded = (
            create_test_method(name, model, precision=item, mean=0.5, std=0.5)(images)
            for item in ("fp32", "int8")
        )
        assert (not rounded.equal(exact)) == differs
        assert (rounded - exact).std() < 0.03 * exact.std()


@pytest.mark.parametrize("name", ["source", "keel", "midea"])
def test_int8_satisfies_contract(name, disable_size_thresholds):
    check_contract(name, device="cpu", precision="int8", **HIGH_LR_SETTINGS.get(name, {}))


@pytest.mark.parametrize("engine", ["plain", "compiled"])
def test_int8_rejects_unsupported_engine(engine):
    with pytest.raises(InputError, match="int8 needs the eager engine"):
        create_test_method("source", precision="int8", engine=engine)


def test_int8_is_recorded_and_state_loads_in_other_precision(
    bench, balanced_checkpoint, tmp_path, disable_size_thresholds
):
    assert bench("cifar10_c/keel", "DEVICE", "cpu", "PRECISION", "int8") == 0
    assert load_runs()[0][1]["precision"] == "int8"
    with Predictor(
        balanced_checkpoint, device="cpu", precision="int8", state=(state := tmp_path / "state")
    ) as predictor:
        predictor([make_image(seed) for seed in range(8)])
    assert read_state_metadata(state)["precision"] == "int8"
    exact = Predictor(balanced_checkpoint, device="cpu", precision="fp32", state=state)
    assert_close(
        exact.method.copy_state()["tensors"], predictor.method.copy_state()["tensors"], atol=0, rtol=0
    )
