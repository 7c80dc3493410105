"""Against a stand-in with the other harness's interface."""

import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from yacs.config import CfgNode

from tta_methods import create, interop
from tta_methods.contract import make_random_batches


class HarnessBase(nn.Module):
    def __init__(self, cfg, model, num_classes):
        super().__init__()
        self.cfg, self.model = cfg, model
        self.configure_model()


@pytest.fixture
def harness(monkeypatch, model):
    cfg = CfgNode(
        {
            "RNG_SEED": 3,
            "TEST": {"BATCH_SIZE": 4},
            "COTTA": {"RST": 0.01},
            "OPTIM": {
                "METHOD": "Adam",
                "LR": 1e-3,
                "MOMENTUM": 0.9,
                "NESTEROV": True,
                "BETA": 0.9,
                "WD": 0.0,
            },
        }
    )
    classes = {"tent": None, "cotta": None, "source": None}
    registry = SimpleNamespace(
        registered_names=lambda: list(classes), register=lambda cls: classes.update({cls.__name__: cls})
    )
    modules = {
        "methods": {},
        "methods.base": {"TTAMethod": HarnessBase},
        "conf": {"cfg": cfg},
        "utils.registry": {"ADAPTATION_REGISTRY": registry},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    normalize = nn.Module()
    normalize.mean, normalize.std = torch.full((1, 3, 1, 1), 0.25), torch.full((1, 3, 1, 1), 0.5)
    wrapped = nn.Sequential(OrderedDict(normalize=normalize, model=model))
    return cfg, classes, lambda name: classes[name](cfg=cfg, model=wrapped, num_classes=10)


def test_register_avoids_name_and_group_conflicts(harness):
    cfg, classes, _ = harness
    names = interop.register()
    assert {"midea", "tta_midea", "tta_tent"} <= set(names) and classes["tent"] is None
    assert list(cfg.COTTA) == ["RST"] and "RESTORE" in cfg.TTA_COTTA and "MASK_RATIO" in cfg.MIDEA
    assert interop.register() == []


def test_adapter_applies_only_explicit_settings(harness):
    cfg, _, build = harness
    interop.register()
    assert (build("midea").tta_method.settings.optimizer, build("adma").tta_method.settings.lr) == (
        "SGD",
        1e-5,
    )
    cfg.merge_from_other_cfg(CfgNode.load_cfg("OPTIM:\n  METHOD: Adam\n  LR: 1e-3\nMIDEA:\n  MIM_WEIGHT: 0"))
    settings = build("midea").tta_method.settings
    assert (settings.optimizer, settings.lr, settings.mim_weight) == ("Adam", 1e-3, 0)


def test_adapter_supports_lists_wrapped_models_and_sliding_window(harness, model):
    cfg, _, build = harness
    interop.register()
    cfg.merge_from_list(["OPTIM.LR", "0.01"])
    theirs, ours = build("midea"), create("midea", model, mean=0.25, std=0.5, seed=3, lr=0.01)
    for _ in range(2):
        for images in make_random_batches(4, 4):
            assert_close(theirs.forward_sliding_window([images[:1]]), ours.predict(images[:1]))
            assert_close(theirs.forward_and_adapt([images]), ours(images))
        theirs.reset(), ours.reset()


def test_adapter_applies_explicit_value_equal_to_harness_default(harness):
    cfg, _, build = harness
    interop.register()
    assert not build("sar").tta_method.settings.nesterov
    cfg.merge_from_list(["OPTIM.NESTEROV", "True"])
    assert build("tta_sar").tta_method.settings.nesterov
