import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.helpers import segmentation
from tests.helpers.images import make_image
from tests.helpers.patterns import (
    compute_pattern_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
    reduce_contrast,
)
from tests.helpers.tiny_models import create_small_cnn
from tta_methods import InputError, Predictor
from tta_methods.contract import make_random_batches
from tta_methods.data.classes import CIFAR10
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE

OPTIONS = {"precision": "fp32", "device": "cpu", "guard": False}
IMAGES = [make_image(seed) for seed in range(16)]


def create_adapted_predictor(model, method, **options):
    predictor = Predictor(model, method, **options, **OPTIONS)
    predictor(IMAGES)
    return predictor


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    mean, std = (np.array(metadata[key], np.float32).reshape(3, 1, 1) for key in ("mean", "std"))
    return torch.from_numpy(session.run(None, {"images": (images.numpy() - mean) / std})[0]), metadata


def test_onnx_export_has_the_adapted_weights_the_class_subset_and_no_local_path(
    balanced_checkpoint, tmp_path
):
    predictor, (images,) = (
        create_adapted_predictor(balanced_checkpoint, "tent", lr=0.1, classes=["cat", "dog", "ship"]),
        make_random_batches(3),
    )
    predictor.export(tmp_path / "a.onnx")
    logits, metadata = run_onnx(tmp_path / "a.onnx", images)
    assert_close(logits, predictor.method.predict(images), atol=1e-3, rtol=0)
    assert (metadata["classes"], metadata["image_size"]) == (["cat", "dog", "ship"], [32, 32])
    assert b".py" not in (tmp_path / "a.onnx").read_bytes()


def test_onnx_export_includes_the_input_transform(tmp_path):
    model, images = create_pattern_classifier(), reduce_contrast(draw_images(draw_labels(16)))
    setattr(model, STATISTICS_ATTRIBUTE, compute_pattern_statistics(model))
    predictor = Predictor(model, "keel", image_size=16, mean=0, std=1, **OPTIONS)
    expected = predictor.method(images)
    assert predictor.method.alignment.is_active
    predictor.export(tmp_path / "a.onnx")
    assert_close(run_onnx(tmp_path / "a.onnx", images)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["norm", "tent"])
def test_export_freezes_the_current_batch_norm_statistics(method, tmp_path):
    options = {"image_size": 32, "mean": 0, "std": 1} | ({"lr": 0} if method == "tent" else {})
    predictor, (images,) = (
        create_adapted_predictor(create_small_cnn(), method, **options),
        make_random_batches(64),
    )
    logits, reloaded = predictor.method(images), create_small_cnn()
    predictor.export(tmp_path / "a.pt")
    reloaded.load_state_dict(torch.load(tmp_path / "a.pt"))
    assert_close(reloaded(images), logits, atol=1e-3, rtol=0)
    assert_close(predictor.method.export()(images[:1]), logits[:1], atol=1e-3, rtol=0)


def test_directory_export_includes_class_names_subset_and_processor(tmp_path):
    shape = {"image_size": 32, "patch_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_labels": 10}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **shape)
    config.id2label = dict(enumerate(CIFAR10))
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "own")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "own")
    predictor = create_adapted_predictor(
        tmp_path / "own", "adma", lr=1e-2, max_class_imbalance=1, classes=["cat", "dog"]
    )
    predictor.export(tmp_path / "out")
    image = make_image(20, 50).crop((0, 0, 50, 40))
    top = transformers.pipeline("image-classification", str(tmp_path / "out"), device="cpu")(image)[0]
    for prediction in (predictor(image), Predictor(tmp_path / "out", "source", **OPTIONS)(image)):
        assert (prediction.label, prediction.confidence) == (
            top["label"],
            pytest.approx(top["score"], abs=2e-3),
        )


def test_directory_export_reloads_a_segformer(tmp_path):
    predictor, (images,) = (
        create_adapted_predictor(segmentation.create_tiny_segformer(), "tent", image_size=32),
        make_random_batches(1),
    )
    predictor.export(tmp_path / "out")
    reloaded = Predictor(tmp_path / "out", "source", **OPTIONS)
    assert_close(reloaded.method(images), predictor.method.predict(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "message"), [("a.h5", "must end in"), ("folder", "Only a transformers model")]
)
def test_export_rejects_an_unsupported_format(name, message, balanced_checkpoint, tmp_path):
    with pytest.raises(InputError, match=message):
        Predictor(balanced_checkpoint).export(tmp_path / name)
    assert not list(Path(tmp_path).iterdir())


def test_export_leaves_no_lock_file(balanced_checkpoint, tmp_path):
    Predictor(balanced_checkpoint, "source", **OPTIONS).export(tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
