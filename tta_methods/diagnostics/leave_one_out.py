"""Leave-one-out predictions of Keel with the labels' prior, so that no label informs its own prediction."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tta_methods.diagnostics.candidates import compute_smoothed_prior
from tta_methods.engine.method_runner import MethodRunner
from tta_methods.fallback.wrapper import unwrap_method
from tta_methods.methods.keel import Keel
from tta_methods.ops.logit_centering import LogitCentering


class LeaveOneOutRunner:
    """Runs Keel, and centers each sampled image's logits with the prior from the other labels.

    The running means of logit centering do not depend on the prior, so this needs no further pass.
    Self-training still follows the prior from all labels. An image of weight 1 represents no unlabeled
    image, so its prediction is left as `adapt` would make it.

    Args:
        runner: Runs Keel with the prior from all of `labels`.
        labels: By index in the stream, the class of each sampled image that has one.
        weights: By index in the stream, the inverse sampling probability of at least those images.
    """

    def __init__(self, runner: MethodRunner, labels: Mapping[int, int], weights: Mapping[int, float]) -> None:
        keel = unwrap_method(runner.method)
        assert isinstance(keel, Keel)
        self._runner, self._keel = runner, keel
        self._labels, self._weights = labels, weights
        self._class_counts = np.bincount(
            list(labels.values()), [weights[index] for index in labels], keel.model.num_classes
        )
        statistics = keel.get_source_statistics()
        self._class_logit_means = statistics.class_logit_means if statistics else None

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, the next batch of the stream."""
        start = self._runner.image_count
        logits = self._runner(images)
        if self._runner.used_source_model:
            return logits
        for row, index in enumerate(range(start, start + len(images))):
            if index in self._labels and self._weights[index] > 1:
                logits[row] += self._keel.compute_logit_correction() - self._compute_correction(index)
        return logits

    def reset(self) -> None:
        """Reset Keel."""
        self._runner.reset()

    def _compute_correction(self, omitted_index: int) -> Tensor:
        keel, counts = self._keel, self._class_counts.copy()
        counts[self._labels[omitted_index]] -= self._weights[omitted_index]
        prior = torch.from_numpy(compute_smoothed_prior(counts, len(self._labels) - 1)).float()
        means = None if self._class_logit_means is None else self._class_logit_means.cpu()
        centering = LogitCentering(prior, means, keel.settings.shrinkage).to(keel.runtime.device)
        centering.load_state_dict(keel.logit_centering.state_dict())
        enabled = keel.imbalance_gate.is_open & keel.settings.centring
        return centering.compute_correction(enabled, keel.alignment.may_be_shifted)
