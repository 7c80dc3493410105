import copy
import gc

import pytest
import torch
from torch import nn

from tests.helpers.equations import FP32_CPU
from tests.helpers.patterns import create_pattern_classifier
from tests.helpers.predictors import create_pattern_predictor, draw_frames
from tta_methods import Predictor, create
from tta_methods.runtime import weight_sharing
from tta_methods.runtime.weight_sharing import SharedWeights

FRAMES = draw_frames(48, is_shifted=True)


def count_private_weight_copies(predictor):
    tensors = [
        *predictor.method.state_dict().values(),
        *predictor.method.method._initial_state["tensors"].values(),
    ]
    shape = create_pattern_classifier()[2].weight.shape
    return sum(not torch._C._is_cow_tensor(tensor) for tensor in tensors if tensor.shape == shape)


def test_shared_weights_stay_shared_until_training_which_reaches_no_other_model(tmp_path):
    model = create_pattern_classifier()
    expected = copy.deepcopy(model.state_dict())
    aligning = create_pattern_predictor(model=model, lr=0, state=tmp_path / "state.safetensors")
    pool_size = len(weight_sharing._pool)
    training = create_pattern_predictor(model=model, class_shares="balanced", lr=1.0)
    assert len(weight_sharing._pool) <= pool_size
    aligning(FRAMES), training(FRAMES)
    aligning.load_state(aligning.save_snapshot())
    assert count_private_weight_copies(aligning) == 0 < count_private_weight_copies(training)
    assert not training.method.method.model.network[2].weight.equal(expected["2.weight"])
    for method in (aligning.method.method, training.method.source):
        torch.testing.assert_close(method.model.network.state_dict(), expected, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    training.reset()
    assert count_private_weight_copies(training) == 0


def test_further_predictor_of_a_checkpoint_allocates_no_weight_matrix(balanced_checkpoint):
    def count_private_matrices():
        gc.collect()
        tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter))
        return sum(tensor.shape == shape and not torch._C._is_cow_tensor(tensor) for tensor in tensors)

    predictors = [Predictor(balanced_checkpoint, **FP32_CPU)]
    shape = predictors[0].method.source.model.network.blocks[0].attn.qkv.weight.shape
    expected = count_private_matrices()
    predictors.append(Predictor(balanced_checkpoint, **FP32_CPU))
    predictors[1](FRAMES[0])
    assert count_private_matrices() == expected


@pytest.mark.parametrize(("name", "precision"), [("midea", "fp32"), ("cotta", "fp32"), ("keel", "bf16")])
def test_shared_weights_change_no_logits(name, precision, model):
    options = {"mean": 0.5, "std": 0.5, **FP32_CPU, "precision": precision}
    options |= {"class_shares": "balanced"} if name == "keel" else {}
    shared, private = (create(name, model, **options) for _ in range(2))
    sharing = SharedWeights(shared)
    for images in torch.rand(3, 4, 3, 32, 32, generator=torch.Generator().manual_seed(0)):
        assert shared(images).equal(private(images))
        sharing.refresh()


def test_shared_weights_keep_views_connected_and_tell_nearly_equal_tensors_apart():
    modules = [nn.Module() for _ in range(3)]
    for module in modules:
        module.register_buffer("values", torch.full((4096,), 0.123))
    view = modules[0].values[:1]
    modules[2].values[1] = 7  # not in the pool key
    sharing = SharedWeights(*modules)
    view.fill_(5)
    assert [module.values[:2].tolist() for module in modules] == [
        pytest.approx(values) for values in ([5, 0.123], [0.123, 0.123], [0.123, 7])
    ]
    key = weight_sharing._compute_key(modules[1].values)
    assert key in weight_sharing._pool
    del sharing
    gc.collect()
    assert key not in weight_sharing._pool
