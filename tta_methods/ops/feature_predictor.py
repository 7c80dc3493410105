"""The trainable linear map that SPA and ZeroSiam place before the frozen head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.models.backbones.backbone import Backbone


class FeaturePredictor(nn.Module):
    """A square matrix P without a bias, initially the identity.

    Args:
        model: The model whose head's input P maps.
    """

    def __init__(self, model: Backbone) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(model.head.weight.shape[1]))

    def forward(self, model: Backbone, features: Tensor) -> Tensor:
        """Return the logits of `model`'s head for P z, where z are the `features`, shape `(B, width)`."""
        return model.classify_features(F.linear(features, self.weight))
