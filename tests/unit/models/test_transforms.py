"""Users' transforms: the model receives exactly their output."""

import numpy as np
import pytest
import timm
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.helpers.user_models import make_photo
from tta_methods import InputError, Predictor
from tta_methods.models.transforms import ImageTransform

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CROP = [v1.Resize(40), v1.CenterCrop(32)]
TO_FLOAT = v2.ToDtype(torch.float32, scale=True)
PIPELINES = {
    "v1": [*CROP, v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "float_resize": [v1.ToTensor(), v1.Resize((32, 32)), v1.Normalize(MEAN, STD)],
    "v2": [v2.ToImage(), v2.Resize(36), v2.CenterCrop(32), TO_FLOAT, v2.Normalize(MEAN, STD)],
    "normalization_first": [v1.ToTensor(), v1.Normalize(MEAN, STD), *CROP],
    "unnormalized": [*CROP, v1.ToTensor()],
    "bgr": [*CROP, v1.PILToTensor(), lambda image: image.flip(0) - 110.0],
    "standardized": [*CROP, v1.ToTensor(), lambda image: (image - image.mean()) / image.std()],
    "gray": [*CROP, v1.Grayscale(3), v1.ToTensor(), v1.Normalize(0.5, 0.5)],
}


def get_model_input(transform, image, **options):
    inputs = []
    model = timm.create_model("test_resnet", num_classes=3)
    model.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    Predictor(model, "source", transform=transform, guard=False, precision="fp32", **options)(image)
    return inputs[-1][0]


@pytest.mark.parametrize("name", PIPELINES)
def test_predictor_gives_model_output_of_transform(name):
    transform, image = v1.Compose(PIPELINES[name]), make_photo(0, 400, 300)
    torch.testing.assert_close(
        get_model_input(transform, image), transform(image).as_subclass(torch.Tensor), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["v1", "float_resize", "v2", "normalization_first"])
def test_image_transform_recognizes_normalization(name):
    transform = ImageTransform(v1.Compose(PIPELINES[name]))
    np.testing.assert_allclose([transform.mean, transform.std], [MEAN, STD], atol=2e-6)


def test_image_transform_passes_tensor_to_v2_pipeline_without_to_image():
    transform, image = v2.Compose([v2.Resize((32, 32)), TO_FLOAT]), make_photo(0)
    torch.testing.assert_close(get_model_input(transform, image), transform(v1.PILToTensor()(image)))


def test_image_transform_runs_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    steps, image = [albumentations.Resize(32, 32), albumentations.Normalize(MEAN, STD)], make_photo(0)
    transform = albumentations.Compose([*steps, albumentations.ToTensorV2()])
    expected = transform(image=np.array(image))["image"]
    for pipeline in (transform, albumentations.Compose(steps)):
        torch.testing.assert_close(get_model_input(pipeline, image), expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match=r"random: HorizontalFlip has p=0.01"):
        ImageTransform(albumentations.Compose([albumentations.HorizontalFlip(p=0.01), *steps]))


def test_image_transform_without_normalization_takes_stated_one():
    image = make_photo(0)
    expected = v1.Compose(PIPELINES["v1"])(image)
    for steps in (CROP, PIPELINES["unnormalized"]):
        torch.testing.assert_close(get_model_input(v1.Compose(steps), image, mean=MEAN, std=STD), expected)


def test_image_transform_without_resize_takes_stated_size():
    image = make_photo(0, 32, 32)
    torch.testing.assert_close(get_model_input(v1.ToTensor(), image, image_size=32), v1.ToTensor()(image))


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([v1.RandomResizedCrop(32), v1.ToTensor()], {}, "is random"),
        ([*CROP, v2.RandomHorizontalFlip(0.001), v1.ToTensor()], {}, "RandomHorizontalFlip has p=0.001"),
        ([*CROP, lambda image: image.rotate(90 * (torch.rand(()).item() < 0.2))], {}, "is random"),
        ([v1.Resize(32), v1.ToTensor()], {}, "output size depends on the image"),
        ([v1.Resize(32), v1.ToTensor()], {"image_size": 32}, "maps an image of 150x110 pixels to 43x32"),
        ([v1.FiveCrop(32)], {}, "one image or tensor, not a tuple"),
        ([lambda image: 1 / 0], {}, "fails on an RGB image.*ZeroDivisionError"),
        (PIPELINES["v1"], {"image_size": 64}, "32x32 pixels, but image_size is 64x64"),
        (PIPELINES["v1"], {"mean": 0.5, "std": 0.5}, r"normalizes with mean=\[0.485, 0.456, 0.406\]"),
    ],
)
def test_predictor_rejects_unusable_transform(steps, options, message):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=message):
        get_model_input(v1.Compose(steps), make_photo(0), **options)


@pytest.mark.parametrize(("name", "is_self_contained"), [("v1", True), ("bgr", False)])
def test_export_stores_geometry_or_requires_transform(tmp_path, name, is_self_contained):
    transform, image = v1.Compose(PIPELINES[name]), make_photo(0)
    predictor = Predictor(timm.create_model("test_resnet", num_classes=3), "source", transform=transform)
    predictor.export(path := tmp_path / "model.safetensors")
    if not is_self_contained:
        with pytest.raises(InputError, match="Pass it as transform="):
            Predictor(path)
    reopened = Predictor(path, "source", transform=None if is_self_contained else transform)
    np.testing.assert_array_equal(
        *(instance.reader.create_frame(image.resize((70, 50))).pixels for instance in (predictor, reopened))
    )
    assert reopened(image.resize((70, 50))) == predictor(image.resize((70, 50)))
