"""TPT: test-time prompt tuning on a single image."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.models.backbones.patches import register_output_transform
from tta_methods.ops.confident_views import ViewSettings, forward_random_crops, rank_by_entropy
from tta_methods.ops.losses import marginal_entropy
from tta_methods.ops.text_classes import TextClassifier
from tta_methods.registry import register
from tta_methods.settings import Count, NonNegative, OptimizerName, OptimSettings, setting


@dataclass(frozen=True, kw_only=True)
class TPTSettings(OptimSettings, ViewSettings):
    """Settings of `TPT`."""

    optimizer: OptimizerName = setting("AdamW", "")
    lr: NonNegative = setting(5e-3, "")
    weight_decay: NonNegative = setting(0.01, "")
    ctx_init: Annotated[str, Field(pattern=r"[^\s_]")] = setting(
        "a_photo_of_a", "The words before the class name, whose embeddings are tuned. `_` is a space."
    )
    updates: Count = setting(1, "Gradient steps per image.")


def _find_first_difference(first: list[int], second: list[int]) -> int:
    return next(index for index, token in enumerate(first) if token != second[index])


@register("tpt")
class TPT(TTAMethod):
    """Tunes the prompt's context to minimize the entropy of the confident views' mean prediction."""

    citation = Citation(
        "Shu et al.",
        "Test-Time Prompt Tuning for Zero-Shot Generalization in Vision-Language Models",
        "NeurIPS",
        "2022",
    )
    settings_class = TPTSettings
    cost = "64 F + text"
    writes_only_through_ops = True
    branches_on_host = True
    needs_text_encoder = True
    takes_single_images = True
    predicts_after_adapting = True
    settings: TPTSettings
    initial_context: Tensor

    def setup(self) -> None:
        words = " ".join(self.settings.ctx_init.replace("_", " ").split())
        self.text = TextClassifier(self.model, lambda name, _: [f"{words} {name}."])
        # The context is the tokens after any start token, up to where the class name begins.
        empty, context, prompt = self.text.encoder.tokenize_texts(["", words, f"{words} x"])
        self.start, end = _find_first_difference(empty, context), _find_first_difference(context, prompt)
        tokens = torch.tensor(context[self.start : end], device=self.runtime.device)
        self.register_buffer("initial_context", self.text.encoder.token_embedding(tokens), persistent=False)
        self.context = nn.Parameter(self.initial_context.clone())
        self.optimize([self.context])

    def step(self, images: Tensor) -> Tensor:
        return torch.cat([self.run_episode(image) for image in images])

    @torch.no_grad()
    def answer(self, images: Tensor) -> Tensor:
        return self.classify_embeddings(self.model(images, tokens=False).feature)

    def run_episode(self, image: Tensor) -> Tensor:
        """Adapt to `image`, shape `(C, H, W)`, return its logits, and reset the context and optimizer."""
        settings, confident = self.settings, None
        embeddings = forward_random_crops(self.model, image, self.generator, settings.views).feature
        try:
            for _ in range(settings.updates):
                logits = self.classify_embeddings(embeddings)
                if confident is None:
                    confident = rank_by_entropy(logits.detach())[: settings.confident_view_count]
                self.update(marginal_entropy(logits[confident]))
            with torch.no_grad():
                return self.classify_embeddings(embeddings[:1])
        finally:
            with torch.no_grad():
                self.context.copy_(self.initial_context)
                torch._foreach_zero_(list(self.optimizers.buffers()))

    def classify_embeddings(self, image_embeddings: Tensor) -> Tensor:
        """Return the logits of the unit `image_embeddings`, shape `(N, D)`, under the current context."""

        def insert_context(tokens: Tensor) -> Tensor:
            context = self.context.expand(len(tokens), -1, -1)
            return tokens.slice_scatter(context, 1, self.start, self.start + len(self.context))

        with register_output_transform(self.text.encoder.token_embedding, insert_context):
            return self.text.tower.compute_logits(image_embeddings, self.text.embed_classes())
