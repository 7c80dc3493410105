"""A statistics file replaces the source images of the baselines."""

import pytest
import timm
import torch

from tests.helpers.equations import FP32_CPU, assert_near
from tests.helpers.images import make_image
from tests.helpers.methods import HIGH_LR_SETTINGS
from tests.helpers.tiny_models import FAST_SETTINGS, create_small_cnn
from tta_methods import InputError, Predictor, compute_source_statistics, create
from tta_methods.contract import create_tiny_vit, make_random_batches
from tta_methods.ops.statistics_accumulator import SourceStatisticsAccumulator
from tta_methods.ops.statistics_collectors import CONFIDENT_FEATURE_MOMENTS, Blocks

METHOD_NAMES = ["actmad_vit", "dpcore", "foa", "input_alignment", "pea"]
(SOURCE_IMAGES,) = make_random_batches(64)
OPTIONS = {"mean": 0.5, "std": 0.5, **FP32_CPU}


def compute_statistics(model, images=SOURCE_IMAGES, with_collectors=True):
    backbone = create("source", model, **OPTIONS).model
    accumulator = SourceStatisticsAccumulator(backbone, None if with_collectors else ())
    for batch in images.split(24):
        accumulator.update(batch)
    return accumulator.compute()


@pytest.mark.parametrize(
    ("name", "create_model"), [*((name, create_tiny_vit) for name in METHOD_NAMES), ("pea", create_small_cnn)]
)
def test_statistics_file_gives_the_logits_of_source_images(name, create_model, tmp_path):
    torch.manual_seed(0)
    model, path = create_model(), tmp_path / "statistics.safetensors"
    compute_statistics(model).save(path)
    options = OPTIONS | HIGH_LR_SETTINGS.get(name, {})
    actual = create(name, model, source_statistics=path, **options)
    expected = create(name, model, source=[(image, 0) for image in SOURCE_IMAGES], **options)
    for images in make_random_batches(8, 8):
        assert_near(actual(0.5 * images), expected(0.5 * images), atol=2e-3)
    assert actual.used_source_data


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_predictor_serves_and_resumes_from_statistics(name, model, tmp_path):
    images = [make_image(seed) for seed in range(16)]
    options = {"device": "cpu", "precision": "fp32", "state": tmp_path / "state"} | FAST_SETTINGS.get(
        name, {}
    )
    statistics = compute_source_statistics(model, images, device="cpu")
    with Predictor(model, name, source_statistics=statistics, **options) as predictor:
        predictor(images[:4])
    with Predictor(model, name, **options) as resumed:
        assert_near(resumed.method.copy_state()["tensors"], predictor.method.copy_state()["tensors"])
        assert len(resumed(images[4:8])) == 4 and resumed.method.used_source_data


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_create_rejects_missing_statistics(name, model):
    with pytest.raises(InputError, match="tta-bench calibrate"):
        create(name, model)


@pytest.mark.parametrize("name", ["actmad_vit", "foa", "pea"])
def test_create_rejects_statistics_without_the_methods_tensors(name, model):
    with pytest.raises(InputError, match="tta-bench calibrate"):
        create(name, model, source_statistics=compute_statistics(model, with_collectors=False), **OPTIONS)


def test_dpcore_uses_all_features_if_few_are_confident(model):
    statistics = compute_statistics(model, SOURCE_IMAGES[:16])
    assert CONFIDENT_FEATURE_MOMENTS not in statistics.extras
    method = create("dpcore", model, source_statistics=statistics, **OPTIONS)
    assert_near(method.source_moments, torch.stack([statistics.feature_mean, statistics.feature_std]))


@pytest.mark.parametrize(("architecture", "block_count"), [("test_resnet", 4), ("test_convnext", 9)])
def test_blocks_finds_the_residual_blocks(architecture, block_count):
    assert len(Blocks(create("source", timm.create_model(architecture)).model).layers) == block_count
