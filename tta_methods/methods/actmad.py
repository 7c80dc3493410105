"""ActMAD: activation matching."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.citations import Citation
from tta_methods.errors import InputError
from tta_methods.ops.statistics_collectors import (
    NORM_OUTPUT_MOMENTS,
    NormOutputCollector,
    find_norm_layers,
    hook_outputs,
    select_indexed,
)
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import AtLeastTwo, NonNegative, OptimSettings, SourceUse, setting


@dataclass(frozen=True, kw_only=True)
class ActMADSettings(OptimSettings):
    """Settings of `ActMAD`. The defaults are the published ones for ImageNet-C, at a batch of 128."""

    lr: NonNegative = setting(2.5e-4, "Learning rate.")
    weight_decay: NonNegative = setting(5e-4, "The optimizer's weight decay.")
    source_images: AtLeastTwo = setting(50_000, "Maximum number of source images for the activation moments.")

    def source_use(self) -> SourceUse:
        return "required"


@register("actmad")
class ActMAD(TTAMethod):
    """Trains all weights to give each output element of the norm layers the source's mean and variance."""

    citation = Citation(
        "Mirza et al.",
        "ActMAD: Activation Matching to Align Distributions for Test-Time-Training",
        "CVPR",
        "2023",
    )
    settings_class = ActMADSettings
    cost = "1 F + 1 B"
    writes_only_through_ops = True
    predicts_with = "model"
    settings: ActMADSettings

    def setup(self) -> None:
        self.norms = find_norm_layers(self.model)
        if not self.norms:
            raise InputError(f"actmad finds no normalization layer in a {type(self.model.network).__name__}.")
        self.source_moments = nn.Module()  # by layer index, the stacked mean and variance
        self.optimize(self.model.parameters())

    def learn_from_source(self, source: SourceData) -> None:
        tensors = NormOutputCollector(self.model).collect_from(
            self.model, source, self.settings.source_images
        )
        for index, (mean, std) in select_indexed(tensors, NORM_OUTPUT_MOMENTS).items():
            moments = torch.stack([mean, std.square()]).to(self.runtime.device)
            self.source_moments.register_buffer(str(index), moments)

    def step(self, images: Tensor) -> Tensor:
        losses: list[Tensor] = []
        with hook_outputs(self.norms, lambda index, x: losses.append(self.compute_layer_loss(index, x))):
            logits = self.model(images).logits  # with all tokens, as for the source
        self.update(torch.stack(losses).sum())
        return logits

    def compute_layer_loss(self, index: int, output: Tensor) -> Tensor:
        """Return the L1 distance from the source's moments for the `output` of norm layer `index`."""
        source_mean, source_variance = self.source_moments.get_buffer(str(index))
        if output.shape[1:] != source_mean.shape:
            raise InputError(
                "actmad requires images of the source images' size: expected activations of shape "
                f"{tuple(source_mean.shape)}, got {tuple(output.shape[1:])}."
            )
        output = output.to(torch.float32, copy=True)  # an in-place activation may follow
        loss = (output.mean(0) - source_mean).abs().mean()
        return loss + (output.var(0) - source_variance).abs().mean() if len(output) > 1 else loss
