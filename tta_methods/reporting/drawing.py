"""Helpers that all HTML pages and figures share."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tta_methods.io.files import atomic_write
from tta_methods.reporting.rendering import TEMPLATE_LOADER

# Labels hold users' text, in which a dollar sign must not start a formula.
STYLE: Any = {"text.parse_math": False, "font.size": 9, "savefig.dpi": 130}


def write_page(package: Any, template: str, path: Path, **context: Any) -> None:
    """Render `template`, which is in `package` and extends frame.html, to `path` with `context`."""
    with atomic_write(path) as temporary:
        temporary.write_bytes(_load_template(package, template).render(**context).encode("utf-8", "replace"))


@cache
def _load_template(package: str, name: str) -> jinja2.Template:
    loaders = [TEMPLATE_LOADER, jinja2.PackageLoader(package, ".")]
    return jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True).get_template(name)


def create_axes(width: float = 9, height: float = 4) -> tuple[Figure, Axes]:
    """Return a figure of `width` by `height` inches, and its single axes."""
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def freeze_layout(figure: Figure, dpi: float) -> None:
    """Lay out the finished `figure` once, at `dpi`. With a layout engine, each `savefig` draws twice."""
    figure.set_dpi(dpi)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        with matplotlib.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)  # None selects the engine of these two parameters


def add_legend(figure: Figure, axes: Axes) -> None:
    """Add a legend to `figure` for the lines of `axes` that have a `gid`, which serves as the label."""
    # Labels are passed explicitly, because matplotlib omits a label that starts with an underscore.
    lines = [line for line in axes.lines if line.get_gid()]
    figure.legend(lines, [str(line.get_gid()) for line in lines], loc="outside right upper", frameon=False)
