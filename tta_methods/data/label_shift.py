"""Simulate label shift: resample and reorder a labeled stream by class."""

from typing import Literal

import numpy as np

LabelShift = Literal[
    "as_given", "shuffled", "sorted", "runs", "long_tail", "two_classes", "one_class", "varied_then_one"
]  # fmt: skip
BURST_LENGTH = 8  # consecutive images of one class, under "runs"
IMBALANCE_RATIO = 20  # of the most frequent class to the least frequent, under "long_tail"


def apply_label_shift(label_shift: LabelShift, labels: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Select and order samples according to a type of label shift.

    Args:
        label_shift: The type of label shift.
        labels: The class of each sample, shape `(num_samples,)`.
        max_count: The maximum number of samples to select.
        seed: The random seed. One seed ranks the classes identically in every domain.

    Returns:
        Distinct indices into `labels`, in stream order.
    """
    classes, class_counts = np.unique(labels, return_counts=True)
    generator = np.random.default_rng(seed)
    class_order = generator.permutation(len(classes))
    is_rare = class_counts[class_order] < class_counts.mean() / 2
    class_order = class_order[np.argsort(is_rare, kind="stable")]
    order = generator.permutation(len(labels))
    class_ranks = class_order.argsort()[np.searchsorted(classes, labels)]

    def group_by_class(indices: np.ndarray) -> list[np.ndarray]:
        return [indices[class_ranks[indices] == rank] for rank in range(len(classes))]

    match label_shift:
        case "long_tail":
            groups = list(
                zip(group_by_class(order), IMBALANCE_RATIO ** -np.linspace(0, 1, len(classes)), strict=True)
            )
            head_count = min(len(indices) / weight for indices, weight in groups)
            selected = [indices[: max(1, round(head_count * weight))] for indices, weight in groups]
            return generator.permutation(np.concatenate(selected))[:max_count]
        case "two_classes" | "one_class":
            class_count = 2 if label_shift == "two_classes" else 1
            return order[class_ranks[order] < class_count][:max_count]
        case "varied_then_one":
            first_class = group_by_class(order)[0]
            half_count = min(max_count // 2, len(first_class) * len(classes) // (len(classes) + 1))
            varied = order[: max(1, half_count)]
            return np.concatenate([varied, first_class[~np.isin(first_class, varied)][:half_count]])
        case "shuffled":
            return order[:max_count]
        case "sorted":
            return np.concatenate(group_by_class(order[:max_count]))
    bursts = [
        indices[start : start + BURST_LENGTH]
        for indices in group_by_class(order[:max_count])
        for start in range(0, len(indices), BURST_LENGTH)
    ]
    return np.concatenate([bursts[index] for index in generator.permutation(len(bursts))])
