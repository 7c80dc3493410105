"""Sharing the source model's forward passes changes no output."""

import pytest
import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

from tests.helpers.images import make_image
from tta_methods import create, load_model
from tta_methods.diagnostics.forward_cache import ForwardCache
from tta_methods.engine.loop import Batch, Callback, run_stream
from tta_methods.methods.keel import AdaptationMode
from tta_methods.ops.statistics_accumulator import SourceStatisticsAccumulator

IMAGES = torch.stack([to_tensor(make_image(seed)) for seed in range(96)])
OPTIONS = {"device": "cpu", "precision": "fp32", "mean": [0.5] * 3, "std": [0.5] * 3}


class OutputRecorder(Callback):
    def __init__(self, keel):
        self.keel, self.logits, self.modes = keel, [], set()

    def on_batch_end(self, batch, outputs):
        self.logits.append(torch.stack(outputs))
        self.modes.add(self.keel.mode)


def run_methods(model, images, is_cached):
    """Return the recorded outputs of Source, NEO and two Keels, and the number of calls of their heads."""
    source = create("source", model, **OPTIONS)
    accumulator = SourceStatisticsAccumulator(source.model, [])
    accumulator.update(IMAGES)
    keel_options = {"source_statistics": accumulator.compute(), "uncertainty_exponent": 0, **OPTIONS}
    methods = [
        source,
        create("neo", model, **OPTIONS),
        create("keel", model, **keel_options),
        create("keel", model, class_shares="balanced", **keel_options),
    ]
    calls = []
    for method in methods:
        method.model.head.register_forward_hook(lambda *_: calls.append(None))
    recorder = OutputRecorder(methods[-1])
    batches = [Batch(images=batch, size=len(batch)) for batch in images.split(8)]
    run_stream(batches, methods, [ForwardCache(methods), recorder] if is_cached else [recorder])
    assert not any("forward" in vars(method.model) for method in methods)
    return recorder, len(calls)


def create_batch_norm_model():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(width, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU()) for width in (3, 8, 8)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)).eval()


@pytest.mark.parametrize("architecture", ["vit", "batch_norm"])
def test_forward_cache_preserves_outputs_across_a_shift(architecture, balanced_checkpoint):
    model = load_model(balanced_checkpoint) if architecture == "vit" else create_batch_norm_model()
    images = torch.cat([IMAGES[:16], 0.3 * IMAGES[16:56], IMAGES[56:]])
    expected, expected_count = run_methods(model, images, is_cached=False)
    actual, actual_count = run_methods(model, images, is_cached=True)
    torch.testing.assert_close(torch.cat(actual.logits, 1), torch.cat(expected.logits, 1))
    active_mode = AdaptationMode.TRAINING if architecture == "vit" else AdaptationMode.ADAPTING
    assert actual.modes >= {AdaptationMode.PAUSED, active_mode} and actual_count < expected_count


def test_forward_cache_runs_one_pass_while_no_method_adapts(balanced_checkpoint):
    recorder, call_count = run_methods(load_model(balanced_checkpoint), IMAGES[:32], is_cached=True)
    assert recorder.modes == {AdaptationMode.PAUSED} and call_count == 4
