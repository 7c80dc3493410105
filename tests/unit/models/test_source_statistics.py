import json

import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.patterns import (
    UNNORMALIZED,
    compute_pattern_statistics,
    compute_statistics,
    create_pattern_classifier,
)
from tta_methods import InputError, create, load_model
from tta_methods.contract import make_random_batches
from tta_methods.models.checkpoint import save_model
from tta_methods.models.loader_registry import create_model
from tta_methods.models.source_statistics import STATISTICS_ATTRIBUTE, SourceStatistics


@pytest.fixture(scope="module")
def statistics():
    return compute_pattern_statistics(create_pattern_classifier(has_batch_norm=True))


def create_calibrated_model():
    model = create_model("test_resnet", [32, 32], num_classes=3)
    setattr(model, STATISTICS_ATTRIBUTE, compute_statistics(model, make_random_batches(16)[0], **FP32_CPU))
    return model


def test_file_round_trip(statistics, tmp_path):
    statistics.save(tmp_path / "a.safetensors")
    (tensors, metadata), expected = (
        SourceStatistics.load(tmp_path / "a.safetensors").to_tensors(),
        statistics.to_tensors(),
    )
    assert_near(tensors, expected[0], atol=0, rtol=0)
    assert metadata == expected[1]


def test_load_rejects_other_files(statistics, tmp_path):
    tensors, metadata = statistics.to_tensors()
    header = json.loads(metadata["source_statistics"]) | {"format_version": 2}
    save_file(tensors, tmp_path / "newer", {"source_statistics": json.dumps(header)})
    save_file(tensors, tmp_path / "weights")
    (tmp_path / "text").write_text("statistics")
    for name, message in {
        "newer": "newer",
        "weights": "no source statistics",
        "text": "Cannot read",
        "absent": "Cannot read",
    }.items():
        with pytest.raises(InputError, match=message):
            SourceStatistics.load(tmp_path / name)


def test_statistics_of_another_model_are_rejected(statistics):
    model = create_pattern_classifier(has_batch_norm=True)
    assert create("keel", model, source_statistics=statistics, **UNNORMALIZED).used_source_data
    with pytest.raises(InputError, match="another model"):
        create("keel", model, source_statistics=statistics, mean=0.5, std=1)
    model[3].bias.data[1] += 1e-3
    with pytest.raises(InputError, match="another model"):
        create("keel", model, source_statistics=statistics, **UNNORMALIZED)


def test_class_subset_selects_class_statistics(statistics):
    subset = statistics.select_classes(torch.tensor([3, 1]))
    assert subset.class_logit_means[0, 1] == statistics.class_logit_means[3, 1]
    assert_near(subset.class_prior, statistics.class_prior[[3, 1]] / statistics.class_prior[[3, 1]].sum())
    assert subset.select_classes(torch.tensor([3, 1])) is subset
    with pytest.raises(InputError, match="other classes"):
        subset.select_classes(None)


def test_checkpoint_carries_statistics_and_is_not_overwritten_by_them(tmp_path):
    save_model(create_calibrated_model(), path := tmp_path / "model.safetensors")
    model = load_model(path)
    assert create("keel", model).used_source_data and not create("source", model).used_source_data
    assert not create("keel", model, source_statistics="none").used_source_data
    with pytest.raises(InputError, match="not replaced"):
        SourceStatistics.load(path).save(path)


def test_carried_statistics_are_ignored_after_weights_change(caplog):
    model = create_calibrated_model()
    model.fc.bias.data += 1
    assert not create("keel", model).used_source_data and "has changed" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected"), [({}, True), ({"num_classes": 10}, False), ({"in_chans": 1}, False)]
)
def test_only_imagenet_models_get_natural_photo_statistics(options, expected):
    assert create("keel", timm.create_model("test_resnet", **options)).used_source_data == expected
