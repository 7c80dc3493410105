"""No adaptation: the baseline that every gain is measured against."""

from torch import Tensor

from tta_methods.base import TTAMethod
from tta_methods.registry import register
from tta_methods.settings import Settings


@register("source")
class Source(TTAMethod):
    """The model as it was trained, without adaptation."""

    settings_class = Settings
    cost = "1 F"
    writes_only_through_ops = True
    segments = True
    takes_single_images = True
    predicts_with = "model"
    supports_torchscript = True
    supports_black_box = True

    def step(self, images: Tensor) -> Tensor:
        return self.model.logits(images)
