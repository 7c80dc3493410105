"""Class prototypes (mean source features), and a contrastive loss between views."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.models.backbones.backbone import Backbone
from tta_methods.ops.losses import masked_mean


def build_projector(feature_width: int, width: int) -> nn.Sequential:
    """Return a two-layer projection head from `feature_width` to `width`."""
    return nn.Sequential(nn.Linear(feature_width, width), nn.ReLU(), nn.Linear(width, width))


@torch.no_grad()
def compute_class_means(model: Backbone, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Return `model`'s mean feature per class over the labeled `batches`, `(C, D)`; 0 for absent classes."""
    sums = model.mean.new_zeros(model.num_classes, model.head.in_features)
    counts = torch.zeros_like(sums[:, :1])
    for images, labels in batches:
        membership = F.one_hot(labels, len(counts)).T.float()
        sums += membership @ model(images, tokens=False).feature
        counts += membership.sum(1, keepdim=True)
    return sums / counts.clamp(min=1)


def find_nearest_prototypes(prototypes: Tensor, features: Tensor) -> Tensor:
    """Return the nonzero row of `prototypes`, `(C, D)`, nearest in angle to each of `features`, `(B, D)`."""
    similarities = F.normalize(features.detach()) @ F.normalize(prototypes).T
    return prototypes[similarities.masked_fill(~prototypes.any(1), -2).argmax(1)]


def contrastive_loss(projector: nn.Module, temperature: float, *views: Tensor) -> Tensor:
    """Return the InfoNCE loss in which the other views of a sample are its positives.

    Args:
        projector: The projection head.
        temperature: Divides the cosine similarities.
        *views: The features of each view, shape `(B, D)`.
    """
    embeddings = F.normalize(projector(torch.cat(views)))
    index = torch.arange(len(embeddings), device=embeddings.device)
    is_diagonal = index[:, None] == index
    sample_index = index % len(views[0])
    similarity = embeddings @ embeddings.T / temperature
    log_probabilities = similarity - similarity.masked_fill(is_diagonal, -torch.inf).logsumexp(
        1, keepdim=True
    )
    return -masked_mean(log_probabilities, (sample_index[:, None] == sample_index) & ~is_diagonal)
