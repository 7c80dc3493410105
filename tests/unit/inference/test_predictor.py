import gc
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from tests.helpers.commands import read_prediction_rows, simulate_full_disk
from tests.helpers.images import make_image, make_noise, write_image
from tta_methods import InputError, Predictor, create, load_model
from tta_methods.cli import main
from tta_methods.contract import create_tiny_vit
from tta_methods.data.classes import CIFAR10
from tta_methods.runtime.budget import Budget

CPU_FP32 = {"precision": "fp32", "device": "cpu"}
IMAGES = [make_image(seed) for seed in range(48)]


def test_predictor_matches_the_model_for_every_image_type(balanced_checkpoint, tmp_path):
    image, predictor = make_image(0), Predictor(balanced_checkpoint, "source", **CPU_FP32)
    probabilities = load_model(balanced_checkpoint)(2 * to_tensor(image)[None] - 1).softmax(1)[0].detach()
    image.save(tmp_path / "a.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    image.rotate(90).save(tmp_path / "turned.png", exif=exif)
    inputs = [image, image.convert("RGBA"), np.asarray(image), pil_to_tensor(image), tmp_path / "a.png"]
    inputs += [
        str(tmp_path / "a.png"),
        (tmp_path / "a.png").read_bytes(),
        Image.open(tmp_path / "turned.png"),
    ]
    predictions = (
        [predictor(image_input) for image_input in inputs]
        + predictor(inputs)
        + predictor(np.stack([image] * 2))
    )
    predictions.append(
        Predictor(balanced_checkpoint, "source", bgr=True, **CPU_FP32)(np.asarray(image)[..., ::-1])
    )
    for prediction in predictions:
        assert (prediction.label, prediction.index) == (
            CIFAR10[probabilities.argmax()],
            probabilities.argmax(),
        )
        assert prediction.confidence == pytest.approx(float(probabilities.max()), abs=1e-5)
        assert prediction.probabilities == pytest.approx(probabilities.numpy(), abs=1e-5)
    assert all(
        prediction.label in CIFAR10
        for prediction in predictor([make_noise(0, 1, 700), make_noise(0, 900, 40, 1)])
    )
    assert predictor([]) == []


@pytest.mark.parametrize(
    "invalid_image",
    [None, np.zeros((4, 4, 3)), make_noise(0, 4, 4, 2), make_noise(0, 0, 4, 3), b"", "nowhere"],
)
def test_predictor_rejects_an_invalid_image_before_any_update(invalid_image, balanced_checkpoint):
    predictor = Predictor(balanced_checkpoint, **CPU_FP32)
    with pytest.raises(InputError, match=r"An image must be|Cannot read the image"):
        predictor([*IMAGES[:9], invalid_image])
    assert predictor.status().images == 0


def test_predictor_accepts_a_module_without_modifying_it():
    module = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    with pytest.raises(InputError, match="Pass image_size, mean and std"):
        Predictor(module)
    assert Predictor(module, image_size=8, mean=0, std=1, classes=["a", "b"])(IMAGES[0]).label in "ab"
    vit = create_tiny_vit()
    assert Predictor(vit, classes=CIFAR10)(make_image(0, 50)).label in CIFAR10
    assert not hasattr(module, "tta_metadata") and not hasattr(vit, "tta_metadata")
    with pytest.raises(InputError, match="Did you mean 'class_shares'"):
        Predictor(vit, class_share="balanced")


def test_predictor_accumulates_single_images_into_update_batches(balanced_checkpoint):
    predictor = Predictor(balanced_checkpoint, "tent", guard=False, lr=0.1, **CPU_FP32)
    method = create("tent", load_model(balanced_checkpoint), lr=0.1, **CPU_FP32)
    expected = torch.cat([method(batch) for batch in torch.stack([*map(to_tensor, IMAGES)]).split(8)])
    confidences = [predictor(image).confidence for image in IMAGES]
    assert confidences == pytest.approx(expected.softmax(1).amax(1).tolist(), abs=1e-4)


def test_predictor_shares_predictions_and_state_with_adapt(balanced_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"class_shares": "balanced", "precision": "fp32"}
    expected = Predictor(balanced_checkpoint, **options)(IMAGES)
    for index in range(16):
        write_image(Path(f"in/{index}.png"), index)
    command = f"adapt in --model {balanced_checkpoint} --state s --class-shares balanced"
    command += " PRECISION fp32 TEST.NUM_WORKERS 0"
    assert main(command.split()) == 0
    with Predictor(balanced_checkpoint, state="s", **options) as predictor:
        assert predictor(IMAGES[16:32]) == expected[16:32]
    assert Predictor(balanced_checkpoint, state="s", **options)(IMAGES[32:]) == expected[32:]
    assert main(command.split()) == 0
    assert [row["class"] for row in read_prediction_rows()] == [
        prediction.label for prediction in expected[:16]
    ]
    saved = Path("s").read_bytes()
    with simulate_full_disk(1000), pytest.raises(OSError, match="Cannot write"):
        Predictor(balanced_checkpoint, state="s", **options).save()
    assert Path("s").read_bytes() == saved


def test_predictor_supports_concurrent_calls_and_saves(balanced_checkpoint, tmp_path):
    threaded, sequential = (
        Predictor(balanced_checkpoint, class_shares="balanced", batch_size=1, **CPU_FP32) for _ in range(2)
    )
    jobs = [lambda: threaded(IMAGES[0])] * 7 + [lambda: threaded.save(tmp_path / "s")]
    with ThreadPoolExecutor(4) as pool:
        predictions = [prediction for prediction in pool.map(lambda job: job(), jobs * 4) if prediction]
    assert sorted(prediction.confidence for prediction in predictions) == sorted(
        sequential(IMAGES[0]).confidence for _ in range(28)
    )


def test_status_reports_paused_adaptation_with_constant_memory(balanced_checkpoint):
    predictor, counts = Predictor(balanced_checkpoint, **CPU_FP32), []
    for _ in range(3):
        prediction = [predictor(IMAGES[0]) for _ in range(30)][-1]
        gc.collect()
        counts.append(len(gc.get_objects()))
    status = predictor.status()
    assert (status.images, status.images_from_source, status.filling_class) == (90, 90, prediction.label)
    assert "paused adaptation" in str(status)
    assert f"dominant class {prediction.label!r}, 100%" in str(status)
    assert counts[2] - counts[1] < 30


def test_predictor_returns_a_label_map_at_the_input_size(checkpoints):
    prediction = Predictor(checkpoints["label_maps"])(make_noise(0, 50, 70, 3))
    assert (
        prediction.label_map.shape == (50, 70)
        and prediction.index == np.bincount(prediction.label_map.ravel()).argmax()
    )


def test_fast_decoding_approximates_exact_decoding(balanced_checkpoint):
    make_image(0, 1000).save(file := io.BytesIO(), "JPEG")
    quick, exact = (Predictor(balanced_checkpoint, "source", quick=quick).reader for quick in (True, False))
    assert quick.read_image(file.getvalue()).size == (125, 125)
    first, second = (
        reader.create_frame(reader.read_image(file.getvalue())).pixels for reader in (quick, exact)
    )
    assert np.abs(first.astype(int) - second).mean() < 5  # the crop may move by part of a pixel


@pytest.mark.parametrize(
    ("passes_per_image", "updates"), [(0.5, 1), (1, 1), (2, 250), (3, 500), (5, 1000), (9, 1000)]
)
def test_budget_limits_the_update_count(passes_per_image, updates):
    budget, update_count = Budget(passes_per_image), 0
    for _ in range(1000):
        update_count += budget.allows_update
        budget.spend(8, 8 * (5 if budget.allows_update else 1))
    assert update_count == updates


def test_frame_rate_skips_updates_but_no_predictions(balanced_checkpoint):
    over_budget = Predictor(balanced_checkpoint, frame_rate=1e9)
    assert (
        len(over_budget(IMAGES)) == 48
        and (status := over_budget.status()).update_count == 1
        and status.images_not_learnt == 40
    )
    within_budget = Predictor(balanced_checkpoint, frame_rate=1e-3)
    assert len(within_budget(IMAGES)) == 48 and within_budget.status().images_not_learnt == 0
