"""Decide whether the evidence so far justifies the pass of a deferred candidate."""

from typing import Literal

from tta_methods.diagnostics.candidates import TRAINING_PRIOR, Candidate, is_prior_plausible
from tta_methods.diagnostics.check_result import CheckResult

MIN_LOSS = 5.0  # in points, of Source on the stream relative to the reference
MIN_RECOVERED_FRACTION = 0.25  # of that loss; a candidate that gains as much makes the others unnecessary
MIN_ADAPTED_FRACTION = 0.1  # of the images; without a reference, Keel's activity is the evidence of a shift

SkipReason = Literal["no_shift", "no_labels", "small_loss", "sufficient_gain", "implausible_prior"]


def get_skip_reason(result: CheckResult, candidate: Candidate) -> SkipReason | None:
    """Return why `result` does not justify running the deferred `candidate`, or `None` if it does."""
    if candidate.class_shares == TRAINING_PRIOR:
        if not result.weighted_labels:
            return "no_labels"
        is_plausible = is_prior_plausible(result.weighted_labels, result.cache.training_prior)
        return None if is_plausible else "implausible_prior"
    if not _may_be_shifted(result):
        return "no_shift"
    if not result.scores:
        return "no_labels"
    source_score, *scores = (getattr(scores, result.metric).estimate for scores in result.scores)
    reference = result.reference_scores
    loss = (getattr(reference, result.metric).estimate if reference else 100) - source_score
    if loss < MIN_LOSS:
        return "small_loss"
    return "sufficient_gain" if max(scores) - source_score >= MIN_RECOVERED_FRACTION * loss else None


def _may_be_shifted(result: CheckResult) -> bool:
    if result.has_drifted is not None:
        return result.has_drifted
    cache = result.cache
    return any(
        candidate.method == "keel" and source_count <= (1 - MIN_ADAPTED_FRACTION) * len(cache.names)
        for candidate, source_count in zip(cache.candidates, cache.source_prediction_counts, strict=True)
    )
