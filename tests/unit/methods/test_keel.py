import copy
import math
from collections import Counter

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.patterns import (
    PATTERNS,
    UNNORMALIZED,
    compute_error,
    compute_pattern_statistics,
    compute_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
    reduce_contrast,
)
from tests.helpers.tiny_models import create_small_cnn
from tta_methods import InputError, create, guard
from tta_methods.contract import check_contract, create_tiny_segmenter, create_tiny_vit, make_random_batches
from tta_methods.models.input_correction import QuantileMatching
from tta_methods.models.loader_registry import create_model, get_model_metadata
from tta_methods.runtime.generator import Generator

SMALL = {"img_size": 32, "embed_dim": 48, "depth": 2, "num_heads": 2, "num_classes": 7}
NETWORKS = {
    "vit_tiny_patch16_224": SMALL,
    "deit_tiny_distilled_patch16_224": SMALL,
    "beit_base_patch16_224": SMALL | {"head_init_scale": 10},
    "swin_tiny_patch4_window7_224": SMALL
    | {"depth": None, "depths": (1, 1), "num_heads": (2, 2), "window_size": 4},
    "repvit_m0_9": {"num_classes": 7},
    "test_convnext": {"num_classes": 7},
    "test_resnet": {"num_classes": 7},
}
BALANCED_PRIOR = {"class_shares": "balanced", "runs": False, **FP32_CPU}


def forward_half_view(model, images, random_values):
    scores, tokens = random_values.uniform(len(images), 16), equations.embed_patches(model, images)
    keep_mask = torch.cat(
        [torch.ones(len(images), 1, dtype=torch.bool), equations.mask_top_half(scores)], dim=1
    )
    return model.head(model.norm(model.blocks(tokens[keep_mask].view(len(images), 9, -1)))[:, 0])


@pytest.mark.parametrize(("size", "engine"), [(1, "eager"), (4, "plain"), (32, "eager")])
def test_keel_matches_its_equations(size, engine, model):
    settings = {"lr": 1e-3, "source_decay": 0.99, "shrinkage": 1e-3, "keep": 0.5, "train_share": 0.25}
    method = create(
        "keel", model, engine=engine, memory_decay=0.95, temperature=0.25, **settings, **BALANCED_PRIOR
    )
    student, random_values, images_per_update = copy.deepcopy(model), Generator(1), max(size, 4)
    optimizer = torch.optim.Adam(
        student.blocks.parameters(),
        betas=(0.9 ** (images_per_update / 16), 0.999 ** (images_per_update / 16)),
    )
    matrices = [weight.detach() for weight in model.blocks.parameters() if weight.ndim == 2]
    weight_scale = torch.stack([(w.square().mean() / w.shape[1]).sqrt() for w in matrices]).median()
    lr = 1e-3 * math.sqrt(images_per_update / 16) * min(2, float(weight_scale) / 0.0026)
    mean, variance, uncertainty_sum, decay = 0, 0, 0, 0.95**size
    uncertainty, credit, update_count = 1, 0, 0
    for steps, images in enumerate(make_random_batches(*[size] * (12 * images_per_update // size)), 1):
        credit += min(1, uncertainty**2 / 0.36) * size / images_per_update
        z = equations.forward_vit(student, images)[0].detach()
        mean = decay * mean + (1 - decay) * z.mean(0)
        variance = decay * variance + (1 - decay) * (z - mean).var(1).mean()
        impurity = (1 - (z - mean).softmax(1).square().sum(1)).mean()
        uncertainty_sum = decay * uncertainty_sum + (1 - decay) * impurity
        uncertainty = float(uncertainty_sum) / (1 - decay**steps)
        q = z - max(0, 1 - 1e-3 * variance / mean.var()) * mean
        assert_near(method(images), q)
        if credit < 1:
            assert method.last_loss is None
            continue
        credit, update_count = credit - 1, update_count + 1
        selected = (
            (q.softmax(1).amax(1) - 0.6).abs().argsort()[: max(1, size // 2)]
        )  # halves, worth a quarter
        loss = equations.cross_entropy(
            4 * q[selected], forward_half_view(student, images[selected], random_values)
        ).mean()
        optimizer.param_groups[0]["lr"] = lr * max(0.36, uncertainty**2)
        equations.step_optimizer(optimizer, loss)
        equations.update_ema(student.blocks.parameters(), model.blocks.parameters(), 0.99**images_per_update)
        assert_near(method.last_loss, loss)
    assert update_count >= 2
    for actual, expected, start in zip(
        *(m.blocks for m in (method.model.network, student, model)), strict=True
    ):
        equations.assert_same_change(actual.mlp, expected.mlp, start.mlp)
    assert torch.equal(method.model.network.head.weight, model.head.weight)


@pytest.mark.parametrize("size", [1, 5])
def test_batch_norms_follow_a_mixture_of_the_source_and_the_stream(size):
    torch.manual_seed(0)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    network = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3), head).eval()
    method = create(
        "keel",
        network,
        mean=0,
        std=1,
        centring=False,
        feature_alignment=False,
        memory_decay=0.9,
        **BALANCED_PRIOR,
    )
    moments = {
        weight_ratio: (torch.zeros(3), torch.ones(3)) for weight_ratio in (0.2, 0.4)
    }  # at depths 1/4 and 3/4
    for images in make_random_batches(*[size] * 4):
        weight, x = 1 - 0.9**size, images
        for weight_ratio, (mean, square) in moments.items():
            mean.lerp_(weight_ratio * x.mean((0, 2, 3)), weight)
            square.lerp_(1 - weight_ratio + weight_ratio * x.square().mean((0, 2, 3)), weight)
            x = F.batch_norm(x, mean, square - mean**2)
        expected = head(x)
        assert_near(method(images), expected)
        assert_near(method.export()(images), expected)
    assert method.last_loss is None


def test_segmenter_learns_from_half_of_each_matched_image():
    model, (images,) = create_tiny_segmenter(), make_random_batches(2)
    statistics = compute_statistics(model, make_random_batches(16)[0] ** 3, **FP32_CPU)
    method = create("keel", model, train_share=1, keep=0.5, source_statistics=statistics, **FP32_CPU)
    normalized = (QuantileMatching(statistics.input.quantile_range, 0.7)(images) - 0.5) / 0.5
    z = model(normalized)
    order = (z.softmax(1).amax(1).mean((1, 2)) - 0.6).abs().argsort()
    visible_mask = equations.mask_top_half(Generator(1).uniform(2, 16)).view(2, 1, 4, 4)
    student = model(normalized[order] * visible_mask.repeat_interleave(8, 2).repeat_interleave(8, 3))
    assert_near(method(images), z)
    assert_near(method.last_loss, F.cross_entropy(student, z[order].softmax(1)))
    assert method.used_source_data and not method.answered_by_source


def create_guarded_keel(has_batch_norm=False, has_statistics=True, **settings):
    model = create_pattern_classifier(has_batch_norm)
    statistics = compute_pattern_statistics(model) if has_statistics else None
    return guard(
        create("keel", model, source_statistics=statistics, **settings, **UNNORMALIZED), model
    ), model


def draw_skewed_labels(count, majority_fraction):
    is_majority = torch.rand(count, generator=torch.Generator().manual_seed(5)) < majority_fraction
    return draw_labels(count).masked_fill(is_majority, 3)


@pytest.mark.parametrize(("has_batch_norm", "has_statistics"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("majority_fraction", "batch_size"), [(0, 16), (0.7, 1), (1, 16)])
def test_alignment_removes_camera_shift_under_any_prior(
    has_batch_norm, has_statistics, majority_fraction, batch_size
):
    method, model = create_guarded_keel(has_batch_norm, has_statistics, runs=False)
    labels = draw_skewed_labels(128, majority_fraction)
    images = reduce_contrast(draw_images(labels), 0.15)
    assert compute_error(model, images, labels) > 0.6
    assert compute_error(method, images, labels, batch_size) < 0.15
    assert method.fallbacks == 0 and not method.answered_by_source


@pytest.mark.parametrize("class_shares", ["unknown", [1, 1, 1, 24] + [1] * 6])
def test_unshifted_stream_gets_source_logits_in_one_pass(class_shares):
    method, model = create_guarded_keel(has_batch_norm=True, class_shares=class_shares, runs=False)
    images, pass_sizes = draw_images(draw_skewed_labels(160, 0.7)), []
    for network in (method.method.model.network, method.source.model.network):
        network.register_forward_pre_hook(lambda _, inputs: pass_sizes.append(len(inputs[0])))
    assert_near(torch.cat([method(batch) for batch in images.split(16)]), model(images))
    assert sum(pass_sizes) == method.images_from_source == 160


def test_gate_stays_open_on_balanced_stream_without_input_shift():
    method, _ = create_guarded_keel(lr=0)
    images = draw_images(draw_labels(320))
    for batch in (*reduce_contrast(images[:160]).split(16), *images[160:].split(16)):
        method(batch)
    assert not method.method.alignment.may_be_shifted and method.method.imbalance_gate.is_open


def test_alignment_ends_with_shift():
    (method, model), images = create_guarded_keel(), draw_images(draw_skewed_labels(48, 0.7))
    method(reduce_contrast(images[:32]))
    assert not method.answered_by_source
    assert_near(method(images[32:]), model(images[32:]))


def test_alignment_that_lowers_score_is_not_selected():
    (method, model), labels = create_guarded_keel(runs=False), draw_skewed_labels(64, 1)
    images = draw_images(labels) + 0.06 * PATTERNS[3]  # a stronger pattern, which alignment would attenuate
    images = 0.5 + 2 * (images - 0.5) - F.avg_pool2d(images - 0.5, 3, 1, 1)
    assert_near(
        torch.cat([method(batch) for batch in images.clamp(0, 1).split(16)]), model(images.clamp(0, 1))
    )
    assert method.method.alignment.input.stream.is_shifted


def test_export_holds_feature_alignment():
    method, _ = create_guarded_keel(has_batch_norm=True, has_statistics=False, runs=False)
    images = reduce_contrast(draw_images(draw_skewed_labels(64, 1)), 0.4)
    logits = [method(batch) for batch in images.split(16)][-1]
    assert method.method.active_corrections == ("feature_alignment",)
    assert_near(method.export()(images[-16:]), logits, atol=1e-3)


def test_state_loads_with_and_without_statistics():
    (calibrated, _), (plain, _) = create_guarded_keel(), create_guarded_keel(has_statistics=False)
    calibrated(reduce_contrast(draw_images(draw_labels(16))))
    expected = calibrated.method.logit_centering.logit_mean_ema.clone()
    plain.load_state(calibrated.copy_state())
    calibrated.load_state(plain.copy_state())
    assert torch.equal(calibrated.method.logit_centering.logit_mean_ema, expected)
    assert not calibrated.method.alignment.is_active


def test_contract_holds_with_statistics():
    model = create_small_cnn()
    statistics = compute_statistics(model, reduce_contrast(make_random_batches(32)[0], 2).clamp(0, 1) ** 3)
    check_contract("keel", model, mean=0, std=1, source_statistics=statistics)


def test_confident_model_trains_less_often():
    method, _ = create_guarded_keel(has_statistics=False, class_shares="balanced")
    step_count = 0
    for images in draw_images(draw_labels(320)).split(16):
        method(images)
        step_count += method.last_loss is not None
    assert 1 <= step_count <= 4


def test_weak_model_is_not_centered_without_stated_prior():
    model = create_pattern_classifier()
    model[3].weight.data /= 6
    model[3].bias.data.zero_()
    method, images = create("keel", model, runs=False, **UNNORMALIZED), draw_images(draw_labels(160))
    assert_near(torch.cat([method(batch) for batch in images.split(16)]), model(images))


def test_training_prior_comes_from_labelled_statistics():
    method, model = create_guarded_keel(class_shares="training")
    assert_near(method.method.class_shares, compute_pattern_statistics(model).class_prior)
    with pytest.raises(InputError, match="labelled images"):
        create_guarded_keel(has_statistics=False, class_shares="training")


@pytest.mark.parametrize("given", ["dog=1, cat = 2,sea, lake=1", {"cat": 2, "*": 1}, "Cat=2,*=1"])
def test_prior_by_class_name(given):
    model = create_model("test_resnet", num_classes=3)
    get_model_metadata(model).attach(model, classes=["cat", "dog", "sea, lake"])
    assert create("keel", model, class_shares=given).class_shares.tolist() == [0.5, 0.25, 0.25]
    for invalid in ("cat=1", "cat=1,cat=2,*=1", "cow=1,*=1", "cat=x,*=1", "cat=1,dog"):
        with pytest.raises(InputError):
            create("keel", model, class_shares=invalid)


def create_logit_reader(gain=10):
    """A model that reads ten logits off an image's first row."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(100, 10, bias=False), nn.Linear(10, 10))
    model[1].weight.data, model[2].weight.data = torch.eye(10, 100), gain * torch.eye(10)
    model[2].bias.data.zero_()
    return model.eval()


def encode_labels(labels, seed=0, bias=0.0, noise=0.1):
    images = torch.zeros(len(labels), 1, 10, 10)
    random_values = torch.randn(len(labels), 10, generator=torch.Generator().manual_seed(seed))
    images[:, 0, 0] = 0.2 + 0.3 * F.one_hot(labels, 10) + noise * random_values + bias * torch.eye(10)[0]
    return images.clamp(0, 1)


def create_reader_method(name="keel", **settings):
    return create(name, create_logit_reader(), mean=0, std=1, **settings, **FP32_CPU)


@pytest.mark.parametrize("seed", range(5))
def test_gate_has_hysteresis(seed):
    labels = torch.cat([draw_labels(80, seed), draw_labels(80, seed) % 2, draw_labels(160, seed + 1)])
    method = create("keel", create_logit_reader(gain=30), lr=0, runs=False, memory_decay=0.97, **UNNORMALIZED)
    marginal, adapting, states = 0, False, ""
    for images in encode_labels(labels, seed).split(4):
        marginal = 0.97**4 * marginal + (1 - 0.97**4) * F.one_hot(
            create_logit_reader()(images).argmax(1), 10
        ).float().mean(0)
        before, adapting = (
            adapting,
            (marginal / marginal.sum() - 0.1).square().sum() < 0.045 * (1.5 if adapting else marginal.sum()),
        )
        method(images)
        assert method.imbalance_gate.is_open == adapting and method.answered_by_source == (
            not before and not adapting
        )
        states += "sa"[int(adapting)]
    assert states[0] + states[19] + states[39] + states[-1] == "sasa"


@pytest.mark.parametrize("network", [create_logit_reader, create_small_cnn])
def test_closing_gate_restores_source_model(network):
    model, images = (
        network().eval(),
        encode_labels(draw_labels(80)) if network is create_logit_reader else make_random_batches(80)[0],
    )
    adapted = create("keel", model, mean=0, std=1, lr=0.1, **BALANCED_PRIOR)
    for batch in images.split(8):
        adapted(batch)
    method = create("keel", model, feature_alignment=False, **UNNORMALIZED)
    identical_images = images[:1].expand(64, -1, -1, -1)
    method.load_state(adapted.copy_state())
    assert (
        not torch.allclose(method(identical_images), model(identical_images), atol=1e-4)
        and not method.answered_by_source
    )
    assert_near(method(identical_images), model(identical_images), atol=1e-5)
    assert_near(method.export().state_dict(), model.state_dict(), atol=1e-6, rtol=0)
    assert method.answered_by_source and method.filling_class[0] == model(identical_images)[0].argmax()


@pytest.mark.parametrize("size", [1, 8])
def test_stated_prior_corrects_collapse_without_fallback(size):
    labels = draw_labels(320)
    images = encode_labels(labels, bias=0.45)
    unknown, stated = (
        create_reader_method(),
        guard(create_reader_method(class_shares="balanced"), create_logit_reader()),
    )
    assert (
        compute_error(unknown, images, labels)
        == compute_error(create_reader_method("source"), images, labels)
        > 0.7
    )
    assert unknown.answered_by_source and unknown.filling_class[0] == 0
    wrong = torch.cat([stated(batch) for batch in images.split(size)]).argmax(1) != labels
    assert wrong.float().mean() < 0.2 and stated.fallbacks == stated.images_from_source == 0


def test_skewed_prior_reduces_error_and_excludes_zero_weight_classes():
    labels = (draw_labels(400) < 2).long()
    method, images = create_reader_method(class_shares=[4, 1] + [0] * 8), encode_labels(labels, noise=0.15)
    assert (
        compute_error(method, images, labels)
        < 0.15
        < compute_error(create_reader_method("source"), images, labels)
    )
    assert method(encode_labels(draw_labels(16))).argmax(1).max() <= 1


@pytest.mark.parametrize("seed", range(3))
def test_temporal_filter_applies_only_to_correlated_streams(seed):
    for labels, weight_ratio in (
        (draw_labels(40, seed).repeat_interleave(8), 0.6),
        (draw_labels(320, seed), None),
    ):
        images = encode_labels(labels, seed, noise=0.14)
        without_filter, with_filter = (
            compute_error(create_reader_method(runs=runs), images, labels) for runs in (False, True)
        )
        assert with_filter < weight_ratio * without_filter if weight_ratio else with_filter == without_filter


@pytest.mark.parametrize(
    "given", ["Balanced ", "1,1,1,1,1,1,1,1,1,1", "[2 2 2 2 2 2 2 2 2 2]", torch.ones(10) / 10]
)
def test_prior_accepts_text_and_tensors(given):
    assert_near(create_reader_method(class_shares=given).class_shares, torch.full((10,), 0.1))


@pytest.mark.parametrize(
    "given", ["even", [1, 1], [0] * 10, [-1] + [1] * 9, [math.nan] * 10, 3, {0: 1, 1: 1}]
)
def test_invalid_prior_is_rejected(given):
    with pytest.raises(InputError, match="class_shares"):
        create_reader_method(class_shares=given)


def test_non_finite_logits_do_not_change_running_means(model):
    model.head.bias.data[0] = torch.inf
    method = create("keel", model, **FP32_CPU)
    method(make_random_batches(4)[0])
    assert method.skipped_batches == 1 and not method.logit_centering.logit_mean_ema.any()
    assert not method.imbalance_gate.prediction_marginal_ema.any()


@pytest.mark.parametrize("name", NETWORKS)
def test_export_holds_adapted_weights_and_logit_correction(name):
    torch.manual_seed(0)
    network = timm.create_model(name, **NETWORKS[name]).eval()
    method = create("keel", network, lr=1e-3, mean=0, std=1, **BALANCED_PRIOR)
    *earlier, images = make_random_batches(8, 8, 8)
    for batch in earlier:
        method(batch)
    adapted = method.model.logits(images)
    assert method.compute_logit_correction().any() and not torch.allclose(adapted, network(images), atol=1e-4)
    assert_near(method.export()(images), adapted - method.compute_logit_correction(), atol=1e-5)
    assert_near(method.model.logits(images), adapted, atol=0, rtol=0)


def test_network_without_linear_head_adapts_but_has_no_export():
    torch.manual_seed(0)
    network, (images,) = torchvision.models.squeezenet1_1(num_classes=7).eval(), make_random_batches(8)
    method = create("keel", network, mean=0, std=1, shrinkage=0, memory_decay=0, **BALANCED_PRIOR)
    assert_near(method(images), network(images) - network(images).mean(0), atol=1e-5)
    assert not torch.equal(method.model.network.features[0].weight, network.features[0].weight)
    with pytest.raises(InputError, match="not linear in the bias"):
        method.export()


def test_contract_holds_for_batch_norm_network():
    check_contract("keel", create_small_cnn(), mean=0, std=1, class_shares="balanced")


def test_disabled_centering_returns_network_logits():
    model, (images,) = create_tiny_vit(), make_random_batches(8)
    method = create("keel", model, centring=False, max_class_imbalance=1000, **FP32_CPU)
    assert_near(method(images), equations.forward_vit(model, images)[0])
    assert method.last_loss is not None


@pytest.mark.parametrize("has_non_finite_image", [False, True])
def test_guard_reuses_source_logits_under_temporal_filter(has_non_finite_image):
    images = encode_labels((torch.arange(32) % 3).repeat_interleave(8), noise=0.14)
    if has_non_finite_image:
        images[200] = math.nan
    reusing, reference = (guard(create_reader_method(), create_logit_reader()) for _ in range(2))
    reference.method.is_source_pass = lambda: False
    audit_counts = Counter()
    for method in (reusing, reference):
        method.source.register_forward_pre_hook(lambda source, _: audit_counts.update([source]))
    for batch in images.split(8):
        torch.testing.assert_close(reusing(batch), reference(batch), equal_nan=True)
    assert reusing.policy.state_dict() == reference.policy.state_dict()
    assert reusing.method.active_corrections == ("temporal_filter",)
    assert audit_counts[reusing.source] == has_non_finite_image < 10 < audit_counts[reference.source]
