import copy
from dataclasses import dataclass

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import tta_methods
from tests.helpers.tiny_models import FAST_SETTINGS
from tta_methods import InputError, create
from tta_methods.contract import (
    check_contract,
    create_tiny_model,
    create_tiny_vit,
    make_random_batches,
    make_random_source,
)


@pytest.mark.parametrize("name", tta_methods.available())
def test_create_leaves_model_unchanged(name):
    model = create_tiny_model(name)
    before = copy.deepcopy(model.train())
    method = create(name, model, source=make_random_source(), **FAST_SETTINGS.get(name, {}))
    for images in make_random_batches(4, 4):
        method(images)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())


def test_create_seeds_random_draws(model):
    def compute_last_logits(seed):
        method = create("midea", model, seed=seed, lr=0.01)
        return [method(images) for images in make_random_batches(4, 4)][-1]

    assert torch.equal(compute_last_logits(1), compute_last_logits(1))
    assert not torch.equal(compute_last_logits(1), compute_last_logits(2))


def test_create_uses_model_normalization():
    network, (images,) = timm.create_model("resnet10t").eval(), make_random_batches(2)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    expected = network((images - mean.view(3, 1, 1)) / std.view(3, 1, 1))
    assert_close(create("source", network, precision="fp32", device="cpu")(images), expected)


def test_create_requires_mean_and_std_without_metadata():
    network, (images,) = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 5)), make_random_batches(2)
    for incomplete in ({}, {"mean": 0.5}):
        with pytest.raises(InputError, match=r"mean=.*std="):
            create("source", network, **incomplete)
    assert_close(create("source", network, mean=0, std=2, precision="fp32")(images), network(images / 2))
    with pytest.raises(InputError, match="nothing to train"):
        create("tent", network, mean=0, std=1)


@pytest.mark.parametrize("name", ["midea", "adma"])
def test_create_rejects_cnn_for_patch_method(name):
    with pytest.raises(InputError, match=r"patch tokens.*not a ResNet"):
        create(name, timm.create_model("test_resnet"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mide", {}, "Did you mean 'midea'"),
        ("midea", {"mask_ration": 0.5}, "Did you mean 'mask_ratio'"),
        ("midea", {"mask_ratio": 50}, "mask_ratio cannot be 50"),
        ("midea", {"lr": float("nan")}, "lr cannot be nan"),
        ("midea", {"mim_weight": 0, "consistency_weight": 0}, "no loss"),
        ("tent", {"precision": "fp16"}, "Unknown precision"),
        ("tent", {"device": "cuda:99"}, "not available"),
    ],
)
def test_create_rejects_invalid_settings(name, settings, message, model):
    with pytest.raises(InputError, match=message):
        create(name, model, **settings)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: x * 255, r"span \["),
        (lambda x: (x - 0.5) / 0.5, "Do not normalize"),
        (lambda x: x.byte(), "must be floats"),
        (lambda x: x[0], "shaped batch"),
        (lambda x: x[:0], "shaped batch"),
        (lambda x: x.permute(0, 2, 3, 1), "shaped batch"),
        (lambda x: x[..., :16], r"takes images of \(32, 32\)"),
        (lambda x: x.numpy(), "must be a tensor"),
    ],
)
def test_forward_rejects_invalid_images_without_state_change(corrupt, message, model):
    method = create("midea", model)
    before = method.copy_state()["tensors"]
    with pytest.raises(InputError, match=message):
        method(corrupt(make_random_batches(2)[0]))
    assert_close(method.copy_state()["tensors"], before, rtol=0, atol=0)


def test_load_state_rejects_mismatched_state(model):
    method = create("midea", model)
    for state, message in [
        (create("adma", model).copy_state(), "state of adma"),
        (create("midea", create_tiny_vit(num_classes=3)).copy_state(), "head.bias"),
        (method.copy_state() | {"format_version": 99}, "newer"),
        (model.state_dict(), "not a state"),
    ]:
        with pytest.raises(InputError, match=message):
            method.load_state(state)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("compute_loss", [lambda z: z.sum() * torch.inf, lambda z: (0 * z).sqrt().sum()])
def test_update_skips_non_finite_loss_or_gradient(optimizer, compute_loss, model, isolated_registry):
    @tta_methods.register("poisoned")
    class NonFiniteMethod(tta_methods.TTAMethod):
        def setup(self):
            self.optimize(self.model.parameters())
            self.register_buffer("total", torch.zeros(()))

        def step(self, images):
            logits = self.model(images).logits
            self.total += self.generator.uniform()
            self.update(compute_loss(logits))
            return logits

    method = create("poisoned", model, optimizer=optimizer)
    before = method.copy_state()["tensors"]
    assert method(make_random_batches(2)[0]).isfinite().all()
    assert_close(method.copy_state()["tensors"], before, rtol=0, atol=0)
    assert method.skipped_batches == 1


@pytest.mark.parametrize(("margin", "backward_count"), [(0, 0), (1, 1)])
def test_update_skips_backward_on_cpu_if_condition_is_false(margin, backward_count, model):
    method, gradients = create("eata", model, device="cpu", entropy_margin=margin), []
    method.model.norm_parameters()[0].register_hook(gradients.append)
    method(make_random_batches(4)[0])
    assert len(gradients) == backward_count and method.last_loss is not None


def test_plugin_satisfies_contract_and_has_config_group(isolated_registry, bench, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class MySettings(tta_methods.OptimSettings):
        decay: float = 0.9

    @tta_methods.register("mine")
    class Mine(tta_methods.TTAMethod):
        settings_class = MySettings

        def setup(self):
            self.optimize(self.model.norm_parameters())
            self.register_buffer("level", torch.zeros(()))

        def step(self, images):
            logits = self.model(images).logits - self.level
            self.update(logits.square().mean())
            self.level = self.level.lerp(logits.detach().mean(), 1 - self.settings.decay)  # not in place
            return logits

    check_contract("mine")
    assert bench("cifar10_c/source", "MODEL.ADAPTATION", "mine", "MINE.DECAY", "0.25") == 0
    assert "DECAY: 0.25" in next(tmp_path.glob("output/*/config.yaml")).read_text()


def test_register_rejects_duplicate_name(isolated_registry):
    with pytest.raises(InputError, match="already belongs"):
        tta_methods.register("Tent")(type("Other", (tta_methods.TTAMethod,), {}))


@pytest.mark.parametrize("name", ["tent", "midea", "adma"])
def test_forward_ignores_caller_modes(name):
    network = create_tiny_vit(drop_path_rate=0.5, drop_rate=0.5).train()
    reference = create(name, network, precision="fp32")
    disturbed = create(name, network.to(memory_format=torch.channels_last).double(), precision="fp32").train()
    for images in make_random_batches(4, 4):
        with torch.autocast("cpu", torch.bfloat16):
            logits = disturbed(images.double())
        assert_close(logits, reference(images))
