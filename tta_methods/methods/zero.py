"""ZERO: a majority vote of an image's most confident views."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.confident_views import SelectionFraction, ViewSettings, compute_ranked_logits
from tta_methods.registry import register
from tta_methods.settings import setting

MIN_VOTE_COUNT = 1e-3  # keeps the logit of a class without votes finite


@dataclass(frozen=True, kw_only=True)
class ZeroSettings(ViewSettings):
    """Settings of `Zero`."""

    selection_p: SelectionFraction = setting(0.3, "")


@register("zero")
class Zero(TTAMethod):
    """Returns the logarithm of the vote counts of the views with the lowest entropy. It learns nothing."""

    citation = Citation(
        "Farina et al.",
        "Frustratingly Easy Test-Time Adaptation of Vision-Language Models",
        "NeurIPS",
        "2024",
    )
    settings_class = ZeroSettings
    cost = "64 F"
    writes_only_through_ops = True
    branches_on_host = True
    takes_single_images = True
    settings: ZeroSettings

    def step(self, images: Tensor) -> Tensor:
        return torch.stack([self.count_votes(image) for image in images]).clamp(min=MIN_VOTE_COUNT).log()

    def count_votes(self, image: Tensor) -> Tensor:
        """Return the votes for each class of `image`, shape `(C, H, W)`."""
        logits = compute_ranked_logits(self.model, image, self.generator, self.settings.views)
        predictions = F.one_hot(logits.argmax(1), logits.shape[1]).float()
        confident, remaining = predictions.tensor_split([self.settings.confident_view_count])
        votes = confident.sum(0)
        has_max_votes = votes == votes.max()
        # A tie goes to the most confident remaining view that predicts one of the tied classes.
        tie_breakers = remaining * has_max_votes * (has_max_votes.sum() > 1)
        is_first = tie_breakers.sum(1, keepdim=True).cumsum(0) == 1
        return votes + (tie_breakers * is_first).sum(0)
