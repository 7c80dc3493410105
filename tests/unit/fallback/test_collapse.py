import pytest
import torch

from tta_methods.fallback.collapse import GuardSettings, compute_collapse_metrics, detect_collapse
from tta_methods.fallback.policy import FallbackPolicy, FallbackState

UNIFORM = torch.arange(32) % 4
CONSTANT = torch.zeros(32)


def make_records(method_classes, source_classes, method_confidence=0.9):
    confidences = torch.ones(len(method_classes))
    return torch.stack(
        [method_classes, method_confidence * confidences, source_classes, 0.9 * confidences], 1
    )


def test_collapse_metrics_match_definitions():
    metrics = compute_collapse_metrics(make_records(CONSTANT, UNIFORM, method_confidence=0.45))
    assert metrics == pytest.approx((3 / 4, 1 / 4, 1 / 2, 0))


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (make_records(CONSTANT, UNIFORM), "25% as many classes"),
        (make_records(UNIFORM.roll(1), UNIFORM, method_confidence=0.3), "33% of its confidence"),
        (make_records((UNIFORM == 0).float(), CONSTANT), "25% of recent images from the majority class"),
    ],
)
def test_detect_collapse_reports_cause(records, cause):
    assert cause in detect_collapse(records, GuardSettings())


@pytest.mark.parametrize(
    "records", [make_records(UNIFORM.roll(1), UNIFORM), make_records(CONSTANT, CONSTANT)]
)
def test_detect_collapse_ignores_disagreement_or_low_diversity_alone(records):
    assert detect_collapse(records, GuardSettings()) is None


def test_policy_doubles_cooldown_up_to_limit():
    policy = FallbackPolicy(GuardSettings(cooldown_images=10), is_segmentation=False)
    assert policy.state is FallbackState.MONITORING
    cooldowns = []
    for _ in range(6):
        policy.start_cooldown(batch_size=8)
        cooldowns.append(policy.cooldown_images)
    assert cooldowns == [10, 20, 40, 80, 160, 160]
    assert (policy.state, policy.fallbacks) == (FallbackState.COOLDOWN, 1)
