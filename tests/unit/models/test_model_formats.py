"""Checkpoints, directories and image processors, against the libraries that wrote them."""

import json
from fractions import Fraction

import pytest
import timm
import torch
from torch import nn
from torchvision import models

import tta_methods
from tests.helpers.user_models import make_photo
from tta_methods import InputError, Predictor

transformers = pytest.importorskip("transformers")

SEGFORMER_OPTIONS = {
    "hidden_sizes": [8] * 4,
    "depths": [1] * 4,
    "num_attention_heads": [1] * 4,
    "decoder_hidden_size": 8,
}
PHOTOS = [make_photo(0, 61, 47), make_photo(1, 50, 63)]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_resnet(**options):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], **{"num_labels": 3} | options
    )
    return transformers.ResNetForImageClassification(config).eval()


def create_source_predictor(model):
    return Predictor(model, "source", guard=False, precision="fp32", quick=False)


def assert_predicts_logits(predictor, logits):
    predictions = predictor(PHOTOS)
    assert [prediction.index for prediction in predictions] == logits.argmax(1).tolist()
    confidences = torch.tensor([prediction.confidence for prediction in predictions])
    torch.testing.assert_close(confidences, logits.softmax(1).amax(1), atol=1e-5, rtol=0)


def assert_equals_library(source, model, processor):
    """Compare the input of the first convolution with the processor's output, and then the predictions."""
    predictor, inputs = create_source_predictor(source), []

    def record_input(module, args):
        if getattr(module, "in_channels", 0) == 3:
            inputs.append(args[0])

    with nn.modules.module.register_module_forward_pre_hook(record_input):
        predictor(PHOTOS)
    expected = processor(images=PHOTOS, return_tensors="pt")["pixel_values"]
    level = float(expected.max() - expected.min()) / 200  # about one 8-bit level
    torch.testing.assert_close(inputs[-1], expected, atol=2 * level, rtol=0)
    assert_predicts_logits(predictor, model(inputs[-1]).logits)
    return predictor


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": None}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True}),
    ],
)
def test_directory_and_export_follow_processor(tmp_path, name, options):
    model, processor = create_resnet(), getattr(transformers, f"{name}ImageProcessor")(**options)
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    predictor = assert_equals_library(tmp_path / "model", model, processor)
    for path in (tmp_path / "export.safetensors", tmp_path / "export"):
        predictor.export(path)
        assert_equals_library(path, model, processor)


def test_image_size_conflicting_with_processor_is_rejected(tmp_path):
    create_resnet().save_pretrained(tmp_path)
    transformers.MobileViTImageProcessor(size=36, crop_size=32).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"returns images of \[32, 32\] pixels"):
        Predictor(tmp_path, "source", image_size=48)


def test_directory_reads_nested_processor_config(tmp_path):
    model = create_resnet()
    processor = transformers.ViTImageProcessor(size={"height": 24, "width": 24}, image_std=[0.1] * 3)
    model.save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(processor.to_json_string())})
    )
    assert_equals_library(tmp_path, model, processor)


def test_regression_model_is_rejected(tmp_path):
    create_resnet(num_labels=1, problem_type="regression").save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    for model in (tmp_path, transformers.AutoModelForImageClassification.from_pretrained(tmp_path)):
        with pytest.raises(InputError, match="regression"):
            Predictor(model, "source")


@pytest.mark.parametrize(
    ("is_module", "options"),
    [
        (True, {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}),
        (False, {"do_rescale": False, "image_mean": [120.0] * 3, "image_std": [60.0] * 3}),
    ],
)
def test_segformer_follows_processor_normalization(tmp_path, is_module, options):
    config = transformers.SegformerConfig(num_labels=4, initializer_range=0.3, **SEGFORMER_OPTIONS)
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64}, **options)
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    model = transformers.SegformerForSemanticSegmentation.from_pretrained(tmp_path)
    photo = make_photo(0, 64, 64)
    logits = model(**processor(images=photo, return_tensors="pt")).logits
    expected = nn.functional.interpolate(logits, size=64, mode="bilinear").argmax(1)[0].numpy()
    actual = Predictor(model if is_module else tmp_path, "source", image_size=64, precision="fp32")(photo)
    assert (actual.label_map == expected).mean() > 0.999


def test_segformer_classifier_loads_as_classifier(tmp_path):
    config = transformers.SegformerConfig(num_labels=3, **SEGFORMER_OPTIONS)
    model = transformers.SegformerForImageClassification(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    assert_equals_library(tmp_path / "model", model, processor).export(tmp_path / "export.safetensors")
    assert_equals_library(tmp_path / "export.safetensors", model, processor)


@pytest.mark.parametrize("aux_logits", [True, False])
def test_inception_file_keeps_transform_input(tmp_path, aux_logits):
    # As `models.googlenet(weights=...)` builds it. Inception v3 shares the code path, at four times the size.
    model = models.googlenet(
        num_classes=3, transform_input=True, aux_logits=aux_logits, init_weights=False
    ).eval()
    torch.save(model.state_dict(), path := tmp_path / "weights.pt")
    inputs = []
    loaded = tta_methods.load_model(path, "googlenet.IMAGENET1K_V1", 32)
    for network in (model, loaded):
        network.conv1.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        network(torch.ones(1, 3, 32, 32))
    torch.testing.assert_close(*inputs)


@pytest.mark.parametrize(
    ("prefix", "extra_keys"),
    [
        ("net.", []),
        ("model.", ["criterion.weight"]),
        ("", ["loss_fn.pos_weight"]),
        ("model.backbone._orig_mod.", ["class_weights", "model_ema.fc.weight"]),
    ],
)
def test_lightning_checkpoint_loads_and_logs_omitted_keys(tmp_path, caplog, prefix, extra_keys):
    weights = timm.create_model("test_resnet", num_classes=3).state_dict()
    stored = {prefix + key: weights[key] for key in weights} | {key: torch.ones(3) for key in extra_keys}
    torch.save({"state_dict": stored, "epoch": 1}, path := tmp_path / "last.ckpt")
    for architecture in ("test_resnet", timm.create_model("test_resnet", num_classes=3)):
        torch.testing.assert_close(tta_methods.load_model(path, architecture).state_dict(), weights)
        assert all(key in caplog.text for key in extra_keys)
        caplog.clear()


def test_lightning_checkpoint_skips_pickled_hyperparameters(tmp_path):
    weights = timm.create_model("test_resnet", num_classes=3).state_dict()
    hyperparameters = {"criterion": nn.CrossEntropyLoss(), "ratio": Fraction(1, 2)}
    content = {
        "state_dict": weights,
        "hyper_parameters": hyperparameters,
        "pytorch-lightning_version": "2.5.0",
    }
    torch.save(content, path := tmp_path / "last.ckpt")
    torch.testing.assert_close(tta_methods.load_model(path, "test_resnet").state_dict(), weights)


def test_lightning_checkpoint_with_separate_head_is_rejected(tmp_path):
    weights = timm.create_model("test_resnet", num_classes=8).state_dict()
    stored = {f"net.{key}": weights[key] for key in weights} | {"head.weight": torch.ones(3, 8)}
    torch.save({"state_dict": stored}, path := tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=r"my_model.py:build_model"):
        tta_methods.load_model(path, "test_resnet")


def test_checkpoint_error_names_no_unstated_architecture(tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), path := tmp_path / "last.ckpt")
    with pytest.raises(InputError) as caught:
        Predictor(path)
    assert "vit_base" not in str(caught.value)
    assert "MODEL.ARCH" in str(caught.value)


@pytest.mark.parametrize("is_wrapper", [False, True])
def test_timm_directory_and_export_equal_model(tmp_path, is_wrapper):
    model_args = {"depth": 1, "img_size": 32}
    model = timm.create_model("test_vit", num_classes=3, **model_args).eval()
    model.pretrained_cfg.update(mean=(0.3,) * 3, crop_pct=0.8, input_size=(3, 32, 32))
    path = tmp_path / "timm"
    timm.models.save_for_hf(
        model, path, {"label_names": ["a", "b", "c"]}, model_args, safe_serialization=True
    )
    sources = [path]
    if is_wrapper:
        wrapper = transformers.AutoModelForImageClassification.from_pretrained(path)
        wrapper.save_pretrained(tmp_path / "wrapper")
        sources = [wrapper, tmp_path / "wrapper"]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(photo) for photo in PHOTOS]))
    for source in sources:
        predictor = create_source_predictor(source)
        assert_predicts_logits(predictor, expected)
        assert list(predictor.classes.values()) == ["a", "b", "c"]
    predictor.export(tmp_path / "export.safetensors")
    assert_predicts_logits(create_source_predictor(tmp_path / "export.safetensors"), expected)


def test_peft_directory_and_export_equal_model(tmp_path):
    peft = pytest.importorskip("peft")
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        num_labels=5,
    )
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "base")
    processor.save_pretrained(tmp_path / "base")
    base = transformers.ViTForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    options = {
        "target_modules": ["q_proj", "v_proj"],
        "modules_to_save": ["classifier"],
        "init_lora_weights": False,
    }
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_equals_library(tmp_path / "adapter", model, processor).export(tmp_path / "export.safetensors")
    assert_equals_library(tmp_path / "export.safetensors", model, processor)
