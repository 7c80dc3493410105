"""The stratified random sample of images to label, and the labels that may enter an estimate."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

MIN_AGREEMENT_ROUND_SIZE = 5


@dataclass(frozen=True)
class Stratum:
    """A group of images, from which a random sample is requested in rounds."""

    indices: list[int]  # all its images, in random order
    used_indices: list[int]  # the images of the leading rounds that are fully labeled
    round_count: int  # of those rounds; 0 if all images are labeled, since nothing is then sampled
    missing_indices: list[int]  # the unlabeled images of the next round
    next_round_size: int


@dataclass(frozen=True)
class LabelSample:
    """The images on which the candidates disagree, which determine a gain, and those on which all agree."""

    disagreement: Stratum
    agreement: Stratum

    @property
    def strata(self) -> list[Stratum]:
        """The strata that have images."""
        return [stratum for stratum in (self.disagreement, self.agreement) if stratum.indices]

    @property
    def used_indices(self) -> list[int]:
        """The images whose labels enter the estimates."""
        return self.disagreement.used_indices + self.agreement.used_indices

    @property
    def round_count(self) -> int:
        """The largest number of complete rounds in a stratum that is still sampled."""
        return max(stratum.round_count for stratum in self.strata)

    @property
    def covers_all_strata(self) -> bool:
        """Whether every image had a known, positive probability of being among `used_indices`."""
        return all(stratum.used_indices for stratum in self.strata)

    @property
    def pending_strata(self) -> list[Stratum]:
        """The strata that lack labels of the earliest incomplete round."""
        incomplete = [stratum for stratum in self.strata if stratum.missing_indices]
        round_count = min((stratum.round_count for stratum in incomplete), default=0)
        return [stratum for stratum in incomplete if stratum.round_count == round_count]


def select_label_sample(
    disagreement_indices: Sequence[int],
    agreement_indices: Sequence[int],
    labeled_indices: Container[int],
    round_size: int,
) -> LabelSample:
    """Split both strata into rounds, and find the complete ones.

    A round that is only partly labeled is excluded, as is every label outside the complete rounds: the user
    selected those images, and the selection may depend on which candidate is correct.

    Args:
        disagreement_indices: The images on which the candidates disagree, in random order.
        agreement_indices: The other images, in random order.
        labeled_indices: The images that have a label.
        round_size: Disagreements per round. The other images are sampled at the same rate, but at least
            `MIN_AGREEMENT_ROUND_SIZE` and at most `round_size` of them per round.
    """
    proportional_size = math.ceil(round_size * len(agreement_indices) / max(1, len(disagreement_indices)))
    agreement_round_size = min(round_size, max(MIN_AGREEMENT_ROUND_SIZE, proportional_size))
    return LabelSample(
        _build_stratum(list(disagreement_indices), labeled_indices, round_size),
        _build_stratum(list(agreement_indices), labeled_indices, agreement_round_size),
    )


def _build_stratum(indices: list[int], labeled_indices: Container[int], round_size: int) -> Stratum:
    for start in range(0, len(indices), round_size):
        round_indices = indices[start : start + round_size]
        if missing_indices := [index for index in round_indices if index not in labeled_indices]:
            return Stratum(indices, indices[:start], start // round_size, missing_indices, len(round_indices))
    return Stratum(indices, indices, 0, [], 0)
