"""Each sampled image is predicted as if the prior had been estimated without its label."""

import numpy as np
import torch
from torchvision.transforms.functional import to_tensor

from tests.helpers.images import make_image
from tta_methods import create, load_model
from tta_methods.diagnostics.leave_one_out import LeaveOneOutRunner
from tta_methods.engine.method_runner import MethodRunner

IMAGES = torch.stack([to_tensor(make_image(seed)) for seed in range(16)])


def test_leave_one_out_runner_equals_keel_with_the_prior_of_the_other_labels(balanced_checkpoint):
    model = load_model(balanced_checkpoint)
    labels, weights = {1: 0, 4: 0, 9: 3, 12: 5}, {1: 4.0, 4: 1.0, 9: 4.0, 12: 2.0}

    def create_runner(indices):
        counts = np.bincount([labels[i] for i in indices], [weights[i] for i in indices], 10)
        prior = len(indices) * counts / counts.sum() + 1 / 10
        keel = create("keel", model, precision="fp32", class_shares=prior.tolist(), lr=0, shrinkage=0)
        return MethodRunner(keel)

    def compute_logits(runner):
        return torch.cat([runner(batch) for batch in IMAGES.split(8)])

    full_prior_logits = compute_logits(create_runner(list(labels)))
    expected = full_prior_logits.clone()
    for index in (1, 9, 12):  # Image 4 has the weight 1.
        expected[index] = compute_logits(create_runner([i for i in labels if i != index]))[index]
    actual = compute_logits(LeaveOneOutRunner(create_runner(list(labels)), labels, weights))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert actual[9, 3] < full_prior_logits[9, 3]
