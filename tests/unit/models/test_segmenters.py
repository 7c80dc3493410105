import json
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.equations import FP32_CPU
from tests.helpers.segmentation import create_tiny_segformer
from tta_methods import InputError, create, load_model
from tta_methods.contract import create_tiny_segmenter
from tta_methods.data.cityscapes_classes import NAMES
from tta_methods.models.checkpoint import save_model
from tta_methods.models.loader_registry import create_model, get_model_metadata
from tta_methods.models.metadata import IMAGENET_MEAN, IMAGENET_STD
from tta_methods.ops.masking import forward_with_uncertainty

IMAGES = torch.rand(2, 3, 37, 70, generator=torch.Generator().manual_seed(0))
NORMALIZED = (IMAGES - torch.tensor(IMAGENET_MEAN).view(3, 1, 1)) / torch.tensor(IMAGENET_STD).view(3, 1, 1)


def upsample_logits(logits, size=(37, 70)):
    return torch.nn.functional.interpolate(logits, size, mode="bilinear", align_corners=False)


@pytest.mark.parametrize("engine", ["plain", "eager"])
def test_segformer_matches_transformers_logits_tokens_and_gradients(engine):
    model = create_tiny_segformer()
    method = create(
        "tent", model, engine=engine, optimizer="SGD", lr=1, momentum=0, hard_labels=False, **FP32_CPU
    )
    expected = model(NORMALIZED, output_hidden_states=True)
    output = method.model(IMAGES)
    assert output.grid == (3, 5)
    assert_close(output.tokens, expected.hidden_states[2].flatten(2).mT)
    logits = upsample_logits(expected.logits)
    assert_close(method(IMAGES), logits, atol=1e-4, rtol=0)
    torch.distributions.Categorical(logits=logits.movedim(1, 3)).entropy().mean().backward()
    for name, adapted in method.model.network.named_parameters():
        original = model.get_parameter(name)
        assert_close(adapted, original - original.grad * ("norm" in name), atol=1e-4, rtol=0)
    assert_close(
        method.model.network.decode_head.batch_norm.running_mean, model.decode_head.batch_norm.running_mean
    )


@pytest.mark.parametrize("engine", ["plain", "eager"])
def test_vit_segmenter_pads_input_and_crops_logits(engine):
    model, padded = create_tiny_segmenter(), torch.nn.functional.pad(2 * IMAGES - 1, (0, 2, 0, 3))
    tokens = model.encoder.forward_features(padded)[:, 1:]
    expected = upsample_logits(model.decode_head(tokens.mT.reshape(2, 32, 5, 9)), (40, 72))[..., :37, :70]
    assert_close(create("source", model, engine=engine, **FP32_CPU)(IMAGES), expected, atol=1e-3, rtol=0)
    assert_close(model(2 * IMAGES - 1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("create_network", "side"), [(create_tiny_segformer, 16), (create_tiny_segmenter, 8)]
)
def test_segmenter_mask_hides_only_masked_pixels(create_network, side):
    backbone, images = create("source", create_network(), **FP32_CPU).model, IMAGES.clone().requires_grad_()
    mask = torch.zeros(2, *backbone.get_patch_grid(images), dtype=torch.bool)
    mask[0, 1, 3] = True
    backbone(images, mask.flatten(1), torch.ones(backbone.mask_width)).logits.square().sum().backward()
    hidden = torch.zeros(2, 37, 70, dtype=torch.bool)
    overlap = 3 * (side == 16)  # SegFormer's embeddings overlap the next position by 3 pixels
    hidden[0, side : 2 * side - overlap, 3 * side : 4 * side - overlap] = True
    assert torch.equal((images.grad == 0).all(1), hidden)


def test_segformer_averages_uncertainty_over_patch():
    model, hidden = create_tiny_segformer(), []
    scores = forward_with_uncertainty(create("source", model, **FP32_CPU).model, IMAGES)[1].view(2, 3, 5)
    layer = model.segformer.stages[0].blocks[0].mlp.fc2
    layer.register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
    model(NORMALIZED)
    position_scores = (hidden[0] ** 2 @ layer.weight.mean(0) ** 2).view(2, 10, 18)
    assert_close(scores[:, 1, 2], position_scores[:, 4:8, 8:12].mean((1, 2)))
    assert_close(scores[:, 2, 4], position_scores[:, 8:, 16:].mean((1, 2)))


@pytest.mark.parametrize(("size", "millions"), list(enumerate([3.7, 13.7, 27.4, 47.2, 64.0, 84.6])))
def test_segformer_variants_have_published_parameter_counts(size, millions):
    with torch.device("meta"):
        model = create_model(f"SegFormer_B{size}", None)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.05)


def test_segformer_loader_round_trips_classes_and_normalization(tmp_path):
    create_tiny_segformer().save_pretrained(tmp_path / "mine")
    (tmp_path / "mine/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1] * 3}))
    model = load_model(tmp_path / "mine", image_size="70x37")
    metadata = get_model_metadata(model)
    assert (metadata.classes, metadata.image_size, metadata.mean, metadata.std) == (
        NAMES,
        [37, 70],
        [0.1] * 3,
        list(IMAGENET_STD),
    )
    for original in (model, create_model("test_vit", [37, 70], num_classes=4, task="segmentation")):
        save_model(original, tmp_path / "saved.safetensors")
        reloaded = load_model(tmp_path / "saved.safetensors")
        assert json.dumps(vars(get_model_metadata(reloaded))) == json.dumps(
            vars(get_model_metadata(original))
        )
        assert_close(reloaded.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert_close(model.state_dict(), create_tiny_segformer().state_dict(), rtol=0, atol=0)


def test_segformer_loader_reads_hub_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--streets"
    create_tiny_segformer().save_pretrained(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = create_model("someone/streets", None, pretrained=True)
    assert (get_model_metadata(model).architecture, get_model_metadata(model).image_size) == (
        "someone/streets",
        [540, 960],
    )
    assert_close(model.state_dict(), create_tiny_segformer().state_dict(), rtol=0, atol=0)


def test_segformer_loader_requires_head_except_for_fitting(tmp_path):
    create_tiny_segformer().segformer.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="NaN weights for decode_head"):
        load_model(tmp_path)
    model = create_model(str(tmp_path), None, True, num_classes=5, task="segmentation")
    assert model(NORMALIZED).logits.shape[1] == 5
    assert_close(model.segformer.state_dict(), create_tiny_segformer().segformer.state_dict())


def test_segmenter_errors_name_cause(monkeypatch, model):
    for call, message in (
        (lambda: create("roid", create_tiny_segmenter()), "roid only classifies"),
        (lambda: create("svdp", model), "svdp only segments"),
        (lambda: create("source", create_tiny_segformer())(IMAGES[..., :20]), "at least 32 pixels"),
        (lambda: create("source", torch.nn.Conv2d(3, 5, 1), mean=0, std=1)(IMAGES), "returns maps"),
        (lambda: create_model("test_resnet", None, num_classes=3, task="segmentation"), "plain timm ViT"),
        (lambda: create_model("segformer_b0", None, pretrained=True), "no trained head"),
        (lambda: create_model("segformer_b6", None), "Did you mean 'segformer_b"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="extra `transformers`"):
        create_model("segformer_b0", None)
