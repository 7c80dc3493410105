"""Each method's equations where logits are maps."""

import copy

import pytest
import torch
from torch.nn import functional as F

from tests.helpers import equations
from tests.helpers.equations import FP32_CPU, assert_near
from tta_methods import create
from tta_methods.contract import create_tiny_segmenter, make_random_batches
from tta_methods.ops import scales
from tta_methods.ops.augment import augment_segmentation_batch, create_strong_view
from tta_methods.runtime.generator import Generator

BATCHES = [images[..., :24, :] for images in make_random_batches(2, 2, 1)]
SIZES = ((24, 32), (12, 16), (36, 48))
OPTIONS = {"scales": [0.5, 1, 1.5], "optimizer": "SGD", "lr": 0.01, "restore": 0, **FP32_CPU}


def compute_logits(model, images):
    return model(2 * images - 1)


def resize_maps(maps, size):
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


@torch.no_grad()
def compute_view_logits(model, images, decorate=lambda view: view):
    views = []
    for size in SIZES:
        view = decorate(resize_maps(images, size))
        views += [compute_logits(model, view), compute_logits(model, view.flip(3)).flip(3)]
    return torch.stack([resize_maps(view, SIZES[0]) for view in views])


def compute_gated_target(anchor, images, views, threshold):
    sure = compute_logits(anchor, images).softmax(1).max(1, keepdim=True).values > threshold
    assert 0.1 < sure.float().mean() < 0.9
    return torch.where(sure, views[0].softmax(1), views.softmax(2).mean(0))


def forward_masked(model, images, mask, token):
    def masking(_, __, embeddings):
        return torch.where(mask.view(len(images), 3, 4, 1), token, embeddings)

    with model.encoder.patch_embed.register_forward_hook(masking):
        return compute_logits(model, images), model.encoder.forward_features(2 * images - 1)[:, 1:]


def flatten_pixels(logits):
    return logits.movedim(1, -1)


def trained(model):
    return [p for name, p in model.named_parameters() if not name.endswith(("cls_token", "pos_embed"))]


@pytest.fixture
def model():
    return create_tiny_segmenter()


@pytest.mark.parametrize("hard", [False, True])
def test_tent_matches_its_segmentation_equations(model, hard):
    method = create("tent", model, optimizer="SGD", lr=0.1, hard_labels=hard, **FP32_CPU)
    expected = copy.deepcopy(model)
    optimizer = equations.create_sgd(equations.get_norm_parameters(expected), 0.1)
    for images in BATCHES:
        z = compute_logits(expected, images)
        equations.step_optimizer(
            optimizer,
            F.cross_entropy(z, z.argmax(1)) if hard else equations.entropy(flatten_pixels(z)).mean(),
        )
        assert_near(method(images), z)
    equations.assert_same_change(method.model.network, expected, model)


def test_cotta_matches_its_segmentation_equations(model):
    method = create("cotta", model, threshold=0.5, ema=0.5, **OPTIONS)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model)
    optimizer = equations.create_sgd(trained(student), 0.01)
    for images in BATCHES:
        target = compute_gated_target(model, images, compute_view_logits(teacher, images), 0.5)
        equations.step_optimizer(
            optimizer, F.cross_entropy(compute_logits(student, images), target.argmax(1))
        )
        equations.update_ema(teacher.parameters(), student.parameters(), 0.5)
        assert_near(method(images).softmax(1), target)
    equations.assert_same_change(method.teacher.network, teacher, model)


def test_svdp_trains_its_prompt(model):
    settings = {
        "threshold": 0.5,
        "ema": 0.5,
        "prompt_pixels": 20,
        "prompt_lr": 1,
        "dropout_runs": 3,
        "prompt_ema_uncertainty_weight": 0.3,
    }
    method = create("svdp", model, **settings, **OPTIONS)
    generator = Generator(1)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model)
    start = method.prompt.detach().clone()
    prompt = start.clone().requires_grad_()
    teacher_prompt = start.clone()
    optimizer = equations.create_sgd([{"params": trained(student)}, {"params": [prompt], "lr": 1}], 0.01)

    def decorated(view, colors):
        scores = F.interpolate(uncertainty, view.shape[2:], mode="bicubic").flatten(1)
        view = view.clone()
        for index, item in enumerate(scores):
            for color, pixel in zip(colors.T, item.argsort()[-20:].tolist(), strict=True):
                view[index, :, pixel // view.shape[3], pixel % view.shape[3]] += 0.5 * color
        return view

    for images in BATCHES:
        with torch.no_grad():
            tokens = teacher.encoder.forward_features(2 * images - 1)[:, 1:]
            hidden = teacher.decode_head[:2](tokens.mT.unflatten(2, (3, 4)))
            last = teacher.decode_head[2]
            runs = torch.stack(
                [last(2 * hidden * (generator.uniform(*hidden.shape) > 0.5)).softmax(1) for _ in range(3)]
            )
        uncertainty = ((runs - runs.mean(0)) ** 2).mean(0).sum(1, keepdim=True)
        views = compute_view_logits(teacher, images, lambda view: decorated(view, teacher_prompt))
        target = compute_gated_target(model, images, views, 0.5)
        equations.step_optimizer(
            optimizer, F.cross_entropy(compute_logits(student, decorated(images, prompt)), target.argmax(1))
        )
        equations.update_ema(teacher.parameters(), student.parameters(), 0.5)
        equations.update_ema([teacher_prompt], [prompt], 0.5 - 0.3 * uncertainty.mean())
        assert_near(method(images).softmax(1), target)
    assert (teacher_prompt - start).abs().max() > 0.01
    assert_near(method.teacher_prompt, teacher_prompt)
    equations.assert_same_change(method.teacher.network, teacher, model)


def test_vida_matches_its_segmentation_equations(model):
    method = create(
        "vida", model, adapter_lr=0.01, high_rank=4, ema=0.5, adapter_ema=0.5, threshold=0, **OPTIONS
    )
    student = copy.deepcopy(model)
    student.encoder = equations.add_adapter_branches(model.encoder, method.model.network.encoder)
    teacher = copy.deepcopy(student)
    optimizer = equations.create_sgd(student.parameters(), 0.01)
    for images in BATCHES:
        views = compute_view_logits(teacher, images)
        target = views.softmax(2).mean(0)
        u = 0.1 * views.var(0).mean()
        for layer in (*student.modules(), *teacher.modules()):
            if isinstance(layer, equations.AdapterBranches):
                layer.scales = (1 - u, 1 + u)
        equations.step_optimizer(
            optimizer, F.cross_entropy(compute_logits(student, images), target.argmax(1))
        )
        equations.update_ema(teacher.parameters(), student.parameters(), 0.5)
        assert_near(method(images).softmax(1), target)


@pytest.mark.parametrize("multi_scale", [False, True])
def test_adma_matches_its_segmentation_equations(model, multi_scale):
    method = create("adma", model, **OPTIONS | ({} if multi_scale else {"scales": []}))
    expected = copy.deepcopy(model)
    decoder = copy.deepcopy(method.decoder)
    token = torch.zeros(32, requires_grad=True)
    hidden = []
    optimizer = equations.create_sgd([*trained(expected), token, *decoder.parameters()], 0.01)
    layer = expected.encoder.blocks[0].mlp.fc2
    for images in BATCHES:
        with torch.no_grad(), layer.register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            target = compute_logits(expected, images)
        mask = equations.mask_top_half(hidden[-1][:, 1:] ** 2 @ layer.weight.mean(0) ** 2)
        if multi_scale:
            target = compute_view_logits(expected, images).softmax(2).mean(0).log()
        logits, tokens = forward_masked(expected, images, mask, token)
        reconstruction = ((decoder(tokens) - equations.compute_hog(images, 8))[mask] ** 2).mean()
        equations.step_optimizer(
            optimizer,
            equations.cross_entropy(flatten_pixels(target), flatten_pixels(logits)).mean()
            + 0.5 * reconstruction,
        )
        assert_near(method(images).softmax(1), target.softmax(1))
    equations.assert_same_change(method.model.network, expected, model)


def test_midea_aligns_pixels_across_views(model):
    method = create("midea", model, lr=0.01, mim_weight=6, **FP32_CPU)
    generator = Generator(1)
    student = copy.deepcopy(model)
    teacher = copy.deepcopy(model)
    token = torch.zeros(32, requires_grad=True)
    optimizer = equations.create_sgd([*student.parameters(), token], 0.01)
    for images in BATCHES:
        with torch.no_grad():
            q = compute_logits(teacher, images)
            target_tokens = teacher.encoder.forward_features(2 * images - 1)[:, 1:]
        view, (zooms, offsets) = create_strong_view(images, generator, 1 / 7, 0.2)
        losses = []
        for item, p, zoom, (right, down) in zip(
            q, compute_logits(student, view), zooms, offsets, strict=True
        ):
            rows = (torch.arange(24) - 11.5 - down) / zoom + 11.5
            columns = (torch.arange(32) - 15.5 - right) / zoom + 15.5
            # Bilinear weights, which sum to 1 only inside the image.
            vertical = (1 - (rows[:, None] - torch.arange(24)).abs()).relu()
            horizontal = (1 - (columns[:, None] - torch.arange(32)).abs()).relu()
            inside = vertical.sum(1, keepdim=True) * horizontal.sum(1) > 0.999
            losses.append(
                equations.symmetric_cross_entropy(
                    (vertical @ item @ horizontal.T).movedim(0, 2), p.movedim(0, 2)
                )[inside]
            )
        mask = equations.mask_top_half(generator.uniform(len(images), 12))
        tokens = forward_masked(student, images, mask, token)[1]
        equations.step_optimizer(
            optimizer,
            torch.cat(losses).mean() + 6 * equations.cross_entropy(target_tokens[mask], tokens[mask]).mean(),
        )
        for name, average in teacher.named_parameters():
            equations.update_ema([average], [student.get_parameter(name)], 0.9 if ".attn." in name else 0.99)
        assert_near(method(images), q)
    equations.assert_same_change(method.teacher.network, teacher, model)


def test_sliding_windows_overlap_and_end_at_the_border(model, monkeypatch):
    monkeypatch.setattr(scales, "WINDOW_SIZE", 16)
    monkeypatch.setattr(scales, "WINDOW_STRIDE", 12)
    images = BATCHES[0][..., :10, :]
    backbone = create("source", model, **FP32_CPU).model
    first, second, last = (compute_logits(model, images[..., left : left + 16]) for left in (0, 12, 16))
    parts = [first[..., :12], (first[..., 12:] + second[..., :4]) / 2, (second[..., 4:] + last[..., :12]) / 2]
    assert_near(scales.forward_sliding_windows(backbone, images), torch.cat([*parts, last[..., 12:]], dim=3))


def test_augment_segmentation_batch_warps_labels_with_images():
    labels = torch.arange(12).view(3, 4).repeat_interleave(8, 0).repeat_interleave(8, 1).expand(16, -1, -1)
    images, moved = augment_segmentation_batch(
        labels[:, None].expand(-1, 3, -1, -1) / 12, labels, Generator(1), 0.2
    )
    inside = moved >= 0
    assert 0.5 < inside.float().mean() < 0.95 and set(moved[~inside].tolist()) == {-100}
    assert ((12 * images[:, 0] - moved).abs()[inside] < 1e-3).float().mean() > 0.7  # the rest are on edges
    assert {bool(item[12, 14] < item[12, 22]) for item in moved if item[12, 22] >= 0} == {False, True}
