"""Pseudo-labeling."""

from dataclasses import dataclass

from tta_methods.citations import Citation
from tta_methods.methods.tent import Tent, TentSettings
from tta_methods.registry import register
from tta_methods.settings import setting


@dataclass(frozen=True, kw_only=True)
class PseudoLabelSettings(TentSettings):
    """Settings of `PseudoLabel`."""

    hard_labels: bool = setting(
        True, "Use cross-entropy against the predicted class in place of the entropy."
    )


@register("pseudo_label")
class PseudoLabel(Tent):
    """Tent with cross-entropy against the predicted class in place of the entropy."""

    citation = Citation("Lee", "Pseudo-Label", "ICML workshops", "2013")
    settings_class = PseudoLabelSettings
    writes_only_through_ops = True
