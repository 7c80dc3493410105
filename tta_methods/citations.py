"""The publication of a method, for `tta-bench list` and BibTeX output."""

import re
import sys
from typing import NamedTuple

_DOCSTRING_CITATION = re.compile(r'(?:A reconstruction of )?(.+?), "(.+)", (.*?),? ?(\b(?:19|20)\d\d)?\.')


class Citation(NamedTuple):
    """The value of a method's `citation` attribute. `venue` and `year` may be empty."""

    authors: str
    title: str
    venue: str = ""
    year: str = ""


def get_citation(method_class: type) -> Citation | None:
    """Return the citation of `method_class`, or None if it has none.

    A subclass does not inherit `citation`, since it is not the published method. In place of the attribute,
    a plug-in may start its module docstring with `Authors, "Title", Venue Year.`
    """
    if citation := vars(method_class).get("citation"):
        return citation
    match = _DOCSTRING_CITATION.fullmatch(_get_module_summary(method_class))
    return Citation(*match.groups("")) if match else None


def format_citation(method_class: type) -> str:
    """Return the citation of `method_class` as a sentence, or else its module docstring's first paragraph."""
    citation = vars(method_class).get("citation")
    if not citation:
        return _get_module_summary(method_class)
    prefix = "A reconstruction of " if getattr(method_class, "reconstruction", False) else ""
    parts = [citation.authors, f'"{citation.title}"', citation.venue, citation.year]
    return f"{prefix}{', '.join(str(part) for part in parts if part)}."


def _get_module_summary(method_class: type) -> str:
    docstring = getattr(sys.modules.get(method_class.__module__), "__doc__", None) or ""
    return " ".join(docstring.partition("\n\n")[0].split())
