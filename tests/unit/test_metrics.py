import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, recall_score
from torchmetrics.functional.classification import multiclass_recall

from tta_methods.metrics import compute_balanced_error, compute_class_errors, convert_confusion_to_samples
from tta_methods.tasks.segmentation_scores import update_confusion_matrix


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_balanced_error_matches_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 3], 300, p=[0.8, 0.15, 0.05])
    predictions = np.where(rng.random(300) < 0.5, labels, rng.integers(-1, 5, 300))
    weights = rng.integers(1, 9, 300)
    expected = 100 * (1 - balanced_accuracy_score(labels, predictions, sample_weight=weights))
    assert compute_balanced_error(predictions, labels, weights) == pytest.approx(expected)
    recalls = recall_score(labels, predictions, labels=[0, 1, 3], average=None, sample_weight=weights)
    first, second, fourth = 100 * (1 - recalls)
    assert compute_class_errors(predictions, labels, weights, 5) == pytest.approx(
        [first, second, None, fourth, None]
    )


def test_class_errors_of_confusion_matrix_match_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, 20, 30, generator=generator)
    labels = torch.randint(-1, 4, (20, 30), generator=generator)
    confusion = torch.zeros(4, 5, dtype=torch.long)
    update_confusion_matrix(confusion, logits, labels)
    expected = 100 * (1 - multiclass_recall(logits.argmax(0), labels, 4, average=None, ignore_index=-1))
    samples = convert_confusion_to_samples(confusion.numpy(), unscored=[3])
    assert compute_class_errors(*samples, 4) == pytest.approx([*expected[:3].tolist(), None])
    assert compute_balanced_error(*samples) == pytest.approx(expected[:3].mean().item())


def test_convert_confusion_to_samples_marks_non_finite_predictions():
    samples = convert_confusion_to_samples(np.array([[3, 0, 1], [0, 0, 0]]))
    assert [array.tolist() for array in samples] == [[0, -1], [0, 0], [3, 1]]
