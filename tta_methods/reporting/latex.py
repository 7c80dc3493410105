"""Render rankings as the tables of a paper: one column per domain, the best in bold, with citations."""

import math
import re
from collections.abc import Callable, Sequence
from string import ascii_lowercase
from typing import Any

from tta_methods.citations import Citation, get_citation
from tta_methods.data.corruptions.imagenet_c import IMAGENET_C_CORRUPTIONS
from tta_methods.reporting.columns import make_unique_titles
from tta_methods.reporting.flags import PREDICTS_AFTER_ADAPTING, RECONSTRUCTION, SOURCE_DATA
from tta_methods.reporting.prose import format_caption, format_statistics
from tta_methods.reporting.ranking import Entry, Ranking, find_method_class
from tta_methods.reporting.rendering import escape_latex, render_template

# The symbol and the legend of some flags. The other flags become footnotes.
FLAG_SYMBOLS = {
    SOURCE_DATA: (r"$^\dagger$", "uses source images or their statistics"),
    PREDICTS_AFTER_ADAPTING: (r"$^\ddagger$", "predicts a batch after adapting to it"),
    RECONSTRUCTION: ("$^*$", "is reconstructed from its paper"),
}
CORRUPTION_ABBREVIATIONS = {
    name: re.sub("_(noise|blur|transform|compression)$", "", name) for name in IMAGENET_C_CORRUPTIONS
} | {"gaussian_blur": "gauss. blur"}
MAX_UNROTATED_COLUMNS = 6


def render_latex_tables(rankings: Sequence[Ranking]) -> str:
    """Return LaTeX source with one table for each of `rankings`."""
    return render_template("ranking.tex.jinja", tables=map(_build_table, rankings))


def render_bibliography(rankings: Sequence[Ranking]) -> str:
    """Return the BibTeX entries of the methods in `rankings`, keyed by method name."""
    citations = {entry.method: _get_citation(entry) for ranking in rankings for entry in ranking.entries}
    return render_template("ranking.bib.jinja", citations={name: c for name, c in citations.items() if c})


def _build_table(ranking: Ranking) -> dict[str, Any]:
    """Return the template's variables for one table, with Source first and the best entry last."""
    entries = sorted(ranking.entries, key=lambda entry: (not entry.is_source, -entry.error))
    domains = ranking.domains if len(ranking.domains) > 1 else []
    is_wide = len(domains) > MAX_UNROTATED_COLUMNS
    footnotes = _assign_footnote_labels(entries)
    columns = {
        "Method": [_format_name(entry) + footnotes.get(_format_footnote(entry), "") for entry in entries]
    }
    # The name of a natural domain is the user's text, so only generated corruptions are abbreviated.
    titles = {name: name if ranking.is_natural else _abbreviate_corruption(name) for name in domains}
    for name, title in make_unique_titles(
        titles, reserved=["Method", "Mean", "Gain", "Balanced error"]
    ).items():
        group = f"{{{escape_latex(title)}}}"
        header = rf"\rotatebox{{70}}{group}" if is_wide else group
        columns[header] = _format_scores(ranking, [entry.domain_errors.get(name) for entry in entries])
    means = _format_scores(ranking, [entry.error for entry in entries])
    columns["Mean"] = [mean + _format_deviation(entry) for mean, entry in zip(means, entries, strict=True)]
    if ranking.baseline:
        columns["Gain"] = [_format_gain(entry) for entry in entries]
    if ranking.has_class_imbalance:
        columns["Balanced error"] = _format_cells([entry.balanced_error for entry in entries], min)
    flags = {flag for entry in entries for flag in entry.flags}
    return {
        "caption": f"{format_caption(ranking)} {format_statistics(ranking)}",
        "legend": [legend for flag, legend in FLAG_SYMBOLS.items() if flag in flags],
        "label": re.sub("[^a-z0-9]", "-", ranking.name),
        "is_wide": is_wide,
        "header": list(columns),
        "rows": list(zip(*columns.values(), strict=True)),
        "footnotes": footnotes,
    }


def _abbreviate_corruption(name: str) -> str:
    return CORRUPTION_ABBREVIATIONS.get(name, name.replace("_", " "))


def _format_footnote(entry: Entry) -> str:
    return "; ".join(flag for flag in entry.flags if flag not in FLAG_SYMBOLS)


def _assign_footnote_labels(entries: Sequence[Entry]) -> dict[str, str]:
    """Map each distinct footnote to a superscript: a to z, then aa to zz, and so on."""
    labels = {}
    for index, footnote in enumerate(dict.fromkeys(filter(None, map(_format_footnote, entries)))):
        cycle, letter_index = divmod(index, len(ascii_lowercase))
        labels[footnote] = rf"\textsuperscript{{{ascii_lowercase[letter_index] * (cycle + 1)}}}"
    return labels


def _get_citation(entry: Entry) -> Citation | None:
    method_class = find_method_class(entry.method)
    return get_citation(method_class) if method_class else None


def _format_name(entry: Entry) -> str:
    symbols = "".join(symbol for flag, (symbol, _) in FLAG_SYMBOLS.items() if flag in entry.flags)
    citation = rf"~\cite{{{entry.method}}}" if _get_citation(entry) else ""
    return escape_latex(entry.title) + symbols + citation


def _format_scores(ranking: Ranking, errors: Sequence[float | None]) -> list[str]:
    scores = [None if error is None else ranking.task.convert_to_score(error) for error in errors]
    return _format_cells(scores, max if ranking.task.higher_is_better else min)


def _format_cells(values: Sequence[float | None], select_best: Callable[..., float]) -> list[str]:
    """Return one column's cells. Those that round to the best value are bold."""
    best = f"{select_best((value for value in values if value is not None), default=math.nan):.1f}"
    cells = ["--" if value is None else f"{value:.1f}" for value in values]
    return [rf"\textbf{{{cell}}}" if cell == best and len(cells) > 1 else cell for cell in cells]


def _format_deviation(entry: Entry) -> str:
    return "" if entry.deviation is None else rf"{{\scriptsize$\pm${entry.deviation:.1f}}}"


def _format_gain(entry: Entry) -> str:
    if entry.is_baseline:
        return ""
    interval = r" {{\scriptsize$[{:.1f}, {:.1f}]$}}".format(*entry.interval) if entry.interval else ""
    return f"${entry.gain:+.1f}${interval}"
