"""An export, opened as the docs describe, gives the logits of the method that wrote it."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import ExifTags, Image
from torch import nn
from torch.testing import assert_close

from tests.helpers.commands import read_code_blocks
from tta_methods import InputError, Predictor, load_model
from tta_methods.contract import make_random_batches

OPTIONS = {"precision": "fp32", "device": "cpu", "guard": False, "quick": False}


def create_cnn():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(64, 10)).eval()


def create_cnn_predictor():
    return Predictor(create_cnn(), "source", image_size=32, mean=0.4, std=0.2, **OPTIONS)


@pytest.fixture(scope="module")
def exported_cnn(tmp_path_factory):
    predictor, path = create_cnn_predictor(), tmp_path_factory.mktemp("export") / "model.onnx"
    predictor.export(path)
    return SimpleNamespace(metadata=predictor.metadata, path=path)


@pytest.mark.parametrize("crop_mode", ["imagenet_c", "center", "center_down", "squash", "border"])
def test_guide_onnx_code_equals_predictor(crop_mode, exported_cnn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metadata = replace(
        exported_cnn.metadata, crop_mode=crop_mode, crop_pct=0.875 if crop_mode == "imagenet_c" else 0.9
    )
    model = onnx.load(exported_cnn.path)
    for entry in model.metadata_props:
        if entry.key.startswith("crop_"):
            entry.value = json.dumps(getattr(metadata, entry.key)).replace("imagenet_c", "spare")
    onnx.save(model, "adapted.onnx")
    predictor = Predictor(metadata.attach(create_cnn()), "source", **OPTIONS)
    (code,) = (text for _, text in read_code_blocks("docs/adapt-your-model.md") if "onnxruntime" in text)
    (path := Path("camera/dog/pic_001.jpg")).parent.mkdir(parents=True)
    generator, exif = np.random.default_rng(0), Image.Exif()
    for shape in [(50, 91, 3), (32, 32, 3), (20, 27, 3), (35, 34, 3), (77, 40, 4), (200, 301, 3)]:
        exif[ExifTags.Base.Orientation] = 6 if shape[0] == 200 else 1
        Image.fromarray(generator.integers(256, size=shape, dtype=np.uint8)).save(path, "PNG", exif=exif)
        exec(code, variables := {})
        expected_pixels = predictor.reader.create_frame(predictor.reader.read_image(path)).pixels
        np.testing.assert_allclose(255 * (0.2 * variables["pixels"] + 0.4), expected_pixels, atol=1e-3)
        confidence = torch.from_numpy(variables["logits"]).softmax(1).max().item()
        assert confidence == pytest.approx(predictor(path).confidence, abs=1e-4)


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "export.safetensors"), (torch.float16, "export")]
)
def test_export_of_a_half_precision_transformers_model_loads_in_fp32(dtype, name, tmp_path):
    torch.manual_seed(0)
    shape = {"image_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_labels": 10}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **shape)
    transformers.ViTForImageClassification(config).to(dtype).save_pretrained(tmp_path / "source")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "source")
    predictor = Predictor(tmp_path / "source", "tent", lr=1e-4, **OPTIONS)
    predictor.method(make_random_batches(8)[0])
    expected = predictor.method.export().state_dict()
    assert any(not torch.equal(tensor, tensor.to(dtype).float()) for tensor in expected.values())
    predictor.export(tmp_path / name)
    assert_close(load_model(tmp_path / name).state_dict(), expected, atol=0, rtol=0)


@pytest.fixture
def low_size_limit(monkeypatch):
    monkeypatch.setattr("tta_methods.inference.export.MAX_EMBEDDED_WEIGHT_BYTES", 1000)


def test_export_writes_large_onnx_weights_as_external_data(low_size_limit, exported_cnn, tmp_path):
    create_cnn_predictor().export(tmp_path / "large.onnx")
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["large.onnx", "large.onnx.data"]
    assert (tmp_path / "large.onnx.data").stat().st_size > 1000
    large, small = map(onnxruntime.InferenceSession, (tmp_path / "large.onnx", exported_cnn.path))
    inputs = {"images": make_random_batches(2)[0].numpy()}
    np.testing.assert_array_equal(large.run(None, inputs), small.run(None, inputs))
    assert large.get_modelmeta().custom_metadata_map == small.get_modelmeta().custom_metadata_map


def test_export_preserves_an_existing_external_data_file(tmp_path):
    (data_path := tmp_path / "large.onnx.data").write_bytes(b"user data")
    with pytest.raises(InputError, match=r"large\.onnx\.data exists"):
        create_cnn_predictor().export(tmp_path / "large.onnx")
    assert list(tmp_path.iterdir()) == [data_path] and data_path.read_bytes() == b"user data"
