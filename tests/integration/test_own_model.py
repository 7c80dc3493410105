"""A user's own module, transform and Lightning checkpoint, through every entry point."""

import csv
import json
import pickle
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import tta_methods
from tests.helpers.user_models import CLASSES, write_project
from tta_methods import InputError, Predictor
from tta_methods.cli import main
from tta_methods.data.labelled import LabelledImages
from tta_methods.diagnostics.prediction_cache import PredictionCache
from tta_methods.method_export import compute_frozen_logits

BUILDER = "my_model.py:build_model"
QUICK = ["TEST.NUM_WORKERS", "0", "PRECISION", "fp32"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return write_project(tmp_path)


def predict_with_own_loop(model, transform, paths):
    with torch.no_grad():
        return torch.cat([model(transform(Image.open(path))[None]) for path in paths]).softmax(1)


def assert_predictions_equal(predictions, probabilities, tolerance=1e-4):
    assert [prediction.index for prediction in predictions] == probabilities.argmax(1).tolist()
    confidences = [prediction.confidence for prediction in predictions]
    np.testing.assert_allclose(confidences, probabilities.amax(1), atol=tolerance)


@pytest.mark.usefixtures("skip_rendering")
def test_wrapped_vit_equals_own_loop_in_every_entry_point(project, tmp_path):
    model, transform, paths = project
    probabilities = predict_with_own_loop(model, transform, paths)
    names = [path.relative_to(tmp_path / "images").as_posix() for path in paths]
    expected = dict(zip(names, probabilities.argmax(1).tolist(), strict=True))
    assert set(expected.values()) == {0, 1, 2}
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))

    assert_predictions_equal(Predictor(model, "source", transform=transform)(paths), probabilities)
    untrained = "my_model.py:build_untrained_model"
    assert_predictions_equal(Predictor("last.ckpt", "source", architecture=untrained)(paths), probabilities)

    assert not main(["adapt", "images", "--model", BUILDER, "--method", "source", "--out", "out.csv", *QUICK])
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert {row["image"]: int(row["class_index"]) for row in csv.DictReader(file)} == expected

    assert not main(["check", "images", "--model", BUILDER, "--methods", "keel", "--out", "check", *QUICK])
    cache = PredictionCache.load(cache_path := tmp_path / "check/passes.npz", np.load(cache_path)["key"])
    assert dict(zip(cache.names, cache.predictions[0].ravel().tolist(), strict=True)) == expected

    keys = [
        "DATA_DIR",
        "images",
        "MODEL.ARCH",
        BUILDER,
        "MODEL.CLASSES",
        "classes.txt",
        "CORRUPTION.TYPE",
        "none",
    ]
    assert not main(
        ["run", "--cfg", "folder/source", *keys, "SAVE_DIR", "runs", "CACHE_DIR", "cache", *QUICK]
    )
    arrays = np.load(next(tmp_path.glob("runs/*/predictions.npz")))
    stream_names = LabelledImages.from_name("images", False, tmp_path).images.names
    assert dict(zip(stream_names, arrays["predictions"][0].tolist(), strict=True)) == expected

    assert not main(
        [
            "calibrate",
            "images",
            "--model",
            BUILDER,
            "--classes",
            "classes.txt",
            "--out",
            "s.safetensors",
            *QUICK,
        ]
    )
    from_module = tta_methods.compute_source_statistics(model, "images", transform=transform, classes=CLASSES)
    torch.testing.assert_close(
        type(from_module).load(tmp_path / "s.safetensors").feature_mean, from_module.feature_mean
    )

    for method, settings in {
        "keel": {"class_shares": "balanced"},
        "midea": {"lr": 1e-3},
    }.items():
        predictor = Predictor(BUILDER, method, guard=False, precision="fp32", **settings)
        predictor(paths * 3)
        images = torch.stack(
            [torch.from_numpy(predictor.metadata.transform(Image.open(path))) for path in paths]
        )
        with torch.no_grad():  # Keel's `predict` would add this batch to its running means.
            adapted = compute_frozen_logits(predictor.method, images.permute(0, 3, 1, 2) / 255).softmax(1)
        assert not torch.allclose(adapted, probabilities, atol=1e-4)
        for suffix in (".safetensors", ".pt", ".onnx")[: 3 if method == "midea" else 2]:
            predictor.export(path := tmp_path / f"{method}{suffix}")
            options = {"transform": transform} if suffix == ".onnx" else {"architecture": untrained}
            assert_predictions_equal(Predictor(path, "source", **options)(paths), adapted, 1e-3)


def test_export_of_own_module_requires_builder(project):
    model, transform, paths = project
    Predictor(model, "source", transform=transform, classes=CLASSES).export("own.safetensors")
    with pytest.raises(InputError, match=r"weights of your own Net.*MODEL.ARCH my_model.py:build_model"):
        Predictor("own.safetensors")
    reopened = Predictor(tta_methods.load_model("own.safetensors", type(model)()), "source")
    assert list(reopened.classes.values()) == CLASSES
    assert_predictions_equal(reopened(paths[:2]), predict_with_own_loop(model, transform, paths[:2]))


def test_builder_transform_unpickles_without_its_module(project, monkeypatch):
    """As in a spawned worker, which cannot import the builder's file by name. The transform has a lambda."""
    _, _, paths = project
    reader = Predictor(BUILDER, "source").reader
    pickled = pickle.dumps(reader)
    monkeypatch.delitem(sys.modules, reader.metadata.transform.function.transforms[0].lambd.__module__)
    image = Image.open(paths[0])
    np.testing.assert_array_equal(
        pickle.loads(pickled).create_frame(image).pixels, reader.create_frame(image).pixels
    )


def test_state_rejects_another_transform(project):
    model, transform, paths = project
    with Predictor(model, "tent", transform=transform, state="state.safetensors") as predictor:
        predictor(paths[:8])
    Predictor(BUILDER, state="state.safetensors").close()
    other = transforms.Compose([transforms.Resize((32, 32)), *transform.transforms[3:]])
    with pytest.raises(InputError, match="saved with another transform"):
        Predictor(model, transform=other, state="state.safetensors")
    with pytest.raises(InputError, match="belongs to another Net"):
        Predictor("my_model.py:build_untrained_model", state="state.safetensors")


def test_fit_trains_model_of_builder(project, monkeypatch):
    model, _, _ = project
    monkeypatch.setattr("tta_methods.config.schema.DEFAULT_WORKERS", 0)
    assert not main(["fit", "images", "--arch", BUILDER, "--epochs", "1", "--out", "fitted.safetensors"])
    fitted = tta_methods.load_model("fitted.safetensors", BUILDER)
    assert fitted.tta_metadata.classes == CLASSES
    assert not torch.equal(fitted.head[0].weight, model.head[0].weight)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("absent.py:build", "", "No model file at absent.py"),
        ("bad.py", "", "as in bad.py:build_model"),
        ("bad.py:build_modl", "def build_model(): pass", "Did you mean 'build_model'"),
        ("bad.py:build", "def build(): return {}", "must return a torch.nn.Module.*got dict"),
        ("bad.py:build", "def build(): 1 / 0", "bad.py:build failed: ZeroDivisionError.*line 1"),
        ("bad.py:build", "from my_model import Net\ndef build(): return Net()", "Net has no preprocessing"),
    ],
)
def test_builder_errors_name_cause(project, tmp_path, name, source, message):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(InputError, match=message):
        Predictor(name)


def test_adapter_config_never_runs_builder(project, tmp_path):
    (tmp_path / "unused.py").write_text("open('imported', 'w')")
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": "unused.py:build"})
    )
    torch.save({"weight": torch.ones(1)}, "adapter/adapter_model.bin")
    with pytest.raises(InputError, match="Unknown model"):
        Predictor("adapter")
    assert not (tmp_path / "imported").exists()
