"""Keel's input alignment alone, applied to every batch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tta_methods.base import TTAMethod
from tta_methods.errors import InputError
from tta_methods.models.source_statistics import InputStatistics, SourceStatistics
from tta_methods.ops.input_alignment import InputAlignment
from tta_methods.ops.statistics_accumulator import InputStatisticsAccumulator
from tta_methods.registry import register
from tta_methods.runtime.source_data import SourceData
from tta_methods.settings import AtLeastTwo, Fraction, Settings, SourceUse, setting


@dataclass(frozen=True, kw_only=True)
class InputAlignmentSettings(Settings):
    """Settings of `InputAlignmentMethod`."""

    strength: Fraction = setting(0.85, "Corrected fraction of the difference in color and spectrum.")
    source_images: AtLeastTwo = setting(2000, "Maximum number of source images for the input statistics.")

    def scaled(self, factor: float) -> dict[str, Any]:
        return {"strength": min(1, self.strength * factor)}

    def source_use(self) -> SourceUse:
        return "required"


@register("input_alignment")
class InputAlignmentMethod(TTAMethod):
    """Filters the images so that the stream has the color, contrast and spectrum of the training images."""

    settings_class = InputAlignmentSettings
    cost = "1 F"
    writes_only_through_ops = True
    segments = True
    supports_torchscript = True
    supports_black_box = True
    takes_single_images = True
    accepts_source_statistics = True
    predicts_with = "model"
    settings: InputAlignmentSettings

    def setup(self) -> None:
        if self.model.has_input_correction:
            raise InputError(
                "This model is an export that already corrects its input. Pass the original model."
            )

    def learn_from_source(self, source: SourceData) -> None:
        accumulator = InputStatisticsAccumulator()
        for images, _ in source.batches(self.settings.source_images):
            accumulator.update(self.model.convert_channels(images))
        self.create_alignment(accumulator.compute(min_image_count=1))

    def learn_from_statistics(self, statistics: SourceStatistics) -> bool:
        self.create_alignment(statistics.input)
        return True

    def create_alignment(self, statistics: InputStatistics) -> None:
        """Create the alignment toward `statistics`."""
        self.alignment = InputAlignment(statistics, self.settings.strength).to(self.runtime.device)
        self.with_buffers = [self.alignment.stream]

    def step(self, images: Tensor) -> Tensor:
        images = self.model.convert_channels(images)
        self.alignment.update(images)
        return self.model.logits(self.alignment(images))

    def answer(self, images: Tensor) -> Tensor:
        return self.step(images)  # the estimate includes the batch, and is rolled back afterwards

    def build_input_transform(self, height: int, width: int) -> nn.Module:
        """Return the current correction of `height` × `width` images."""
        return self.alignment.build_correction(height, width)

    def validate_export(self) -> None:
        """Accept every model: the network is unchanged."""

    def finalize_export(self, network: nn.Module) -> None:
        """Leave `network` unchanged: the correction precedes it."""
