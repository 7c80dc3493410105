import copy

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.commands import read_code_blocks
from tta_methods import create
from tta_methods.contract import make_random_batches
from tta_methods.ops.augment import strong_augment
from tta_methods.runtime.generator import Generator


@pytest.mark.parametrize(
    ("settings", "two_views", "weight", "attention_decay"),
    [
        ({}, True, 6, 0.9),
        ({"mim_over": "channels"}, True, 6, 0.9),
        ({"masked_positions": False}, True, 6, 0.9),
        ({"mim_weight": 0}, True, 0, 0.9),
        ({"consistency_weight": 0}, False, 6, 0.9),
        ({"dual_ema": False}, True, 6, 0.99),
    ],
)
def test_midea_matches_algorithm_1(model, settings, two_views, weight, attention_decay):
    method = create("midea", model, lr=0.01, seed=7, precision="fp32", device="cpu", **settings)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model)
    generator = Generator(7)
    mask_token = torch.zeros(32, requires_grad=True)
    optimizer = torch.optim.SGD([*student.parameters(), mask_token], lr=0.01, momentum=0.9, nesterov=True)

    def scores(tokens):
        if settings.get("mim_over") == "channels":
            return tokens
        values = tokens @ method.head
        return (values - values.mean(1, True)) / (values.var(1, False, True) + 1e-5).sqrt()

    for images in make_random_batches(4, 4, 3):
        with torch.no_grad():
            q, target_tokens = equations.forward_vit(teacher, images)
        loss = 0
        if two_views:
            p_v, _ = equations.forward_vit(student, strong_augment(images, generator, 1 / 7, 0.2))
            loss += equations.symmetric_cross_entropy(q, p_v).mean()
        if weight:
            mask = equations.mask_top_half(generator.uniform(len(images), 16))
            _, tokens = equations.forward_vit(
                student, images, mask, mask_token, settings.get("masked_positions", True)
            )
            loss += weight * equations.cross_entropy(scores(target_tokens[mask]), scores(tokens[mask])).mean()
        equations.step_optimizer(optimizer, loss)
        for name, average in teacher.named_parameters():
            alpha = attention_decay if ".attn.qkv." in name or ".attn.proj." in name else 0.99
            average.data = alpha * average.data + (1 - alpha) * student.get_parameter(name).data

        assert_close(method(images), q, atol=1e-4, rtol=1e-4)
        assert_close(method.last_loss, loss, atol=1e-4, rtol=1e-5)
        assert_close(method.mask_token, mask_token)
        equations.assert_same_change(method.model.network, student, model)
        equations.assert_same_change(method.teacher.network, teacher, model)


@pytest.mark.parametrize(("batch_size", "rate"), [(1, 1.25e-6), (8, 1e-5), (16, 2e-5)])
def test_midea_lr_scales_with_the_batch_size_unless_fixed(model, batch_size, rate):
    following = create("midea", model, device="cpu")
    fixed = create("midea", model, lr=rate, device="cpu")
    for images in make_random_batches(batch_size, batch_size):
        following(images), fixed(images)
    assert following.mask_token.abs().max() > 0
    assert_close(following.mask_token, fixed.mask_token, atol=0, rtol=1e-5)


def test_midea_runs_both_student_views_in_one_pass(model):
    method = create("midea", model)
    batch_sizes = []
    for backbone in (method.teacher, method.model):
        backbone.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    method(make_random_batches(4)[0])
    assert batch_sizes == [4, 8]


def test_midea_head_is_frozen_and_independent_of_the_seed(model):
    first, second = (create("midea", model, lr=0.1, seed=seed) for seed in (1, 2))
    first(make_random_batches(4)[0])
    assert first.head.shape == (32, 256) and float(first.head.std()) == pytest.approx(0.02, rel=0.05)
    assert torch.equal(first.head, second.head)


def test_midea_restore_resets_the_given_fraction_of_weights(model):
    method = create("midea", model, lr=0.1, restore=0.25, device="cpu")
    method(make_random_batches(4)[0])
    now, before = (network.blocks[0].mlp.fc1.weight for network in (method.model.network, model))
    assert float((now == before).float().mean()) == pytest.approx(0.25, abs=0.04)


def test_midea_state_loads_with_or_without_restore(model):
    without, restoring = (create("midea", model, lr=0.1, restore=rate, device="cpu") for rate in (0, 0.01))
    first, second = make_random_batches(4, 4)
    without(first)
    restoring.load_state(without.copy_state())
    assert_close(restoring.predict(second), without.predict(second))
    restoring(second)
    without.load_state(restoring.copy_state())
    assert_close(restoring.predict(first), without.predict(first))


def test_midea_plugin_in_the_docs_replaces_only_the_masked_loss(model, isolated_registry):
    (plugin,) = [text for _, text in read_code_blocks("docs/methods.md") if "compute_masked_loss" in text]
    assert len(plugin.splitlines()) < 15
    exec(plugin, {"__name__": "midea_cosine"})
    (images,) = make_random_batches(4)
    original, replaced = (create(name, model, **equations.FP32_CPU) for name in ("midea", "midea_cosine"))
    assert_close(replaced(images), original(images))

    generator = Generator(1)
    strong_augment(images, generator, 1 / 7, 0.2)
    mask = equations.mask_top_half(generator.uniform(4, 16))
    teacher_tokens = equations.forward_vit(model, images)[1][mask]
    student_tokens = equations.forward_vit(model, images, mask, torch.zeros(32))[1][mask]
    expected = 1 - torch.cosine_similarity(teacher_tokens, student_tokens).mean()
    assert_close(replaced.logged["masked loss"], expected)
    assert_close(replaced.last_loss, original.logged["consistency loss"] + 6 * expected)
