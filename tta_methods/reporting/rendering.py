"""Render the Jinja templates in templates/, and escape text for each output format."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from tabulate import LATEX_ESCAPE_RULES

from tta_methods.io.files import format_csv_cell
from tta_methods.io.ownership import OutputKind, write_output

TEMPLATE_LOADER = jinja2.PackageLoader("tta_methods.reporting")
LATEX_ESCAPES = LATEX_ESCAPE_RULES | {
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "×": r"$\times$",
    "±": r"$\pm$",
}
# Jinja's default delimiters are valid LaTeX.
LATEX_DELIMITERS = {
    "block_start_string": "<%",
    "block_end_string": "%>",
    "variable_start_string": "<<",
    "variable_end_string": ">>",
    "comment_start_string": "<#",
    "comment_end_string": "#>",
}


def render_template(name: str, **context: Any) -> str:
    """Render the Markdown, LaTeX or BibTeX template `name` with the variables `context`."""
    is_latex = name.endswith((".tex.jinja", ".bib.jinja"))
    return _get_environment(is_latex).get_template(name).render(context)


def render_prose(macro: str, **arguments: Any) -> str:
    """Call `macro` of prose.txt.jinja with `arguments`, and return its text on one line."""
    macros = _get_environment(is_latex=False).get_template("prose.txt.jinja").module
    return collapse_whitespace(getattr(macros, macro)(**arguments))


def render_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """Return `rows` as CSV text with the header `columns`. A missing value gives an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([format_csv_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def write_text(path: Path, kind: OutputKind, text: str) -> None:
    """Write `text` as UTF-8 to `path`, an output of `kind`. Undecodable bytes of file names are escaped."""
    with write_output(path, kind) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown syntax escaped."""
    # An underscore inside a word does not start emphasis.
    return re.sub(r"([\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", collapse_whitespace(text))


def escape_latex(text: str) -> str:
    """Return `text` on one line, with LaTeX syntax escaped."""
    escaped = "".join(LATEX_ESCAPES.get(character, character) for character in collapse_whitespace(text))
    return re.sub(r"([-`'!?,])(?=[-`',])", r"\1{}", escaped)  # prevents ligatures such as -- and !`


def collapse_whitespace(text: str) -> str:
    """Return `text` stripped, with each run of whitespace replaced by one space."""
    return " ".join(text.split())


@cache
def _get_environment(is_latex: bool) -> jinja2.Environment:
    delimiters: dict[str, Any] = LATEX_DELIMITERS if is_latex else {}
    environment = jinja2.Environment(
        loader=TEMPLATE_LOADER,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **delimiters,
    )
    environment.filters |= {"markdown": escape_markdown, "latex": escape_latex}
    return environment
