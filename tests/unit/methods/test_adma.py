import copy

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU
from tta_methods import create
from tta_methods.contract import create_tiny_vit, make_random_batches
from tta_methods.methods.adma import ADMA
from tta_methods.ops.augment import cotta_augment
from tta_methods.ops.masking import forward_with_uncertainty
from tta_methods.registry import register
from tta_methods.runtime.generator import Generator


def compute_first_mlp_hidden(model, images):
    block = model.blocks[0]
    tokens = equations.embed_patches(model, images)
    tokens = tokens + block.attn(block.norm1(tokens))
    return block.mlp.act(block.mlp.fc1(block.norm2(tokens)))[:, 1:]


def compute_dropout_variance(model, images, generator):
    return ((compute_first_mlp_hidden(model, images) * model.blocks[0].mlp.fc2.weight.mean(0)) ** 2).sum(-1)


def compute_augmentation_variance(model, images, generator):
    return torch.stack(
        [equations.forward_vit(model, cotta_augment(images, generator))[1].mean(-1) for _ in range(10)]
    ).var(0)


SCORES = {
    "dropout": compute_dropout_variance,
    "augmentation": compute_augmentation_variance,
    "random": lambda model, images, generator: generator.uniform(len(images), 4),
}


def compute_reference_loss(student, images, mask, mask_token, decoder):
    target = equations.forward_vit(student, images)[0].detach()
    logits, tokens = equations.forward_vit(student, images, mask, mask_token)
    reconstruction = ((decoder(tokens[mask]) - equations.compute_hog(images, 16)[mask]) ** 2).mean()
    return target, equations.cross_entropy(target, logits).mean() + 0.5 * reconstruction


@pytest.mark.parametrize("masking", SCORES)
def test_adma_matches_its_equations(masking):
    # Without biases on q, k and v: the key's has no true gradient, and Adam would amplify its rounding.
    model = create_tiny_vit(patch_size=16, qkv_bias=False)
    method = create("adma", model, lr=1e-3, masking=masking, seed=7, **FP32_CPU)
    student = copy.deepcopy(model)
    decoder = copy.deepcopy(method.decoder)
    generator = Generator(7)
    mask_token = torch.zeros(32, requires_grad=True)
    trained = equations.get_weights_and_biases(student)
    optimizer = torch.optim.Adam([*trained, mask_token, *decoder.parameters()], lr=1e-3)

    for images in make_random_batches(3, 3):
        mask = equations.mask_top_half(SCORES[masking](student, images, generator))
        target, loss = compute_reference_loss(student, images, mask, mask_token, decoder)
        equations.step_optimizer(optimizer, loss)
        assert_close(method(images), target, atol=1e-4, rtol=1e-4)
        assert_close(method.last_loss, loss, atol=1e-4, rtol=1e-4)
        assert_close(method.mask_token, mask_token)
        assert_close(method.decoder.weight, decoder.weight, atol=5e-5, rtol=0)
        equations.assert_same_change(method.model.network, student, model)


def test_adma_adapters_are_two_linear_branches_with_a_separate_lr():
    model = create_tiny_vit(patch_size=16)
    method = create("adma", model, optimizer="SGD", lr=0, adapters=True, adapter_lr=0.01, **FP32_CPU)
    student = equations.add_adapter_branches(model, method.model.network)
    assert [len(down) for down in student.blocks[0].attn.qkv.downs] == [1, 128]
    optimizer = equations.create_sgd(equations.get_adapter_matrices(student), 0.01)

    for images in make_random_batches(3, 3, 3):
        mask = equations.mask_top_half(compute_dropout_variance(student, images, None))
        target, loss = compute_reference_loss(
            student, images, mask, torch.zeros(32), copy.deepcopy(method.decoder)
        )
        equations.step_optimizer(optimizer, loss)
        assert_close(method(images), target, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(target, equations.forward_vit(model, images)[0], atol=0.01)
    assert_close(equations.get_adapter_matrices(method.model), equations.get_adapter_matrices(student))


def test_adma_ranking_agrees_with_sampled_dropout(model):
    method = create("adma", model, **FP32_CPU)
    (images,) = make_random_batches(4)
    torch.manual_seed(0)
    with torch.no_grad():
        hidden = compute_first_mlp_hidden(model, images)
        fc2 = model.blocks[0].mlp.fc2
        variance = torch.stack([fc2(nn.functional.dropout(hidden, 0.2)).mean(-1) for _ in range(4000)]).var(0)
        scores = method.compute_patch_uncertainty(images, forward_with_uncertainty(method.model, images)[1])
    assert_close(0.2 / 0.8 * scores, variance, rtol=0.08, atol=0)
    assert spearmanr(scores.flatten(), variance.flatten()).statistic > 0.98


def test_adma_restore_excludes_the_mask_token_and_the_decoder(model):
    free, restored = (create("adma", model, lr=1e-3, restore=rate, **FP32_CPU) for rate in (0, 0.25))
    free(make_random_batches(4)[0]), restored(make_random_batches(4)[0])
    assert_close(restored.mask_token, free.mask_token)
    assert_close(restored.decoder.weight, free.decoder.weight)
    start, moved, mixed = (
        m.blocks[1].mlp.fc1.weight for m in (model, free.model.network, restored.model.network)
    )
    assert ((mixed == start) | (mixed == moved)).all()
    assert (mixed == start).float().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("target", ["rgb", "sobel", "laplacian", "sift", "orb", "teacher", "frozen"])
def test_adma_trains_the_decoder_on_each_target(target, model):
    method, without_reconstruction = (
        create("adma", model, target=target, hog_weight=w, lr=1e-3, **FP32_CPU) for w in (1, 0)
    )
    for images in make_random_batches(2, 2):
        method(images), without_reconstruction(images)
    assert (
        method.skipped_batches == 0
        and method.decoder.bias.any()
        and not without_reconstruction.decoder.bias.any()
    )


def test_adma_feature_targets_come_from_an_ema_or_a_frozen_model(model, monkeypatch):
    method = create("adma", model, target="teacher", target_ema=0.75, lr=0.01, **FP32_CPU)
    (images,) = make_random_batches(2)
    method(images)
    teacher, student, start = (
        m.blocks[0].mlp.fc1.weight for m in (method.target_network.network, method.model.network, model)
    )
    assert_close(teacher, 0.75 * start + 0.25 * student)

    other = create_tiny_vit(embed_dim=16, img_size=64)
    monkeypatch.setattr("tta_methods.methods.adma.create_model", lambda *_, **__: other)
    method = create("adma", model, target="frozen", target_model="clip", **FP32_CPU)
    tokens = other.forward_features(2 * F.interpolate(images, 64, mode="bilinear") - 1)[:, 1:]
    assert_close(
        method.compute_target(images, (4, 4)), tokens.view(2, 4, 2, 4, 2, 16).mean((2, 4)).flatten(1, 2)
    )


@pytest.mark.parametrize(("classes", "share"), [(3, 0.09), (10, 0.09), (100, 0.3), (1000, 1), (2000, 1)])
def test_adma_lr_scales_with_the_number_of_classes(model, classes, share):
    model.reset_classifier(classes)
    eased = create("adma", model, lr=1e-3, few_classes_rate=0.09, **FP32_CPU)
    fixed = create("adma", model, lr=1e-3 * share, **FP32_CPU)
    eased(make_random_batches(4)[0]), fixed(make_random_batches(4)[0])
    assert eased.mask_token.any()
    assert_close(eased.mask_token, fixed.mask_token, atol=0, rtol=1e-4)


def test_adma_subclass_overrides_each_loss(model, isolated_registry):
    @register("adma_rescaled")
    class RescaledADMA(ADMA):
        def compute_consistency_loss(self, clean_logits, masked_logits):
            return 2 * super().compute_consistency_loss(clean_logits, masked_logits)

        def compute_reconstruction_loss(self, target, masked_tokens):
            return 6 * super().compute_reconstruction_loss(target, masked_tokens)

    rescaled = create("adma_rescaled", model, hog_weight=0.5, **FP32_CPU)
    original = create("adma", model, hog_weight=1.5, **FP32_CPU)
    (images,) = make_random_batches(4)
    assert_close(rescaled(images), original(images))
    assert_close(rescaled.last_loss, 2 * original.last_loss)
