"""Checks on real weights. Run them with `pytest -m real`."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from tests.helpers.conversion import copy_weights_to_timm
from tests.helpers.equations import FP32_CPU
from tests.helpers.images import make_image
from tta_methods import create
from tta_methods.cli import main
from tta_methods.contract import make_random_batches
from tta_methods.engine.method_runner import MethodRunner

pytestmark = pytest.mark.real


def read_results():
    return [json.loads(path.read_text()) for path in Path("output").glob("*/result.json")]


@pytest.mark.parametrize("fit_seed", "123")
def test_quickstart_midea_and_keel_beat_source(fit_seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--cfg", "quickstart/midea", "FIT.SEED", fit_seed]) == 0
    errors = {result["method"]: result["mean_error"] for result in read_results()}
    assert errors["midea"] < errors["source"] - 5 and errors["keel"] < errors["source"] - 8


def test_imagenet_c_config_uses_paper_model_and_preprocessing(bench):
    assert bench("imagenet_c/midea", "MODEL.CKPT_PATH", "", "CORRUPTION.TYPE", "fog") == 0
    (result,) = read_results()
    assert result["protocol"]["model"] == "vit_base_patch16_224.augreg_in21k_ft_in1k"
    assert (result["protocol"]["preprocessing"]["kind"], result["skipped_batches"]) == ("paper", 0)


TRANSFORMERS_MODELS = ["google/vit-base-patch16-224", "microsoft/resnet-50"]
TIMM_MODELS = [
    "convnext_tiny.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "mobilenetv3_large_100.ra_in1k",
]


@pytest.mark.parametrize("name", TRANSFORMERS_MODELS + TIMM_MODELS)
def test_source_matches_library_pipeline(name, predict, monkeypatch):
    """Uses the JPEG files in the directory $TTA_PHOTOS, or else generated images."""
    import transformers

    photos = sorted(Path(os.environ.get("TTA_PHOTOS", "none")).rglob("*.jpg"))[:20]
    Path("in").mkdir()
    for index in range(20):
        image = Image.open(photos[index]) if photos else make_image(index, 256)
        image.resize((256 + 37 * (index % 4), 256 + 53 * (index % 3))).save(f"in/{index}.jpg")
    actual, original = [], MethodRunner.__call__
    monkeypatch.setattr(
        MethodRunner, "__call__", lambda *arguments: actual.append(original(*arguments)) or actual[-1]
    )
    assert predict("in", model=name) == 0
    images = [Image.open(f"in/{index}.jpg") for index in range(20)]
    with torch.no_grad():
        if name in TRANSFORMERS_MODELS:
            processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
            model = transformers.AutoModelForImageClassification.from_pretrained(name)
            expected = model(**processor(images, return_tensors="pt")).logits
        else:
            model = timm.create_model(name, pretrained=True).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            expected = model(torch.stack([transform(image) for image in images]))
    print(f"largest difference for {name}: {(torch.cat(actual) - expected).abs().max():.1e}")
    assert_close(torch.cat(actual), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["midea", "keel"])
def test_transformers_vit_adapts_like_timm_vit(name):
    import transformers

    transformers_model = transformers.AutoModelForImageClassification.from_pretrained(TRANSFORMERS_MODELS[0])
    timm_model = timm.create_model("vit_base_patch16_224", norm_layer=partial(nn.LayerNorm, eps=1e-12))
    settings = FP32_CPU | ({"class_shares": "balanced"} if name == "keel" else {})
    converted, actual = (
        create(name, model, **settings)
        for model in (transformers_model, copy_weights_to_timm(transformers_model, timm_model))
    )
    for images in make_random_batches(4, 4, side=224):
        first, second = converted(images), actual(images)
        print(f"largest difference for {name}: {(first - second).abs().max():.1e}")
        assert_close(first, second, atol=5e-3, rtol=0)
    assert converted.last_loss is not None
