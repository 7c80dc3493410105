"""Flags: what a reader must know before comparing two rows. Tables show them in the column `marks`."""

import math
from collections.abc import Sequence

from tta_methods.config.departures import get_departures
from tta_methods.io.results import RunResult

MODIFIED = "modified"  # the run departs from the published method
COLLAPSED = "collapsed"
RECONSTRUCTION = "reconstruction"
SOURCE_DATA = "source data"
PREDICTS_AFTER_ADAPTING = "predicts after adapting"


def list_flags(results: Sequence[RunResult]) -> list[str]:
    """Return the flags of one table row. Counts are summed over `results`, one per seed."""
    applies = {
        RECONSTRUCTION: any(result.reconstruction for result in results),
        SOURCE_DATA: any(result.used_source_data for result in results),
        PREDICTS_AFTER_ADAPTING: any(result.predicts_after_adapting for result in results),
    }
    flags = [flag for flag, is_applied in applies.items() if is_applied]
    if departures := dict.fromkeys(departure for result in results for departure in get_departures(result)):
        flags.append(f"{MODIFIED}: {', '.join(departures)}")
    if any(result.has_collapsed for result in results):
        flags.append(COLLAPSED)
    if fallback_count := sum(result.fallbacks for result in results):
        flags.append(f"fallbacks: {fallback_count}")
    if source_fraction := sum(result.share_from_source or 0 for result in results) / len(results):
        flags.append(f"{100 * source_fraction:.0f} % predicted by Source")
    skipped_counts = {
        "by the gate": sum(result.counts.get("held_batches", 0) for result in results),
        "as non-finite": sum(result.skipped_batches for result in results),
    }
    for cause, skipped_count in skipped_counts.items():
        if skipped_count:
            update_count = sum(map(_count_scheduled_updates, results))
            flags.append(f"{skipped_count} of {update_count} updates skipped {cause}")
    if skipped_count := sum(result.counts.get("images_not_learnt", 0) for result in results):
        image_count = sum(segment.samples for result in results for segment in result.segments)
        flags.append(f"updates skipped by the budget for {skipped_count} of {image_count} images")
    return flags


def list_qualifiers(result: RunResult) -> list[str]:
    """Return the one-word flags of `result`, for a method's name where `list_flags` would not fit."""
    applies = {MODIFIED: get_departures(result), COLLAPSED: result.has_collapsed}
    return [qualifier for qualifier, is_applied in applies.items() if is_applied]


def _count_scheduled_updates(result: RunResult) -> int:
    """Return the number of batches in the stream, multiplied by the steps per batch."""
    sizes: list[float] = [segment.samples for segment in result.segments]
    segment_count = len(result.protocol["segments"])
    if len(sizes) != segment_count:  # mixed segments have equal sizes, and one row per domain
        sizes = [sum(sizes) / segment_count] * segment_count
    return result.steps * sum(math.ceil(size / result.batch_size) for size in sizes)
