"""The classes of a model, as data sets see them. It imports no torch, so worker processes stay small."""

from collections.abc import Sequence
from dataclasses import dataclass

IGNORE_LABEL = -100  # in a label map; the default `ignore_index` of torch's cross-entropy


@dataclass(frozen=True)
class LabelSpace:
    """The outputs of a model, to which the classes of a data set are matched.

    Attributes:
        num_classes: The number of outputs before any restriction.
        class_names: The name of each output, or None if unknown.
        class_indices: The outputs to which the model is restricted, in order, or None for all.
        reduce_labels: Whether label value 0 is ignored, and value `i + 1` corresponds to output `i`.
    """

    num_classes: int
    class_names: Sequence[str] | None = None
    class_indices: Sequence[int] | None = None
    reduce_labels: bool = False

    @property
    def output_indices(self) -> Sequence[int]:
        """For each logit that the model returns, its index among the unrestricted outputs."""
        return range(self.num_classes) if self.class_indices is None else self.class_indices
