"""The source fallback around methods with scripted faults. The model reads the class from the image."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tta_methods
from tta_methods import contract, create, guard
from tta_methods.fallback.collapse import compute_collapse_metrics

CLASSES = 10


class ScriptedMethod(tta_methods.TTAMethod):
    """Like Source for its first `healthy` batches since a reset, and then `fault`."""

    name = "scripted"

    def setup(self):
        self.register_buffer("age", torch.zeros(()))

    def step(self, images):
        self.age += 1
        logits = self.model.logits(images)
        return logits if self.age <= self.healthy else self.fault(logits, images)


def create_wrapped_method(fault, healthy=0, **limits):
    model = nn.Sequential(nn.Flatten(), nn.Linear(2 * CLASSES, CLASSES, bias=False))
    model[1].weight.data = 4 * torch.eye(CLASSES, 2 * CLASSES)
    method = ScriptedMethod(
        create("source", model, mean=0, std=1, device="cpu").model, tta_methods.Settings(), 1
    )
    method.fault, method.healthy = fault, healthy
    return guard(method, model, **limits)


def make_batches(labels, source_classes):
    """The first row of an image is the source's prediction, and the second is the label."""
    return torch.stack([torch.eye(CLASSES)[source_classes], torch.eye(CLASSES)[labels]], 1)[:, None].split(8)


def make_random_labels(count, seed=0):
    return torch.randint(CLASSES, (count,), generator=torch.Generator().manual_seed(seed))


def find_errors(method, labels, source_classes):
    return torch.cat([method(images).argmax(1) for images in make_batches(labels, source_classes)]) != labels


def predict_constant(logits, _):
    return logits.new_tensor([9.0] + [0] * 9).expand_as(logits)


def predict_low_confidence(logits, _):
    return 1.01 * logits.roll(1, 1) + logits.roll(2, 1) + logits.roll(3, 1)


def predict_label(_, images):
    return 4 * images[:, 0, 1]


@pytest.mark.parametrize(
    "fault", [predict_constant, predict_low_confidence, lambda logits, _: logits * torch.nan]
)
def test_fallback_masks_recurring_collapse_and_logs_once(fault, caplog):
    method, labels = create_wrapped_method(fault, healthy=20), make_random_labels(1600)
    wrong = find_errors(method, labels, labels)
    assert (
        wrong[:256].sum() <= 56 + 32 and not wrong[256:].any()
    )  # until the next audit, plus the minimum window
    assert method.fallbacks == 1 and method.is_falling_back and method.images_from_source > 1300
    assert caplog.text.count("collapsed at image") == 1


def test_fallback_detects_lag_on_sorted_stream():
    def predict_with_lag(logits, _):
        return torch.where(torch.arange(len(logits))[:, None] < 2, logits.roll(-1, 1), logits)

    method, labels = (
        create_wrapped_method(predict_with_lag, healthy=10),
        make_random_labels(2000).sort().values,
    )
    assert find_errors(method, labels, labels).sum() <= 4 and method.fallbacks == 1


def test_fallback_ends_after_cooldown(caplog):
    method, labels = create_wrapped_method(predict_constant), make_random_labels(400)
    find_errors(method, labels[:40], labels[:40])
    assert method.is_falling_back
    method.method.fault = predict_label
    wrong = find_errors(method, labels, (labels + 1) % CLASSES)
    assert wrong[:240].all() and not wrong[256:].any()
    assert (method.fallbacks, method.is_falling_back) == (1, False) and "resumes predicting" in caplog.text


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["one class", "sorted", "the source has collapsed"])
def test_fallback_ignores_correct_method(kind, seed):
    labels = {
        "one class": torch.full((800,), 3),
        "sorted": make_random_labels(800, seed).sort().values,
    }.get(kind, make_random_labels(800, seed))
    mistaken = torch.rand(800, generator=torch.Generator().manual_seed(seed)) < 0.12
    source_classes = (
        torch.zeros_like(labels)
        if "collapsed" in kind
        else torch.where(mistaken, make_random_labels(800, seed + 9), labels)
    )
    method = create_wrapped_method(predict_label)
    assert not find_errors(method, labels, source_classes).any() and method.fallbacks == 0


def test_fallback_state_preserves_cooldown():
    first, second, labels = (
        create_wrapped_method(predict_constant, 10),
        create_wrapped_method(predict_constant, 10),
        make_random_labels(800),
    )
    find_errors(first, labels[:200], labels[:200])
    torch.save(first.copy_state(), file := io.BytesIO())
    second.load_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert second.is_falling_back
    assert torch.equal(find_errors(first, labels, labels), find_errors(second, labels, labels))
    assert first.copy_state()["guard"] == second.copy_state()["guard"]


def test_fallback_satisfies_contract(model):
    contract.run_checks(lambda: guard(create("midea", model, lr=0.01, device="cpu"), model))


def test_fallback_matches_method_before_alarm(model):
    wrapped, unwrapped = guard(create("tent", model), model), create("tent", model)
    for images in contract.make_random_batches(*[8] * 6):
        assert_close(wrapped(images), unwrapped(images), rtol=0, atol=0)
    with pytest.raises(tta_methods.InputError, match="Did you mean 'window'"):
        guard(unwrapped, model, windw=100)


@pytest.mark.parametrize("scale", [1e-3, 0.1, 50])
def test_collapse_metrics_ignore_logit_scale(scale):
    labels, metrics = make_random_labels(400), []
    for factor in (1, scale):
        method = create_wrapped_method(
            lambda logits, images, factor=factor: factor * predict_label(logits, images)
        )
        assert not find_errors(method, labels, (labels + 1) % CLASSES).any()
        metrics.append(compute_collapse_metrics(method.policy.records))
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-4)


@pytest.mark.parametrize("size", [1, 8, 16, 64, 100])
def test_fallback_audits_only_a_sample(size):
    method, labels, audit_sizes = create_wrapped_method(predict_label), make_random_labels(1024), []
    method.source.register_forward_pre_hook(lambda _, inputs: audit_sizes.append(len(inputs[0])))
    for images in torch.cat(make_batches(labels, labels)).split(size):
        method(images)
    assert 128 <= sum(audit_sizes) <= 64 + 128 and min(audit_sizes) >= min(size, 8)


@pytest.mark.parametrize(("class_prior", "fallbacks"), [(None, 1), (torch.full((CLASSES,), 0.1), 0)])
def test_majority_class_drop_is_allowed_toward_class_prior(class_prior, fallbacks):
    def predict_partly_correct(logits, images):
        return torch.where(torch.arange(len(logits))[:, None] < 3, predict_label(logits, images), logits)

    method, labels = create_wrapped_method(predict_partly_correct), make_random_labels(800)
    method.method.class_shares = class_prior
    find_errors(method, labels, torch.zeros_like(labels))
    assert method.fallbacks == fallbacks


def test_fallback_detects_collapse_despite_class_prior():
    method, labels = create_wrapped_method(predict_constant), make_random_labels(200)
    method.method.class_shares = torch.full((CLASSES,), 0.1)
    assert find_errors(method, labels, labels).sum() <= 32 and method.fallbacks == 1


@pytest.mark.parametrize(
    ("old_name", "new_name"),
    [
        ("variety", "min_diversity_ratio"),
        ("erosion", "max_majority_class_drop"),
        ("probation", "cooldown_images"),
    ],
)
def test_guard_reports_new_name_of_renamed_setting(old_name, new_name, model):
    with pytest.raises(tta_methods.InputError, match=new_name):
        guard(create("source", model), model, **{old_name: 1})
