"""A task with a known solution, on which a camera shift causes errors that alignment can remove."""

import torch
from torch import nn

from tests.helpers.equations import FP32_CPU
from tta_methods import create
from tta_methods.ops.statistics_accumulator import SourceStatisticsAccumulator

CLASS_COUNT, SIDE = 10, 16
UNNORMALIZED = {"mean": 0, "std": 1, **FP32_CPU}
PATTERNS = torch.randn(CLASS_COUNT, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
PATTERNS -= PATTERNS.mean((2, 3), keepdim=True)


def draw_labels(count, seed=0):
    return torch.randint(CLASS_COUNT, (count,), generator=torch.Generator().manual_seed(seed))


def draw_images(labels, seed=0):
    noise = torch.randn(len(labels), 3, SIDE, SIDE, generator=torch.Generator().manual_seed(1000 + seed))
    return (0.5 + 0.02 * PATTERNS[labels] + 0.1 * noise).clamp(0, 1)


def reduce_contrast(images, factor=0.1):
    return 0.3 + factor * (images - 0.5)


def create_pattern_classifier(has_batch_norm=False):
    """Correlate with each class's pattern. A bias makes it predict class 0 for images of low contrast."""
    correlation, head = (
        nn.Linear(PATTERNS[0].numel(), CLASS_COUNT, bias=False),
        nn.Linear(CLASS_COUNT, CLASS_COUNT),
    )
    correlation.weight.data = PATTERNS.flatten(1) / (0.02 * PATTERNS[0].numel())
    head.weight.data, head.bias.data = 8 * torch.eye(CLASS_COUNT), 1.5 * torch.eye(CLASS_COUNT)[0]
    norm = nn.BatchNorm2d(3)
    norm.running_mean.fill_(0.5), norm.running_var.fill_(0.01), norm.weight.data.fill_(0.1)
    return nn.Sequential(norm if has_batch_norm else nn.Identity(), nn.Flatten(), correlation, head).eval()


def compute_statistics(model, images, labels=None, batch_size=32, **options):
    accumulator = SourceStatisticsAccumulator(create("source", model, **options or UNNORMALIZED).model)
    for indices in torch.arange(len(images)).split(batch_size):
        accumulator.update(images[indices], None if labels is None else labels[indices])
    return accumulator.compute()


def compute_pattern_statistics(model):
    labels = draw_labels(400, seed=99)
    return compute_statistics(model, draw_images(labels, seed=99), labels)


def compute_error(method, images, labels, batch_size=8):
    logits = torch.cat([method(batch) for batch in images.split(batch_size)])
    return float((logits.argmax(1) != labels).float().mean())
