"""Input and shallow feature alignment, each applied only while a label-free score shows a gain."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from tta_methods.models.backbones.backbone import Backbone, BackboneOutput
from tta_methods.models.input_correction import InputCorrection
from tta_methods.ops.alignment_selection import (
    AlignmentSelection,
    compute_centroid_similarity,
    compute_certainty,
)
from tta_methods.ops.feature_alignment import FeatureAlignment
from tta_methods.ops.input_alignment import InputAlignment
from tta_methods.runtime.engine import can_read_without_sync

SIMILARITY_MARGIN = 0.05
CERTAINTY_MARGIN = 0.025


class AlignmentMode(IntEnum):
    """What a step does: nothing, apply the selected candidate, or first score all candidates."""

    BYPASS = 0
    APPLY = 1
    PROBE = 2


class SelectiveAlignment(nn.Module):
    """Runs a model under the best of up to three nested candidates: no alignment, input, input and features.

    A step calls `choose_mode`, which changes no state, and then `forward` with its result.

    Args:
        input_alignment: The input alignment, if any.
        feature_alignment: The shallow feature alignment, if any.
        centroids: `SourceStatistics.centroids`. The score is the certainty plus the similarity to these.
    """

    centroids: Tensor | None

    def __init__(
        self,
        input_alignment: InputAlignment | None,
        feature_alignment: FeatureAlignment | None,
        centroids: Tensor | None,
    ) -> None:
        super().__init__()
        self.input, self.features = input_alignment, feature_alignment
        self.register_buffer("centroids", centroids, persistent=False)
        self.candidate_count = 1 + (self.input is not None) + (self.features is not None)
        margin = CERTAINTY_MARGIN if self.centroids is None else SIMILARITY_MARGIN
        self.selection = AlignmentSelection(self.candidate_count, margin, self.input is not None)

    @property
    def is_active(self) -> Tensor:
        """Whether any alignment is selected."""
        return self.selection.selected > 0

    @property
    def is_feature_active(self) -> Tensor:
        """Whether feature alignment is selected."""
        return (self.selection.selected == self.candidate_count - 1) & (self.features is not None)

    def get_rollback_modules(self) -> list[nn.Module]:
        """Return the submodules whose buffers a step changes."""
        modules = [self.selection, self.features, self.input and self.input.stream]
        return [module for module in modules if module is not None]

    @property
    def may_be_shifted(self) -> Tensor:
        """False if the input statistics, or without them the batch norms' own, show no shift."""
        if self.input is not None:
            return self.input.stream.is_shifted
        return self.is_active | (self.features is None)

    def choose_mode(self, images: Tensor) -> Tensor:
        """Return the `AlignmentMode` for `images`, shape `(batch, channels, height, width)`."""
        if self.candidate_count == 1:
            return self.is_active.long()
        mode = torch.where(
            self.selection.is_probe_due(len(images)), int(AlignmentMode.PROBE), self.is_active.long()
        )
        if self.input is None:
            return mode
        self.input.observe(images)
        return (
            mode.masked_fill(self.input.pending.has_changed, int(AlignmentMode.PROBE))
            * self.input.pending.is_shifted
        )

    @torch.no_grad()
    def forward(
        self,
        model: Backbone,
        images: Tensor,
        mode: AlignmentMode,
        context: Callable[[int], AbstractContextManager[Any]] = nullcontext,
    ) -> tuple[Tensor, Tensor]:
        """Update the estimates and the selection, and predict.

        Args:
            model: The model to run.
            images: The batch that `choose_mode` was given.
            mode: The result of `choose_mode`.
            context: Given a number of images, returns a context for their pass under the selected candidate.

        Returns:
            The logits, and the images as the model received them.
        """
        self._advance(len(images))
        aligned = images
        if self.input is not None and mode != AlignmentMode.BYPASS:
            aligned = self.input(images)
        probe_size = self.selection.get_probe_size(len(images)) if mode == AlignmentMode.PROBE else 0
        logits = [self._probe(model, images[:probe_size], aligned[:probe_size])] if probe_size else []
        if probe_size and self.input is not None:
            aligned = torch.where(self.is_active, aligned, images)
        if remaining_count := len(images) - probe_size:
            features = nullcontext() if mode == AlignmentMode.BYPASS else self.attach(model, remaining_count)
            with features, context(remaining_count):
                logits.append(model.logits(aligned[probe_size:]))
        return logits[0] if len(logits) == 1 else torch.cat(logits), aligned

    def build_input_correction(self, height: int, width: int) -> InputCorrection | None:
        """Return the selected correction of `height` × `width` images, if any. It reads the device."""
        if self.input is None or not self.is_active:
            return None
        return self.input.build_correction(height, width)

    def attach(self, model: Backbone, image_count: int = 0) -> AbstractContextManager[None]:
        """Return a context in which a pass of `model` has the selected feature alignment, if any.

        The pass adds `image_count` images to the estimate.
        """
        if self.features is None:
            return nullcontext()
        enabled = self.is_feature_active
        if can_read_without_sync(enabled) and not enabled:
            return nullcontext()
        return self.features.attach(model.network, enabled, image_count)

    def _advance(self, batch_size: int) -> None:
        restart = torch.zeros_like(self.is_active)
        if self.input is not None:
            self.input.commit()
            restart = self.input.stream.has_changed | ~self.input.stream.is_shifted
            self.selection.restart(restart)
        if self.features is not None:
            self.features.advance(batch_size, restart)
        if self.candidate_count > 1:
            self.selection.advance(batch_size)

    def _probe(self, model: Backbone, images: Tensor, aligned: Tensor) -> Tensor:
        """Score every candidate, select one, and return its logits."""
        outputs = [model(images, tokens=False)]
        if self.input is not None:
            outputs.append(model(aligned, tokens=False))
        if self.features is not None:
            with self.features.attach(model.network, torch.ones_like(self.is_active), len(images)):
                outputs.append(model(aligned, tokens=False))
        self.selection.update(torch.stack([self._compute_score(output) for output in outputs]))
        return torch.stack([output.logits for output in outputs]).index_select(
            0, self.selection.selected[None]
        )[0]

    def _compute_score(self, output: BackboneOutput) -> Tensor:
        score = compute_certainty(output.logits)
        if self.centroids is None:
            return score
        return score + compute_centroid_similarity(output.feature, self.centroids)
