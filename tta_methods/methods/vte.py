"""VTE: an ensemble of an image's most confident views."""

import torch
from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.ops.confident_views import ViewSettings, compute_ranked_logits
from tta_methods.registry import register


@register("vte")
class VTE(TTAMethod):
    """Classifies the mean feature of the views with the lowest entropy. It learns nothing."""

    citation = Citation(
        "Döbler et al.",
        "A Lost Opportunity for Vision-Language Models: A Comparative Study of Online Test-Time Adaptation "
        "for Vision-Language Models",
        "ECCV Workshops",
        "2024",
    )
    settings_class = ViewSettings
    cost = "64 F"
    writes_only_through_ops = True
    branches_on_host = True
    takes_single_images = True
    settings: ViewSettings

    def step(self, images: Tensor) -> Tensor:
        return torch.stack([self.ensemble_views(image) for image in images])

    def ensemble_views(self, image: Tensor) -> Tensor:
        """Return the logits of `image`, shape `(C, H, W)`."""
        logits = compute_ranked_logits(self.model, image, self.generator, self.settings.views)
        # The head is linear, so the mean of the logits is the logits of the mean feature.
        return logits[: self.settings.confident_view_count].mean(0)
