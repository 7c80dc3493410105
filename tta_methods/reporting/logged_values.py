"""Plots of the losses and other values that methods logged along the stream."""

import math
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from tta_methods.io.results import METRICS_LOG_FILE, read_metrics_log
from tta_methods.reporting.figures import Plot, get_line_style, get_marker, select_top_entries
from tta_methods.reporting.ranking import Ranking

MAX_COLUMNS = 4
MAX_PANELS = 24
MAX_NAME_LENGTH = 24


def plot_logged_values(ranking: Ranking) -> Iterator[Plot]:
    """Plot each logged value of each entry of `ranking` in a separate panel, because their scales differ."""
    curves: dict[tuple[int, str], list[tuple[int, float]]] = {}
    entries = select_top_entries(ranking)
    for index, entry in enumerate(entries):
        for line in read_metrics_log(entry.first_run.directory / METRICS_LOG_FILE):
            for name, value in line["values"].items():
                curves.setdefault((index, name), []).append((line["image"], value))
    if not (panels := list(curves.items())[:MAX_PANELS]):
        return
    columns = min(MAX_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / MAX_COLUMNS)
    figure = Figure((0.5 + 2.7 * columns, 2.1 * rows), layout="constrained")
    for number, ((index, name), points) in enumerate(panels, 1):
        axes: Any = figure.add_subplot(rows, columns, number)
        color = get_line_style(ranking, entries[index])["color"]
        axes.plot(*zip(*points, strict=True), color=color, marker=get_marker(len(points)), linewidth=1)
        axes.set_title(f"{entries[index].short_label}: {name[:MAX_NAME_LENGTH]}", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    yield Plot(
        "logged", "The losses and other values that the methods logged, by the number of images seen.", figure
    )
