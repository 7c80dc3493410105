import numpy as np
import pytest

from tta_methods.diagnostics.gain_estimation import compute_z_score, estimate_gain, select_candidate


def estimate_gains(predictions, labels):
    z_score = compute_z_score(len(predictions) - 1, 1)
    return [estimate_gain(candidate, predictions[0], labels, z_score) for candidate in predictions[1:]]


def make_predictions(accuracies, generator, images=1000, classes=7):
    """Source comes first. Each other candidate copies a fraction of its predictions."""
    labels = generator.integers(classes, size=images)
    wrong = (labels + generator.integers(1, classes, (len(accuracies), images))) % classes
    predictions = np.where(generator.random(wrong.shape) < np.array(accuracies)[:, None], labels, wrong)
    copies_source = generator.random(wrong.shape) < np.linspace(0, 0.8, len(accuracies))[:, None]
    return np.where(copies_source, predictions[0], predictions)[..., None], labels


def sample_gains(predictions, labels, generator, count):
    disagreement_indices = np.flatnonzero((predictions != predictions[0]).any((0, 2)))
    for _ in range(count):
        yield estimate_gains(
            predictions, {i: labels[i] for i in generator.choice(disagreement_indices, 30, replace=False)}
        )


@pytest.mark.parametrize("accuracies", [(0.3, 0.8, 0.5, 0.3, 0.1), (0.6,) * 5, (0.97, 0.5, 0.95)])
def test_estimate_gain_covers_the_best_candidate_without_bias(accuracies):
    generator = np.random.default_rng(0)
    predictions, labels = make_predictions(accuracies, generator)
    accuracy = 100 * (predictions[..., 0] == labels).mean(1)
    true_gain, covered, estimates = accuracy[1:] - accuracy[0], [], []
    for gains in sample_gains(predictions, labels, generator, 200):
        best = np.argmax([gain.estimate or 0 for gain in gains])
        covered.append(gains[best].low <= true_gain[best] <= gains[best].high)
        estimates.append([np.nan if gain.estimate is None else gain.estimate for gain in gains])
    assert np.mean(covered) >= 0.92
    assert np.nanmean(estimates, 0) == pytest.approx(true_gain, abs=1.5)


def test_select_candidate_bounds_false_positives():
    generator = np.random.default_rng(1)
    predictions, labels = make_predictions((0.6,) * 5, generator, 20_000)
    verdicts = [select_candidate(gains)[0] for gains in sample_gains(predictions, labels, generator, 200)]
    assert verdicts.count("helps") <= 10


def test_estimate_gain_gives_the_paired_interval_with_all_labels():
    predictions, labels = make_predictions((0.5, 0.7), np.random.default_rng(2))
    (gain,) = estimate_gains(predictions, dict(enumerate(labels)))
    differences = 100 * np.diff((predictions[..., 0] == labels).astype(int), axis=0)
    margin = 1.96 * differences.std() / differences.size**0.5
    assert gain.estimate == pytest.approx(differences.mean())
    assert [gain.low, gain.high] == pytest.approx([gain.estimate - margin, gain.estimate + margin], abs=0.1)


def test_estimate_gain_supports_label_maps():
    generator = np.random.default_rng(3)
    predictions, labels = make_predictions((0.5, 0.8), generator, 100 * 576)
    predictions, labels = predictions.reshape(2, 100, 576), labels.reshape(100, 576)
    (gain,) = estimate_gains(predictions, dict(enumerate(labels[:10])))
    true_gain = 100 * np.diff((predictions == labels).mean((1, 2))).item()
    assert 0 < gain.low < true_gain < gain.high and gain.estimate == pytest.approx(true_gain, abs=1)


def test_select_candidate_bounds_the_loss_without_labels():
    predictions = np.zeros((3, 1000, 1), int)
    assert select_candidate(estimate_gains(predictions, {})) == ("no_gain", 0)
    predictions[2, :500], predictions[1, :15] = 1, 1
    assert select_candidate(estimate_gains(predictions, {})) == ("unclear", 1)
    predictions[1, :25] = 1
    assert select_candidate(estimate_gains(predictions, {})) == ("unclear", 0)
