import copy
import pickle

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close

from tta_methods import create
from tta_methods.models.batch_norm import (
    POOLED_BATCH_SIZE,
    AlphaBatchNorm,
    BatchStatisticsBatchNorm,
    PooledBatchNorm,
    RobustBatchNorm,
    TrackingBatchNorm,
    TrainingBatchNorm,
    convert_batch_norms,
    enable_test_time_bn,
    freeze_bn_statistics,
    is_pooled,
    pool_statistics,
    restrict_statistics,
)
from tta_methods.runtime.generator import Generator

LAYERS = {
    "2d": (lambda: nn.BatchNorm2d(3), (3, 5, 2)),
    "3d": (lambda: nn.BatchNorm3d(3), (3, 2, 2, 2)),
    "synchronized": (lambda: nn.SyncBatchNorm(3), (3, 2, 2)),
    "fused activation": (lambda: BatchNormAct2d(3), (3, 2, 2)),
    "no running statistics": (lambda: nn.BatchNorm2d(3, track_running_stats=False), (3, 2, 2)),
    "one value per image": (lambda: nn.BatchNorm1d(3), (3,)),
}
OPTIONS = {
    BatchStatisticsBatchNorm: {},
    PooledBatchNorm: {},
    AlphaBatchNorm: {"alpha": 0.1},
    TrainingBatchNorm: {"momentum": 0.1},
    RobustBatchNorm: {"momentum": 0.1},
    TrackingBatchNorm: {},
}


@pytest.mark.parametrize("subset_size", [1, 3, 6])
@pytest.mark.parametrize(("mode", "batch_size"), [("batch", 6), ("pooled", 6), ("pooled", POOLED_BATCH_SIZE)])
@pytest.mark.parametrize("layer_name", LAYERS)
def test_restrict_statistics_equals_forward_on_subset(layer_name, mode, batch_size, subset_size):
    generator = Generator(subset_size)
    create_layer, shape = LAYERS[layer_name]
    norm = create_layer().eval()
    for tensor in (*norm.parameters(), *(buffer for buffer in norm.buffers() if buffer.ndim)):
        tensor.data = generator.uniform(3, low=0.5, high=2)
    enable_test_time_bn([norm], mode)
    reference = copy.deepcopy(norm)
    inputs = (2 + 3 * generator.normal(batch_size, *shape)).requires_grad_()
    mask = generator.uniform(batch_size).argsort() < subset_size
    weights = generator.normal(subset_size, *shape)

    def append_gradients(layer, outputs):
        return outputs, torch.autograd.grad((weights * outputs).sum(), [inputs, *layer.parameters()])

    with pool_statistics(list(filter(is_pooled, [norm, reference])), batch_size, torch.zeros(())):
        expected = append_gradients(reference, reference(inputs[mask]))
        with restrict_statistics([norm], mask):
            assert_close(append_gradients(norm, norm(inputs)[mask]), expected, atol=1e-4, rtol=1e-4)
    assert_close(norm.state_dict(), reference.state_dict())
    assert_close(norm(inputs), reference(inputs))


def test_restrict_statistics_stays_finite_with_empty_mask():
    norms = [nn.BatchNorm2d(3) for _ in range(30)]
    enable_test_time_bn(norms, "batch")
    with restrict_statistics(norms, torch.zeros(4, dtype=torch.bool)):
        assert nn.Sequential(*norms)(Generator(0).normal(4, 3, 2, 2)).isfinite().all()


@pytest.mark.parametrize("adaptive_class", OPTIONS)
def test_convert_batch_norms_preserves_keys_activation_and_pickling(adaptive_class):
    norm = BatchNormAct2d(3).eval()
    keys = list(norm.state_dict())
    convert_batch_norms([norm], adaptive_class, **OPTIONS[adaptive_class])
    inputs = Generator(0).normal(4, 3, 2, 2)
    assert list(norm.state_dict()) == keys
    assert norm(inputs).min() == 0
    restored = pickle.loads(pickle.dumps(norm))
    assert type(restored) is type(norm) and torch.equal(restored(inputs), norm(inputs))
    freeze_bn_statistics(norm, batch_size=4)
    assert type(norm) is BatchNormAct2d


@pytest.mark.parametrize(
    ("name", "class_name"),
    [("tent", "PooledBatchNorm2d"), ("keel", "TrackingBatchNorm2d"), ("rotta", "RobustBatchNorm2d")],
)
def test_method_prints_converted_class_and_exports_original_class(name, class_name):
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3)).eval()
    method = create(name, network, mean=0, std=1, device="cpu")
    assert class_name in repr(method)
    assert type(network[0]) is type(method.export()[0]) is nn.BatchNorm2d
