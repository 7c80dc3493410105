import csv

import onnx
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image

from tests.helpers.onnx_files import run_onnx_graph, write_pattern_onnx
from tests.helpers.patterns import (
    SIDE,
    UNNORMALIZED,
    compute_error,
    compute_pattern_statistics,
    create_pattern_classifier,
    draw_images,
    draw_labels,
    reduce_contrast,
)
from tta_methods import InputError, Predictor, available, create, load_model
from tta_methods.cli import main

LABELS = draw_labels(64)
IMAGES = (255 * draw_images(LABELS)).round() / 255
SHIFTED_IMAGES = reduce_contrast(IMAGES)
VARIANTS = [
    {},
    {"batch_size": 1},
    {"batch_size": 3},
    {"is_channels_last": True, "activation": "Softmax"},
    {"is_channels_last": True, "dtype": "uint8"},
    {"dtype": "float16", "activation": "LogSoftmax"},
    {"side": "side"},
    {"save_as_external_data": True, "location": "weights.bin"},
]


@pytest.fixture
def onnx_path(tmp_path):
    return write_pattern_onnx(tmp_path / "model.onnx")


def create_keel_predictor(path, **options):
    statistics = compute_pattern_statistics(load_model(path, image_size=SIDE))
    return Predictor(path, image_size=SIDE, source_statistics=statistics, **UNNORMALIZED, **options)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_onnx_source_equals_the_torch_model(variant, tmp_path):
    path = write_pattern_onnx(tmp_path / "model.onnx", **variant)
    logits = Predictor(path, "source", image_size=SIDE, **UNNORMALIZED).method(IMAGES[:5])
    expected = create_pattern_classifier()(IMAGES[:5])
    assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-2, rtol=0)


def test_onnx_single_sigmoid_output_gives_two_classes(tmp_path):
    path = write_pattern_onnx(tmp_path / "model.onnx", activation="Sigmoid", output_count=1)
    probabilities = Predictor(path, "source", **UNNORMALIZED).method(IMAGES[:5]).softmax(1)
    assert_close(probabilities[:, 1], create_pattern_classifier()(IMAGES[:5])[:, 0].sigmoid())


@pytest.mark.parametrize("labels", [LABELS, torch.full((64,), 3)], ids=["balanced", "one_class"])
def test_keel_on_onnx_corrects_a_camera_shift(labels, onnx_path):
    images = reduce_contrast(draw_images(labels))
    assert compute_error(Predictor(onnx_path, "source", **UNNORMALIZED).method, images, labels) > 0.7
    assert compute_error(create_keel_predictor(onnx_path).method, images, labels) < 0.2


@pytest.mark.parametrize("name", sorted(set(available()) - {"source", "keel", "input_alignment"}))
def test_onnx_model_is_refused_by_methods_that_need_its_layers(name, onnx_path):
    with pytest.raises(InputError, match=r"gradients.*ONNX"):
        create(name, load_model(onnx_path), **UNNORMALIZED)


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ({}, {}, "no normalization metadata"),
        ({"side": "side"}, UNNORMALIZED, "image_size"),
        ({}, {"image_size": 32, **UNNORMALIZED}, r"\[16, 16\] pixels, not \[32, 32\]"),
        ({"dtype": "uint8"}, {"mean": 0.5, "std": 0.5}, "uint8 pixels"),
        ({"dtype": "int64"}, UNNORMALIZED, "but it is int64"),
        ({"activation": "Sigmoid"}, UNNORMALIZED, "multi-label"),
    ],
)
def test_onnx_loader_names_the_cause_of_a_refusal(variant, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Predictor(write_pattern_onnx(tmp_path / "model.onnx", **variant), **options)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs"])
def test_onnx_loader_rejects_another_file(content, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match="not a valid ONNX file"):
        Predictor(path)


def test_onnx_loader_names_a_missing_file(tmp_path):
    path = write_pattern_onnx(tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin, which is missing"):
        Predictor(path)
    with pytest.raises(InputError, match="There is no ONNX file"):
        Predictor(tmp_path / "other.onnx")


def test_onnx_loader_rejects_a_newer_metadata_version(onnx_path):
    model = onnx.load(onnx_path)
    onnx.helper.set_model_props(model, {"format_version": "2", "crop_mode": '"squash"'})
    onnx.save(model, onnx_path)
    with pytest.raises(InputError, match="newer tta_methods"):
        load_model(onnx_path)


def test_onnx_state_follows_the_content_of_the_external_data(tmp_path):
    path = write_pattern_onnx(tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    state = tmp_path / "state.safetensors"
    with create_keel_predictor(path, state=state) as predictor:
        predictor.method(SHIFTED_IMAGES[:16])
        expected = predictor.method.predict(SHIFTED_IMAGES[16:24])
    path = path.rename(tmp_path / "renamed.onnx")
    with Predictor(path, state=state) as predictor:
        assert_close(predictor.method.predict(SHIFTED_IMAGES[16:24]), expected)
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.write(bytes(4))
    with pytest.raises(InputError, match=r"weights|another model"):
        Predictor(path, state=state)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_onnx_export_of_an_onnx_model_holds_the_corrections(variant, tmp_path):
    path = write_pattern_onnx(tmp_path / "model.onnx", **variant)
    predictor = create_keel_predictor(path, class_shares="balanced", shrinkage=0)
    images = (255 * SHIFTED_IMAGES).round() / 255
    expected = predictor.method(images)[:3].softmax(1)
    assert predictor.method.method.alignment.is_active
    predictor.export(tmp_path / "adapted.onnx")
    onnx.checker.check_model(tmp_path / "adapted.onnx")
    logits = Predictor(tmp_path / "adapted.onnx", "source").method(images[:3])
    assert_close(logits.softmax(1), expected, atol=1e-2, rtol=0)


def test_onnx_export_of_an_onnx_model_keeps_a_class_subset(onnx_path, tmp_path):
    names = list("abcdefghij")
    model = load_model(onnx_path, classes=names, mean=0, std=1)
    Predictor(model, "source", classes=["b", "d"]).export(tmp_path / "subset.onnx")
    assert set(run_onnx_graph(tmp_path / "subset.onnx", IMAGES.numpy()).argmax(1)) == {1, 3}
    assert Predictor(tmp_path / "subset.onnx").classes == {1: "b", 3: "d"}
    with pytest.raises(InputError, match="only as ONNX"):
        Predictor(model).export(tmp_path / "model.pt")


@pytest.mark.usefixtures("skip_rendering")
def test_commands_take_an_onnx_file(onnx_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, images in {"train": draw_images(draw_labels(200, 1), 1), "camera": SHIFTED_IMAGES}.items():
        (tmp_path / name).mkdir()
        for index, image in enumerate(images):
            to_pil_image(image).save(f"{name}/{index:03}.png")
    options = ["--model", "model.onnx", "MODEL.MEAN", "[0]", "MODEL.STD", "[1]", "TEST.NUM_WORKERS", "0"]
    assert not main(["calibrate", "train", "--out", "statistics.safetensors", *options])
    assert not main(["check", "camera", "--reference", "train", *options])
    assert not main(["adapt", "camera", "--source-statistics", "statistics.safetensors", *options])
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig") as file:
        indices = torch.tensor([int(row["class_index"]) for row in csv.DictReader(file)])
    assert (indices == LABELS).float().mean() > 0.8


def test_onnx_export_that_differs_from_the_method_is_not_written(onnx_path, tmp_path, monkeypatch):
    monkeypatch.setattr("tta_methods.inference.onnx_editing.insert_input_correction", lambda *_: None)
    predictor = create_keel_predictor(onnx_path)
    predictor.method(SHIFTED_IMAGES)
    with pytest.raises(InputError, match="does not predict like keel"):
        predictor.export(tmp_path / "adapted.onnx")
    assert list(tmp_path.iterdir()) == [onnx_path]


def test_onnx_model_with_class_maps_is_a_segmenter(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 13]>
    maps (float[N, 3, 8, 8] pixels) => (float[N, 3, 8, 8] scores) { scores = Softmax<axis = 1>(pixels) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    image = to_pil_image(torch.eye(3)[2, :, None, None].expand(3, 20, 30))
    label_map = Predictor(tmp_path / "model.onnx", **UNNORMALIZED)(image).label_map
    assert label_map.shape == (20, 30) and (label_map == 2).all()
