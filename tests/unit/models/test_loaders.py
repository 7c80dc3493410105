"""The transformers and torchvision loaders, other model families, and class subsets."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from timm.models._efficientnet_builder import decode_arch_def
from torchvision.models import VisionTransformer

from tests.helpers.commands import read_prediction_rows
from tests.helpers.conversion import copy_weights_to_timm
from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.images import make_image, write_image
from tests.helpers.methods import HIGH_LR_SETTINGS
from tests.helpers.tiny_models import FAST_SETTINGS
from tta_methods import InputError, create, guard, load_model
from tta_methods.cli import main
from tta_methods.contract import create_tiny_vit, make_random_batches, make_random_source
from tta_methods.data.classes import CIFAR10
from tta_methods.registry import METHODS, list_classifier_methods

CLASS_NAMES = CIFAR10[:3]
VIT_OPTIONS = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
PROCESSORS = {
    "vit": lambda: transformers.ViTImageProcessor(size=32, image_mean=[0.3] * 3, image_std=[0.2] * 3),
    "resnet": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
}


def create_transformers_model(model_type):
    torch.manual_seed(0)
    config = {
        "vit": transformers.ViTConfig(
            **VIT_OPTIONS, intermediate_size=128, initializer_range=0.1, layer_norm_eps=1e-6
        ),
        "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    }[model_type]
    config.id2label = dict(enumerate(CLASS_NAMES))
    return transformers.AutoModelForImageClassification.from_config(config).eval()


@pytest.fixture
def model_directory(model_type, predict):
    (
        create_transformers_model(model_type).save_pretrained("saved"),
        PROCESSORS[model_type]().save_pretrained("saved"),
    )
    return "saved"


@pytest.mark.parametrize("model_type", PROCESSORS)
def test_transformers_loader_matches_pipeline_before_and_after_export(model_type, model_directory, predict):
    Path("in").mkdir()
    for seed, size in enumerate([(90, 61), (47, 70), (20, 20)]):
        make_image(seed).resize(size).save(f"in/{seed}.png")
    assert predict("in", "--export", "out.safetensors", model=model_directory) == 0
    assert (
        predict("in", "--out", "again.csv", model="out.safetensors") == 0
        and read_prediction_rows("again.csv") == read_prediction_rows()
    )
    pipeline = transformers.pipeline("image-classification", model_directory, device="cpu")
    for row in read_prediction_rows():
        top = pipeline(f"in/{row['image']}")[0]
        assert (row["class"], float(row["confidence"])) == (
            top["label"],
            pytest.approx(top["score"], abs=3e-3),
        )


@pytest.mark.parametrize("model_type", ["vit"])
def test_transformers_loader_supports_fit_run_and_module_input(
    model_type, model_directory, bench, data_dir, monkeypatch
):
    monkeypatch.setattr("tta_methods.config.schema.DEFAULT_WORKERS", 0)
    assert (
        main(
            ["fit", str(data_dir / "source/cifar10_c"), "--arch", model_directory, "--out", "two.safetensors"]
        )
        == 0
    )
    assert load_model("two.safetensors").config.num_labels == 2
    assert bench("folder/midea", "MODEL.CKPT_PATH", model_directory, "CORRUPTION.TYPE", "haze") == 0
    model, (images,) = (
        transformers.AutoModelForImageClassification.from_pretrained(model_directory),
        make_random_batches(2),
    )
    assert_near(create("source", model, **FP32_CPU)(images), model((images - 0.3) / 0.2).logits)
    with pytest.raises(InputError, match="pass both mean"):
        create("source", create_transformers_model(model_type))
    model.config.problem_type = "multi_label_classification"
    with pytest.raises(InputError, match="multi-label"):
        create("keel", model)


@pytest.mark.parametrize("name", ["midea", "adma", "keel", "rem"])
@pytest.mark.parametrize("library", ["transformers", "torchvision"])
def test_timm_conversion_adapts_identically_and_exports_original_class(library, name):
    model = (
        create_transformers_model("vit")
        if library == "transformers"
        else VisionTransformer(32, 8, 2, 2, 32, 128, num_classes=3)
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    options = HIGH_LR_SETTINGS.get(name, {}) | FP32_CPU | {"mean": 0, "std": 1}
    converted, reference = (
        create(name, network, **options)
        for network in (model, copy_weights_to_timm(model, create_tiny_vit(num_classes=3)))
    )
    for images in make_random_batches(4, 4):
        assert_near(converted(images), reference(images))
    exported, expected = converted.export(), reference.export()(images)
    assert type(exported) is type(model) and converted.last_loss is not None
    assert_near(getattr(output := exported(images), "logits", output), expected)


MOBILENET_STAGES = [["ds_r1_k3_s2_c16_se0.25"], ["ir_r1_k5_s2_e2_c16_se0.25"], ["cn_r1_k1_s1_c24"]]
FAMILIES = {
    "swin": lambda: timm.models.SwinTransformer(
        32, 4, num_classes=5, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4
    ),
    "convnext": lambda: timm.models.ConvNeXt(num_classes=5, depths=(1,) * 4, dims=(8,) * 4),
    "mobilenet": lambda: timm.models.MobileNetV3(
        decode_arch_def(MOBILENET_STAGES), num_classes=5, num_features=32, act_layer=torch.nn.Hardswish
    ),
    "transformers": lambda: create_transformers_model("resnet"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_backbone_supports_every_method_without_patches(family):
    torch.manual_seed(0)
    model, batches = FAMILIES[family]().eval(), make_random_batches(4, 2)
    for name in (name for name in list_classifier_methods() if not METHODS[name].needs_patches):
        if name == "norm" and not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
            continue
        settings = FAST_SETTINGS.get(name, {})
        method = create(
            name, model, mean=0.5, std=0.5, source=make_random_source()[:2], **settings, **FP32_CPU
        )
        assert all(method(images).isfinite().all() for images in batches) and not method.skipped_batches, name


@pytest.mark.parametrize("name", ["tent", "neo", "roid", "midea", "keel", "eata"])
def test_class_subset_adapts_like_smaller_head(name, model):
    class_indices, smaller = [7, 2, 5], create_tiny_vit(num_classes=3)
    smaller.load_state_dict(
        {k: v[class_indices] if k.startswith("head") else v for k, v in model.state_dict().items()}
    )
    options = HIGH_LR_SETTINGS.get(name, {}) | FP32_CPU
    restricted, expected = (
        guard(create(name, model, classes=class_indices, **options), model),
        create(name, smaller, **options),
    )
    for images in make_random_batches(4, 4, 4):
        assert_near(restricted(images), expected(images))


def test_class_subset_keeps_original_indices_in_adapt(predict, data_dir, balanced_checkpoint):
    Path("names.txt").write_text("ship\ncat")
    assert (
        predict(
            data_dir / "clean",
            "--classes",
            "names.txt",
            "--export",
            "two.safetensors",
            model=balanced_checkpoint,
        )
        == 0
    )
    assert {(row["class_index"], row["class"]) for row in read_prediction_rows()} == {
        ("3", "cat"),
        ("8", "ship"),
    }
    assert (
        predict(data_dir / "clean", "--out", "b.csv", model="two.safetensors") == 0
        and read_prediction_rows("b.csv") == read_prediction_rows()
    )


def test_state_dict_uses_given_classes_and_normalization(predict, data_dir, monkeypatch):
    torch.save((network := timm.create_model("two_block_vit", num_classes=2).eval()).state_dict(), "bare.pt")
    write_image(Path("in/0.png"), 0)
    keys = (
        "MODEL.ARCH",
        "two_block_vit",
        "MODEL.MEAN",
        "0.1,0.2,0.3",
        "MODEL.STD",
        2,
        "MODEL.CLASSES",
        "good,bad",
    )
    assert predict("in", *keys, model="bare.pt") == 0
    image = torch.tensor(np.array(make_image(0))).permute(2, 0, 1)[None] / 255
    expected = network((image - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 2)
    confidence, top = expected.softmax(1).max(1)
    assert (read_prediction_rows()[0]["class"], float(read_prediction_rows()[0]["confidence"])) == (
        ["good", "bad"][top],
        pytest.approx(confidence.item(), abs=1e-4),
    )
    assert_near(
        create("source", load_model("bare.pt", "two_block_vit", mean=[0.1, 0.2, 0.3], std=2), **FP32_CPU)(
            image
        ),
        expected,
    )
    monkeypatch.setattr("tta_methods.config.schema.DEFAULT_WORKERS", 0)
    arguments = "--arch two_block_vit --weights bare.pt --mean 0 --std 1 --lr 1e-9 --out three.safetensors"
    assert main(["fit", str(data_dir / "clean"), *arguments.split()]) == 0
    fitted = load_model("three.safetensors")
    assert_near(fitted.pos_embed, network.pos_embed)
    assert (fitted.tta_metadata.std, fitted.head.out_features) == ([1, 1, 1], 3)
