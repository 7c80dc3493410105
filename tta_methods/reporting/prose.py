"""Describe a ranking in sentences. The wording is in templates/prose.txt.jinja."""

from tta_methods.data.corruptions.imagenet_c import CLEAN
from tta_methods.reporting.ranking import Ranking
from tta_methods.reporting.rendering import render_prose


def format_title(ranking: Ranking) -> str:
    """Return the protocol's name, the model and the stream's size, as a heading for `ranking`."""
    return render_prose("title", ranking=ranking, is_clean=ranking.domains == [CLEAN])


def format_caption(ranking: Ranking) -> str:
    """Return a sentence on what `ranking` measured, as in the caption of a paper's table."""
    segments = ranking.first_run.segments
    domains = list(ranking.entries[0].domain_errors)
    return render_prose(
        "caption",
        ranking=ranking,
        domains=domains,
        is_clean=domains == [CLEAN],
        severities=sorted({segment.severity for segment in segments} - {0}),
        image_count=sum(segment.samples for segment in segments),
    )


def format_statistics(ranking: Ranking) -> str:
    """Return sentences that define the deviations, gains and intervals in `ranking`."""
    seed_counts = {len(entry.runs) for entry in ranking.entries if entry.deviation is not None}
    return render_prose("statistics", ranking=ranking, seed_counts=sorted(seed_counts))


def format_footnote(ranking: Ranking) -> str:
    """Return `format_statistics(ranking)`, followed by the hardware and the source of published figures."""
    hardware = sorted({run.hardware for entry in ranking.entries for run in entry.runs})
    return render_prose("footnote", ranking=ranking, statistics=format_statistics(ranking), hardware=hardware)


def format_headline(ranking: Ranking) -> str:
    """Return a sentence that compares the best entry of `ranking` with its baseline."""
    baseline = ranking.baseline
    best = next((entry for entry in ranking.entries if entry is not baseline), ranking.entries[0])
    return render_prose("headline", ranking=ranking, best=best, baseline=baseline)
