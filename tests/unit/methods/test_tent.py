import copy

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.config.loader import load_config
from tta_methods.contract import create_tiny_segmenter, create_tiny_vit, make_random_batches


@pytest.mark.parametrize(
    "build", [create_tiny_vit, lambda: timm.create_model("test_resnet", zero_init_last=False)]
)
def test_tent_matches_its_equations(build):
    torch.manual_seed(0)
    source = build()
    method = create("tent", source, lr=0.01, mean=0, std=1, batch_norm="batch", **FP32_CPU)
    expected = copy.deepcopy(source).train()
    norms = [m for m in expected.modules() if isinstance(m, nn.LayerNorm | nn.BatchNorm2d)]
    optimizer = torch.optim.SGD(nn.ModuleList(norms).parameters(), lr=0.01, momentum=0.9, nesterov=True)
    for images in make_random_batches(4, 4, 4):
        logits = expected(images)
        loss = equations.entropy(logits).mean()
        equations.step_optimizer(optimizer, loss)
        assert_close(method(images), logits, atol=1e-4, rtol=1e-4)
        assert_close(method.last_loss, loss)
    equations.assert_same_change(method.model.network, expected, source)


def test_tent_minimizes_entropy_on_segmenter_except_in_acdc_config():
    method = create("tent", create_tiny_segmenter(), **FP32_CPU)
    logits = method(make_random_batches(2)[0])
    assert_near(method.last_loss, -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean())
    names = ("label_maps/tent", "acdc/tent", "label_maps/pseudo_label")
    assert [load_config(name).settings.hard_labels for name in names] == [False, True, True]
