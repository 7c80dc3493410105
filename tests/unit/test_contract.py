from functools import partial

import pytest
import torch
from timm.layers import ConvNormAct
from torch import nn

import tta_methods
from tests.helpers.segmentation import create_tiny_segformer
from tests.helpers.tiny_models import FAST_SETTINGS
from tta_methods import contract
from tta_methods.contract import check_contract, create_tiny_segmenter
from tta_methods.registry import METHODS, list_classifier_methods

VARIANTS = [(name, {}) for name in tta_methods.available()] + [
    ("adma", {"masking": "augmentation", "views": 2, "restore": 0.01, "adapters": True}),
    ("cotta", {"threshold": 1, "views": 2}),
    ("vida", {"restore": 0.01, "views": 2, "optimizer": "Adam"}),
    ("eata", {"diversity_margin": 0.9, "entropy_margin": 0.9}),
    ("sar", {"entropy_margin": 0.9, "recovery_loss": 5}),
    ("keel", {"max_class_imbalance": 1000, "precision": "bf16"}),
    ("scalar", {"queue_length": 4}),
    ("vdp", {"change_threshold": 0.001}),
    ("midea", {"precision": "bf16"}),
    ("adma", {"precision": "bf16"}),
]
CLASSES = {name: METHODS[name] for name in tta_methods.available()}
CNN_METHODS = [name for name in list_classifier_methods() if not METHODS[name].needs_patches]
FEW_SCALES = {name: {"scales": [1.5]} for name in ("cotta", "vida", "svdp", "adma")}


def create_shallow_cnn():
    """Its last batch norm gets one value from each image."""
    torch.manual_seed(0)
    layers = [ConvNormAct(3, 8, 4, 4, padding=0), ConvNormAct(8, 8, 3, 2), nn.Conv2d(8, 16, 4)]
    return nn.Sequential(*layers, nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16, 10)).eval()


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_contract_holds_for_every_method(name, settings):
    check_contract(name, device="cpu", **FAST_SETTINGS.get(name, {}) | settings)


@pytest.mark.parametrize("name", CNN_METHODS)
def test_contract_holds_on_cnn(name):
    check_contract(
        name, create_shallow_cnn(), mean=0.5, std=0.25, device="cpu", **FAST_SETTINGS.get(name, {})
    )


@pytest.mark.parametrize("name", [name for name, method in CLASSES.items() if method.segments])
def test_contract_holds_on_segmentation_models(name):
    model = (
        create_tiny_segformer() if name in ("source", "tent", "adma", "midea") else create_tiny_segmenter()
    )
    check_contract(name, model, device="cpu", **FEW_SCALES.get(name, {}))


def test_contract_detects_state_outside_buffers(isolated_registry):

    @tta_methods.register("leaky")
    class Leaky(tta_methods.TTAMethod):
        calls = 0

        def step(self, images):
            self.calls += 1
            return self.model(images).logits + self.calls

    with pytest.raises(AssertionError, match="logits"):
        check_contract("leaky")


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("reset", contract.check_reset),
        ("load_state", contract.check_state_round_trip),
        ("get_rollback_modules", contract.check_non_finite_image),
        ("get_rollback_modules", contract.check_predict),
    ],
)
def test_check_detects_a_disabled_member(fault, check, model, isolated_registry, monkeypatch):
    @tta_methods.register("counting")
    class Counting(tta_methods.TTAMethod):
        def setup(self):
            self.register_buffer("step_count", torch.zeros(()))

        def step(self, images):
            return self.model.logits(images) + self.step_count.add_(1)

    make_method = partial(tta_methods.create, "counting", model)
    check(make_method, reference := contract.record_reference(make_method))
    monkeypatch.setattr(Counting, fault, lambda *_: [])
    with pytest.raises(AssertionError, match="state"):
        check(make_method, reference)


@pytest.mark.parametrize("statistics", ["alpha", "ema"])
def test_contract_holds_for_norm_variants(statistics):
    check_contract("norm", create_shallow_cnn(), mean=0.5, std=0.25, device="cpu", statistics=statistics)
