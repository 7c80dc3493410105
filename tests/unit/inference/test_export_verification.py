"""Every export is reopened and compared with the method, and holds its corrections or is refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers.patterns import (
    SIDE,
    UNNORMALIZED,
    compute_pattern_statistics,
    compute_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
    reduce_contrast,
)
from tests.helpers.segmentation import create_tiny_segformer
from tta_methods import InputError, Predictor, create, load_model, method_export

IMAGES = reduce_contrast(draw_images(draw_labels(16)))
FP32 = {"precision": "fp32", "device": "cpu", "guard": False}


def create_aligned_predictor():
    model = create_pattern_classifier()
    statistics = compute_pattern_statistics(model)
    predictor = Predictor(model, image_size=SIDE, source_statistics=statistics, guard=False, **UNNORMALIZED)
    logits = predictor.method(IMAGES)
    assert predictor.method.alignment.is_active
    return predictor, logits


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "directory"])
def test_export_leaves_no_file_that_differs_from_the_method(name, tmp_path, monkeypatch):
    model = create_tiny_segformer() if name == "directory" else create_pattern_classifier()
    predictor = Predictor(model, "source", image_size=32 if name == "directory" else SIDE, **UNNORMALIZED)
    merge_adapters = method_export.merge_adapters

    def merge_incorrectly(network):
        merged = merge_adapters(network)
        list(merged.parameters())[-1][0] += 0.5
        return merged

    monkeypatch.setattr(method_export, "merge_adapters", merge_incorrectly)
    with pytest.raises(InputError, match="was not written, because it does not predict like source"):
        predictor.export(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_export_leaves_no_state_dict_that_the_model_rejects(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 10, bias=False))
    Predictor(model, image_size=SIDE, **UNNORMALIZED).export(tmp_path / "source.pt")
    predictor = Predictor(model, image_size=SIDE, class_shares="balanced", guard=False, **UNNORMALIZED)
    predictor.method(IMAGES)
    with pytest.raises(InputError, match=r"cannot be opened again.*1\.bias"):
        predictor.export(tmp_path / "adapted.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["source.pt"]


def test_state_dict_export_refuses_an_active_input_correction(tmp_path):
    with pytest.raises(InputError, match=r"cannot hold the active input correction.*ONNX"):
        create_aligned_predictor()[0].export(tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


def test_exported_module_applies_the_input_correction():
    predictor, expected = create_aligned_predictor()
    exported = predictor.method.export()
    assert_close(exported(IMAGES), expected, atol=1e-3, rtol=0)
    with pytest.raises(RuntimeError, match="input_correction_gain"):
        create_pattern_classifier().load_state_dict(exported.state_dict())


@pytest.mark.parametrize("name", ["a.safetensors", "a.onnx"])
def test_reopened_export_applies_the_input_correction_once(name, tmp_path):
    predictor, expected = create_aligned_predictor()
    predictor.export(tmp_path / name)
    model = load_model(tmp_path / name, "" if name == "a.onnx" else create_pattern_classifier())
    assert_close(model(IMAGES), expected, atol=1e-3, rtol=0)
    keel = create("keel", model, centring=False, runs=False, lr=0, **UNNORMALIZED)
    assert keel.source_statistics is not None and keel.alignment.input is None
    assert_close(keel(IMAGES), expected, atol=1e-3, rtol=0)
    with pytest.raises(InputError, match="already corrects its input"):
        create("input_alignment", model, **UNNORMALIZED)


def test_safetensors_export_of_a_vit_reopens_for_patch_methods(balanced_checkpoint, tmp_path):
    images = torch.rand(32, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    statistics = compute_statistics(load_model(balanced_checkpoint), images, device="cpu")
    predictor = Predictor(balanced_checkpoint, "input_alignment", source_statistics=statistics, **FP32)
    expected = predictor.method(0.2 * images)
    predictor.export(tmp_path / "a.safetensors")
    reopened = Predictor(tmp_path / "a.safetensors", "midea", **FP32)
    assert_close(reopened.method.predict(0.2 * images), expected, atol=1e-3, rtol=0)
    reopened.export(tmp_path / "b.safetensors")
    logits = Predictor(tmp_path / "b.safetensors", "source", **FP32).method(0.2 * images)
    assert_close(logits, expected, atol=1e-3, rtol=0)


def test_segmenter_export_holds_the_quantile_matching(tmp_path):
    model, images = (
        create_tiny_segformer(),
        torch.rand(16, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
    )
    statistics = compute_statistics(model, images)
    predictor = Predictor(model, image_size=32, source_statistics=statistics, guard=False, **UNNORMALIZED)
    predictor.export(tmp_path / "a.safetensors")
    expected = predictor.method.predict(0.2 * images[:2])
    assert not torch.allclose(create("source", model, **UNNORMALIZED)(0.2 * images[:2]), expected, atol=1e-4)
    assert_close(
        Predictor(tmp_path / "a.safetensors", "source", **FP32).method(0.2 * images[:2]),
        expected,
        atol=1e-4,
        rtol=0,
    )
