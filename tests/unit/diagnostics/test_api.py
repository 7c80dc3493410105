"""`check_adaptation`, and the candidates that a labeled reference adds."""

import json
from pathlib import Path

import pytest
import torch
from torchvision import transforms
from torchvision.transforms.functional import to_tensor

from tests.helpers.images import make_image, write_image
from tta_methods import InputError, Predictor, SourceStatistics, check_adaptation, load_model
from tta_methods.cli import main
from tta_methods.data.classes import CIFAR10

pytestmark = pytest.mark.usefixtures("skip_rendering")
OPTIONS = {"num_workers": 0, "precision": "fp32", "batch_size": 16}


@pytest.fixture(autouse=True)
def create_inputs(balanced_checkpoint, tmp_path, monkeypatch):
    """An imbalanced reference that the model classifies correctly, and a stream of which it knows nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tta_methods.diagnostics.check_page._plot_charts", lambda *_: ())  # for speed
    monkeypatch.setattr("tta_methods.diagnostics.adaptation_check.detect_drift", lambda *_: [])
    images = torch.stack([to_tensor(make_image(seed)) for seed in range(100, 148)])
    with torch.no_grad():
        labels = load_model(balanced_checkpoint)(2 * images - 1).argmax(1).tolist()
    for seed, label in enumerate(labels, 100):
        write_image(Path("train", CIFAR10[label], f"{seed}.png"), seed)
    for seed in range(48):
        write_image(Path("camera", f"{seed}.png"), seed)
    rows = [f"{seed}.png,{CIFAR10[max(0, seed % 10 - 6)]}\n" for seed in range(48)]
    Path("labels.csv").write_text("image,class\n" + "".join(rows))


def test_check_adaptation_tries_priors_and_says_to_retrain(balanced_checkpoint, steps, monkeypatch):
    options = {"reference": "train", "val": "train", "labels": "labels.csv", "methods": ["keel"], **OPTIONS}
    report = check_adaptation(balanced_checkpoint, "camera", **options)
    record = report.record
    assert record == json.loads(Path("check/check.json").read_text())
    priors = [candidate["class_shares"] for candidate in record["candidates"]]
    assert priors[:3] == [None, "balanced", "training"] and float(priors[3].split(",")[0]) > 70
    assert (record["metric"], report.needs_retraining) == ("balanced_accuracy", True)
    assert record["reference_scores"]["accuracy"]["estimate"] == 100
    assert record["majority_scores"]["accuracy"]["estimate"] == pytest.approx(100 * 35 / 48)
    for text in (str(report), report.page):
        assert "Adapting is not enough: retrain" in text and "(majority class)" in text and "Recall" in text

    step_count = steps.count
    monkeypatch.setattr("tta_methods.diagnostics.adaptation_check.load_deployment_model", None)
    repeated = check_adaptation(balanced_checkpoint, "camera", metric="accuracy", **options)
    assert steps.count == step_count and repeated.record["metric"] == "accuracy"

    predictor = Predictor(balanced_checkpoint, **repeated.predictor_options, precision="fp32", batch_size=16)
    predictions = predictor([f"camera/{seed}.png" for seed in range(48)])
    correct_count = sum(p.index == max(0, seed % 10 - 6) for seed, p in enumerate(predictions))
    best_accuracy = max(row["scores"]["accuracy"]["estimate"] for row in record["candidates"])
    assert 100 * correct_count / 48 == pytest.approx(best_accuracy)


def test_check_writes_statistics_and_lists_the_methods_that_they_allow(balanced_checkpoint, capsys):
    for path in sorted(Path("camera").iterdir())[2:]:
        path.unlink()
    command = ["check", "camera", "--model", str(balanced_checkpoint), "--reference", "train"]
    assert main([*command, "TEST.NUM_WORKERS", "0"]) == 0
    record = json.loads(Path("check/check.json").read_text())
    methods = {row["method"] for row in record["candidates"] + record["skipped_candidates"]}
    assert (
        methods >= {"keel", "neo", "adma", "input_alignment", "pea", "foa", "dpcore"}
        and "Source data" in capsys.readouterr().out
    )
    assert SourceStatistics.load("check/source_statistics.safetensors").image_count == 48


def test_check_adaptation_recomputes_after_a_module_changes(balanced_checkpoint, steps):
    module = load_model(balanced_checkpoint)

    def count_steps(**options):
        previous_count = steps.count
        check_adaptation(module, "camera", methods="keel", **OPTIONS, **options)
        return steps.count - previous_count

    assert [count_steps(), count_steps()] == [6, 0]
    module.head.register_forward_hook(lambda _, inputs, output: -output)
    assert count_steps() == 6
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    assert count_steps(transform=transform) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [({"metric": "f1"}, "metric"), ({"batchsize": 4}, "batch_size"), ({"val": "camera"}, "class")],
)
def test_check_adaptation_names_an_invalid_argument(options, message, balanced_checkpoint, steps):
    with pytest.raises(InputError, match=message):
        check_adaptation(balanced_checkpoint, "camera", **options)
    assert steps.count == 0
