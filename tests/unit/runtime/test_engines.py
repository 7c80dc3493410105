"""Each engine gives the plain path's results, and keeps the contract."""

import copy
import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import tta_methods
from tests.helpers.methods import HIGH_LR_SETTINGS, create_test_method
from tests.helpers.tiny_models import create_small_cnn
from tta_methods.contract import (
    check_contract,
    create_tiny_vit,
    make_random_batches,
)
from tta_methods.models.backbones import blocks
from tta_methods.ops import augment
from tta_methods.ops.losses import entropy
from tta_methods.registry import available
from tta_methods.runtime import engine, fused_update, matmul
from tta_methods.runtime.bf16_copies import get_bf16_copy, has_bf16_copy
from tta_methods.runtime.generator import Generator


@pytest.fixture
def untraced(monkeypatch):
    """The compiled engine's own paths, which are the GPU's too, without the minutes that compiling takes."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    yield
    engine._compile_function.cache_clear()


@pytest.mark.parametrize("name", available())
def test_engines_match_reference_in_fp32(name, untraced):
    plain, *others = (
        create_test_method(name, precision="fp32", engine=kind) for kind in ("plain", "eager", "compiled")
    )
    for images in make_random_batches(4, 4, 3, 4):
        expected = plain(images)
        for method in others:
            assert_close(method(images), expected, atol=2e-3, rtol=0)
    for method in others:
        # Adam turns the rounding in a gradient that should be zero, the keys' bias's, into a whole step.
        assert_close(*(dict(m.named_parameters()) for m in (method, plain)), atol=5e-4, rtol=0)


@pytest.mark.parametrize("batch_norm", ["batch", "pooled"])
@pytest.mark.parametrize("name", ["roid", "deyo"])
def test_fixed_shape_second_pass_matches_selected_images(name, batch_norm, untraced):
    model, batches = create_small_cnn(), make_random_batches(16, 16, 16)
    entropies = entropy(
        create_test_method("tent", model, precision="fp32", batch_norm=batch_norm)(batches[0])
    )
    settings = {"entropy_margin": float(entropies.mean() / math.log(10))} if name == "deyo" else {}
    plain, fixed = (
        create_test_method(
            name, model, precision="fp32", engine=kind, batch_norm=batch_norm, lr=0.01, **settings
        )
        for kind in ("plain", "compiled")
    )
    sizes = {plain: set(), fixed: set()}
    for method, item in sizes.items():
        method.model.network.register_forward_pre_hook(lambda _, inputs, item=item: item.add(len(inputs[0])))
    for images in batches:
        assert_close(fixed(images), plain(images), atol=1e-3, rtol=0)
    assert_close(fixed.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
    assert sizes[fixed] == {16} < sizes[plain]


def test_reference_engine_matches_timm_with_unfused_updates(model):
    method, sizes = create_test_method("midea", model, engine="plain"), []
    method.model.network.blocks[-1].mlp.register_forward_hook(lambda _, __, out: sizes.append(out.shape[:2]))
    with torch.profiler.profile() as profile:
        method(make_random_batches(4)[0])
    assert sizes == [(4, 17), (4, 17)]
    assert not [event.name for event in profile.events() if "_fused_" in event.name]


@pytest.mark.parametrize("name", ["midea", "sar"])
@pytest.mark.parametrize(("kind", "precision"), [("plain", "fp32"), ("eager", "bf16"), ("compiled", "bf16")])
def test_engines_support_reset_and_copy_state(name, kind, precision, untraced):
    check_contract(name, device="cpu", engine=kind, precision=precision, **HIGH_LR_SETTINGS.get(name, {}))


@pytest.mark.parametrize("name", ["midea", "cotta", "adma", "vida", "rmt", "tent"])
@pytest.mark.parametrize("kind", ["eager", "compiled"])
def test_bf16_copies_track_weights(name, kind, untraced):
    method = create_test_method(name, precision="bf16", engine=kind)
    for images in make_random_batches(4, 4, 3, 4):
        method(images)
        halved = [p for p in method.parameters() if has_bf16_copy(p)]
        assert halved and all(torch.equal(get_bf16_copy(p), p.bfloat16()) for p in halved)


def test_fused_update_matches_sgd_and_ema(untraced, monkeypatch):
    fused_calls, original = [], fused_update._update_tensors
    monkeypatch.setattr(fused_update, "_update_tensors", lambda *args: fused_calls.append(original(*args)))
    apart, together = (
        create_test_method("midea", precision="bf16", engine=kind, consistency_weight=0)
        for kind in ("eager", "compiled")
    )
    for method in (apart, together):
        method(make_random_batches(4)[0])
    assert len(fused_calls) == 8
    assert_close(together.state_dict(), apart.state_dict(), atol=1e-6, rtol=0)


def test_plugin_may_write_through_data(model):
    class Shrinks(tta_methods.TTAMethod):
        def step(self, images):
            self.model.network.blocks[0].mlp.fc1.weight.data.mul_(0.5)
            return self.model.logits(images)

    Shrinks.name = "shrinks"
    method = Shrinks(
        create_test_method("source", model, precision="bf16").model.frozen_copy(), tta_methods.Settings(), 1
    )
    (images,) = make_random_batches(4)
    assert not torch.equal(method(images), method(images))


def test_deepcopy_is_independent():
    method, (first, second) = create_test_method("cotta", precision="fp32"), make_random_batches(4, 4)
    method(first)
    clone = copy.deepcopy(method)
    for images in (second, first):
        assert_close(clone(images), method(images))
    assert_close(clone.state_dict(), method.state_dict())


@pytest.mark.parametrize("seed", range(12))
def test_batched_augmentation_matches_sequential(seed, untraced):
    (images,), draws = make_random_batches(2), Generator(seed)
    expected = torch.cat([augment.cotta_augment(images, draws) for _ in range(5)])
    with engine.use_engine("compiled"):
        assert_close(augment.cotta_augment(images, Generator(seed), 5), expected, atol=1e-4, rtol=0)


def test_compiled_engine_has_no_graph_breaks_and_skips_short_batch(monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    method, eager = (
        create_test_method("midea", create_tiny_vit(depth=3), precision="bf16", engine=e)
        for e in ("compiled", "eager")
    )
    try:
        first, *rest = make_random_batches(4, 3, 4)
        assert_close(method(first), eager(first))
        compiled = len(graphs)
        for images in rest:
            method(images)
    finally:
        engine._compile_function.cache_clear()
        torch.compiler.reset()
    # The augmentation; a first, a middle and a last block for teacher and student; three sizes of matrix.
    assert compiled == len(graphs) == 1 + 6 + 3


def test_last_block_computes_only_requested_tokens(model, monkeypatch):
    lengths, original = [], blocks._run_standard_block
    monkeypatch.setattr(
        blocks, "_run_standard_block", lambda *a: lengths.append((out := original(*a))[0].shape[1]) or out
    )
    backbone, (images,) = create_test_method("source", model, precision="fp32").model, make_random_batches(2)
    requested, whole = torch.tensor([[3, 0], [15, 7]]), backbone(images)
    subset = backbone(images, tokens=requested)
    assert_close(subset.tokens, whole.tokens[torch.arange(2)[:, None], requested])
    assert_close(subset.logits, whole.logits)
    assert_close(backbone.logits(images), whole.logits)
    assert lengths == [17, 17, 17, 3, 17, 1]


def test_block_hooks_and_patches_are_applied(model):
    (images,) = make_random_batches(2)
    model.blocks[0].mlp.fc1.register_forward_hook(lambda _, __, output: 2 * output)
    model.blocks[1].attn.forward = lambda tokens, **_: tokens
    assert_close(create_test_method("source", model, precision="fp32", mean=0, std=1)(images), model(images))


@pytest.mark.parametrize(("inner", "outer"), [(96, 288), (288, 96)])
def test_onednn_linear_matches_torch(inner, outer, monkeypatch):
    monkeypatch.setattr(matmul, "prefers_onednn", torch.backends.mkldnn.is_available)
    draws = Generator(0)
    given = [draws.normal(*shape).requires_grad_() for shape in ((4, 50, inner), (outer, inner), (outer,))]
    actual, expected_output = matmul.linear(*given), torch.nn.functional.linear(*given)
    gradients = (torch.autograd.grad(item.sin().sum(), given) for item in (actual, expected_output))
    assert_close((actual, next(gradients)), (expected_output, next(gradients)), atol=2e-3, rtol=0)


def test_optimizer_grouping_preserves_results(monkeypatch):
    states = []
    for large in (1, 2**30):
        monkeypatch.setattr("tta_methods.runtime.optimizer.LARGE_PARAMETER_SIZE", large)
        method = create_test_method("keel", precision="bf16")
        for images in make_random_batches(8, 8):
            method(images)
        states.append(method.state_dict())
    assert_close(*states, atol=0, rtol=0)
