"""PEA: progressive embedding alignment."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.errors import InputError
from tta_methods.models.source_statistics import SourceStatistics
from tta_methods.models.wrapping import convert_to_patch_model
from tta_methods.ops.covariance_alignment import CovarianceAlignment
from tta_methods.ops.losses import entropy
from tta_methods.ops.statistics_collectors import (
    BLOCK_COVARIANCE,
    BLOCK_MEAN,
    BlockCovarianceCollector,
    Blocks,
    hook_outputs,
    select_indexed,
    unpack_symmetric,
)
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import AtLeastTwo, Fraction, NonNegative, Positive, Settings, SourceUse, setting

PUBLISHED_JUMP_RATIOS = {"vit": 4.0, "cnn": 2.5}
MIN_WEIGHT = 1e-3
ENTROPY_MOMENTUM = 0.2
CROP_FRACTION = 0.9


@dataclass(frozen=True, kw_only=True)
class PEASettings(Settings):
    """Settings of `PEA`."""

    statistics_momentum: Fraction = setting(0.02, "Weight of a batch in the stream's mean and covariance.")
    jump_ratio: Positive | None = setting(
        None, "γ: a block restarts when its mean moves this many times its average; 4 for a ViT, else 2.5."
    )
    entropy_threshold: NonNegative = setting(1.0, "A rise in entropy of this many nats restarts all blocks.")
    augment: bool = setting(False, "Average over the image, its central crop and its mirror image (PEA+Aug).")
    source_images: AtLeastTwo = setting(50_000, "Maximum number of source images for the block statistics.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"statistics_momentum": min(1, self.statistics_momentum * factor)}

    def source_use(self) -> SourceUse:
        return "required"


@register("pea")
class PEA(TTAMethod):
    """Moves each block's output toward the source's mean and covariance, in proportion to its distance."""

    citation = Citation(
        "Ma et al.",
        "Architecture-Agnostic Test-Time Adaptation via Backprop-Free Embedding Alignment",
        "ICLR",
        "2026",
    )
    settings_class = PEASettings
    cost = "2 F, and an eigendecomposition per block"
    writes_only_through_ops = True
    accepts_source_statistics = True
    branches_on_host = True
    settings: PEASettings
    entropy_ema: Tensor  # negative while there is none

    @classmethod
    def prepare_model(cls, model: nn.Module) -> nn.Module:
        return convert_to_patch_model(super().prepare_model(model))

    def setup(self) -> None:
        self.blocks = Blocks(self.model)
        if not self.blocks.layers:
            raise InputError(f"pea finds no block or convolution in a {type(self.model.network).__name__}.")
        self.register_buffer("entropy_ema", torch.tensor(-1.0))

    def learn_from_source(self, source: SourceData) -> None:
        collector = BlockCovarianceCollector(self.model)
        self.create_alignments(collector.collect_from(self.model, source, self.settings.source_images))

    def learn_from_statistics(self, statistics: SourceStatistics) -> bool:
        self.create_alignments(statistics.extras)
        # Statistics of a ViT in another library's class describe other layers.
        return len(self.alignments) >= (len(self.blocks.layers) if self.blocks.is_vit else 1)

    def create_alignments(self, tensors: Mapping[str, Tensor]) -> None:
        """Create the alignment of each block in `tensors`, the result of a `BlockCovarianceCollector`."""
        settings = self.settings
        jump_ratio = settings.jump_ratio or PUBLISHED_JUMP_RATIOS["vit" if self.blocks.is_vit else "cnn"]
        triangles = select_indexed(tensors, BLOCK_COVARIANCE)
        self.alignments: Any = nn.ModuleDict()
        for index, mean in sorted(select_indexed(tensors, BLOCK_MEAN).items()):
            covariance = unpack_symmetric(triangles[index], mean.shape[2])
            alignment = CovarianceAlignment(mean, covariance, settings.statistics_momentum, jump_ratio)
            self.alignments[str(index)] = alignment.to(self.runtime.device)
        self.with_buffers = list(self.alignments.values())

    def step(self, images: Tensor) -> Tensor:
        views = [images, _crop_center(images), images.flip(3)] if self.settings.augment else [images]
        all_views = torch.cat(views)
        with hook_outputs(self.blocks.layers, partial(self.align_block, self.compute_weights(all_views))):
            logits = torch.cat([self.model.logits(x) for x in (views if self.blocks.is_vit else [all_views])])
        logits = logits.unflatten(0, (len(views), -1)).mean(0)
        self.finite.require(logits.isfinite())
        self.restart_on_entropy_spike(entropy(logits).mean())
        return logits

    def compute_weights(self, images: Tensor) -> dict[int, float]:
        """Return each block's distance from the source on the unaligned `images`, rescaled to [0, 1]."""
        distances = {}

        def measure_distance(index: int, output: Tensor) -> None:
            # As published, a ViT's class tokens are compared with the source statistics of all tokens.
            groups = self.blocks.split_groups(index, output[:, :1] if self.blocks.is_vit else output)
            distances[index] = self.alignments[str(index)].compute_source_distance(groups)

        with hook_outputs(self.blocks.layers, measure_distance):
            self.model.logits(images)
        values = torch.stack(list(distances.values()))
        weights = ((values - values.min()) / (values.max() - values.min())).nan_to_num(0)
        return dict(zip(distances, weights.tolist(), strict=True))

    def align_block(self, weights: Mapping[int, float], index: int, output: Tensor) -> Tensor:
        """Return the `output` of block `index`, aligned with the strength `weights[index]`."""
        if weights[index] < MIN_WEIGHT:
            return output
        aligned = self.alignments[str(index)](self.blocks.split_groups(index, output), weights[index])
        return self.blocks.merge_groups(index, aligned, output)

    def restart_on_entropy_spike(self, batch_entropy: Tensor) -> None:
        """Discard the stream's statistics if `batch_entropy` is far above its average, and update that."""
        has_average = self.entropy_ema >= 0
        is_spike = has_average and batch_entropy > self.entropy_ema + self.settings.entropy_threshold
        if is_spike:
            for alignment in self.alignments.values():
                alignment.restart()
        self.entropy_ema.lerp_(batch_entropy, ENTROPY_MOMENTUM if has_average and not is_spike else 1)


def _crop_center(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    crop_height, crop_width = round(CROP_FRACTION * height), round(CROP_FRACTION * width)
    top, left = (height - crop_height) // 2, (width - crop_width) // 2
    crop = images[..., top : top + crop_height, left : left + crop_width]
    return F.interpolate(crop, (height, width), mode="bilinear")
