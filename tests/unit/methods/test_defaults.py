"""Defaults that must suit the user's model, batch and number of classes."""

from dataclasses import replace

import pytest
import timm
import torch
from torch import nn

from tests.helpers.commands import load_runs
from tests.helpers.equations import FP32_CPU
from tta_methods import create
from tta_methods.config.loader import load_config
from tta_methods.contract import make_random_batches
from tta_methods.registry import METHODS


def create_color_classifier():
    """Predict an image's strongest color channel, which single-image batch statistics remove."""
    network = nn.Sequential(
        nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False)
    )
    network[0].running_mean.fill_(0.5), network[0].running_var.fill_(0.04)
    network[3].weight.data = 3 * torch.eye(3)
    return network.eval()


@pytest.mark.parametrize("name", ["norm", "tent", "roid"])
def test_batch_norms_do_as_well_with_single_images_as_with_64(name):
    (images,) = make_random_batches(256, side=8)
    errors = []
    for size in (1, 64):
        method = create(name, create_color_classifier(), mean=0, std=1, **FP32_CPU)
        predictions = torch.cat([method(batch) for batch in images.split(size)]).argmax(1)
        errors.append(float((predictions != images.mean((2, 3)).argmax(1)).float().mean()))
    assert errors[0] <= errors[1] + 0.02 < 0.12


def test_run_warns_of_a_batch_too_small_for_batch_norm(bench, capsys):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "cnn.pt")
    keys = (
        "MODEL.CKPT_PATH",
        "cnn.pt",
        "MODEL.ARCH",
        "test_resnet",
        "MODEL.IMAGE_SIZE",
        32,
        "CORRUPTION.TYPE",
        "none",
    )
    for extra, warns in (((), True), (("MODEL.BATCH_NORM", "pooled"), False)):
        assert bench("folder/norm", *keys, "TEST.BATCH_SIZE", 1, *extra) == 0
        assert ("A batch of 1 is too small" in capsys.readouterr().err) == warns


def test_roid_preserves_the_confidence_scale(model):
    (images,) = make_random_batches(32)
    roid_confidence, source_confidence = (
        create(name, model, **FP32_CPU)(images).softmax(1).amax(1).mean() for name in ("roid", "source")
    )
    assert 0.8 < roid_confidence / source_confidence < 1.5


def test_cotta_augments_with_few_classes_and_the_result_counts_that(bench):
    assert bench("folder/cotta", "CORRUPTION.TYPE", "none", "COTTA.VIEWS", 2, "TEST.BATCH_SIZE", 3) == 0
    assert load_runs()[0][1]["augmented_batches"] == 3


@pytest.mark.parametrize(
    "overrides",
    [
        ("MIDEA.LR_PER_IMAGE", 1e-5),
        ("SETTING", "gradual"),
        ("OPTIM.LR", 1),
        ("GUARD.WINDOW", 99),
        ("SOURCE.SKIP_EX", 1),
    ],
)
def test_adapt_rejects_an_unused_key(overrides, predict, data_dir, capsys):
    assert (
        predict(data_dir / "clean", *overrides) == 1
        and f"{overrides[0]} has no effect" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "overrides",
    [("KEEL.KEEP", 1), ("OPTIM.BETA", 0.5), ("FIT.LR", 1), ("OPTIM.LR", 1, "MIDEA.LR_PER_IMAGE", 1)],
)
def test_run_rejects_an_unused_key(overrides, bench, capsys):
    assert (
        bench("cifar10_c/midea", *overrides) == 1
        and f"{overrides[-2]} has no effect" in capsys.readouterr().err
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fp32_disables_cudnn_tf32_only_during_the_step(precision, model):
    method = create("source", model, precision=precision)
    during = []
    method.model.register_forward_hook(lambda *_: during.append(torch.backends.cudnn.allow_tf32))
    method(make_random_batches(1)[0])
    assert during == [precision == "bf16"] and torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", ["midea", "adma"])
def test_configs_use_tuned_settings_only_for_custom_data(name, predict, data_dir, monkeypatch):
    adapted = []
    monkeypatch.setattr(
        "tta_methods.inference.adaptation.run_adaptation", lambda cfg, *_: adapted.append(cfg.settings)
    )
    assert (
        predict(data_dir / "clean", "--method", name)
        == predict(data_dir / "clean", "--method", name, "OPTIM.LR", 1)
        == 0
    )
    folder_settings, domains, papers = (
        load_config(f"{data}/{name}").settings for data in ("folder", "domains", "imagenet_c")
    )
    assert adapted[0] == folder_settings == domains != papers == METHODS[name].settings_class()
    assert adapted[1] == replace(folder_settings, lr=1)
