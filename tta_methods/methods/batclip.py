"""BATCLIP: adaptation of the layer norms of both towers of CLIP."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.models.backbones.backbone import capture_outputs, is_norm
from tta_methods.ops.losses import entropy, masked_mean
from tta_methods.ops.text_classes import TextClassifier
from tta_methods.registry import register
from tta_methods.settings import NonNegative, OptimizerName, OptimSettings, setting


@dataclass(frozen=True, kw_only=True)
class BATCLIPSettings(OptimSettings):
    """Settings of `BATCLIP`, as published for ImageNet-C with batches of 64."""

    optimizer: OptimizerName = setting("AdamW", "")
    lr: NonNegative = setting(5e-4, "")
    weight_decay: NonNegative = setting(0.01, "")


@register("batclip")
class BATCLIP(TTAMethod):
    """Minimizes entropy, aligns each predicted class's prototype with its text, and separates prototypes."""

    citation = Citation(
        "Maharana et al.", "BATCLIP: Bimodal Online Test-Time Adaptation for CLIP", "ICCV", "2025"
    )
    settings_class = BATCLIPSettings
    cost = "1 F + 1 B + text"
    writes_only_through_ops = True
    branches_on_host = True
    needs_text_encoder = True

    def setup(self) -> None:
        self.text = TextClassifier(self.model, lambda _, prompts: prompts)
        self.text_norms = nn.ModuleList(filter(is_norm, self.text.encoder.modules()))
        self.model.use_batch_statistics()
        self.optimize([*self.model.norm_parameters(), *self.text_norms.parameters()])

    def step(self, images: Tensor) -> Tensor:
        with capture_outputs([self.model.network.head.projection]) as projections:
            output = self.model(images, tokens=False)
        class_embeddings = self.text.embed_classes()
        logits = self.text.tower.compute_logits(output.feature, class_embeddings)

        assignments = F.one_hot(logits.argmax(1), logits.shape[1]).float()
        counts = assignments.sum(0)
        # The mean of each class's embeddings before normalization. It is zero for a class that is absent.
        prototypes = assignments.T @ projections[0] / counts.clamp(min=1)[:, None]
        alignment = masked_mean((prototypes * class_embeddings).sum(1), counts > 0)
        # Σ (1 − cos) over the ordered pairs of K unit vectors is K² − |their sum|².
        directions = F.normalize(prototypes + (counts == 0)[:, None]) * (counts > 0)[:, None]
        separation = (counts > 0).sum().square() - directions.sum(0).square().sum()
        self.update(entropy(logits).mean() - alignment - separation)
        return logits

    @torch.no_grad()
    def answer(self, images: Tensor) -> Tensor:
        return self.text.tower.compute_logits(
            self.model(images, tokens=False).feature, self.text.embed_classes()
        )
