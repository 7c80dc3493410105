"""Plots of a ranking's scores. Each `plot_*` function yields nothing if the runs lack its data."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from tta_methods.io.files import hash_values
from tta_methods.io.results import PREDICTIONS_FILE, read_arrays
from tta_methods.reporting.drawing import add_legend, create_axes
from tta_methods.reporting.ranking import Entry, Ranking
from tta_methods.tasks.task import Task

MAX_LINES = 12
MAX_STREAM_POINTS = 150
MIN_WINDOW_SIZE = 100  # images per point of the error curve
MAX_MARKED_POINTS = 20
MAX_TICK_LABELS = 45
RELIABILITY_BINS = 15
COLOR_CYCLE_LENGTH = 10
MIN_DARK_CELL_ERROR = 62  # a heat map's cells above this error get white text
MIN_LOG_SCALE_RATIO = 20
MARKERS = "os^Dv<>PX*hp"


class Plot(NamedTuple):
    """A figure with its caption. `name` becomes part of its file name."""

    name: str
    caption: str
    figure: Figure


def get_line_style(ranking: Ranking, entry: Entry) -> dict[str, Any]:
    """Return the `Line2D` properties of `entry`, which are the same in all figures of `ranking`."""
    if entry.is_source:
        return {"color": "black", "linestyle": "--", "gid": entry.short_label}
    index = [other for other in ranking.entries if not other.is_source].index(entry)
    linestyle = "-" if index < COLOR_CYCLE_LENGTH else ":"
    return {"color": f"C{index % COLOR_CYCLE_LENGTH}", "linestyle": linestyle, "gid": entry.short_label}


def select_top_entries(ranking: Ranking) -> list[Entry]:
    """Return the best `MAX_LINES` entries of `ranking`, and those of Source."""
    return [entry for entry in ranking.entries if entry.rank <= MAX_LINES or entry.is_source]


def set_domain_ticks(axes: Axes, positions: Sequence[float], names: Sequence[str]) -> None:
    """Label the x axis of `axes` with `names` at `positions`, subsampled to fit."""
    step = len(names) // MAX_TICK_LABELS + 1
    axes.set_xticks(positions[::step], names[::step], rotation=35, ha="right")


def get_marker(point_count: int) -> str:
    """Return the marker for a curve of `point_count` points: a dot if there are few, and otherwise none."""
    return "." if point_count < MAX_MARKED_POINTS else ""


def plot_stream_errors(ranking: Ranking) -> Iterator[Plot]:
    """Plot the windowed error along the stream, for a classification `ranking`."""
    if ranking.task.is_dense:
        return
    figure, axes = create_axes(11, 4.2)
    stored = {entry: load_stored_predictions(entry) for entry in select_top_entries(ranking)}
    names = ranking.protocol["segments"]
    first_arrays = next((runs[0] for runs in stored.values() if runs), {})
    sizes = first_arrays.get("lengths", [ranking.protocol["samples"]] * len(names))
    windows = []
    for segment in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
        window_count = min(MAX_STREAM_POINTS // len(names), len(segment) // MIN_WINDOW_SIZE)
        windows += np.array_split(segment, max(1, window_count))
    positions = [window.mean() for window in windows]
    for entry, runs in stored.items():
        if runs:
            image_errors = np.mean([(run["predictions"] != run["labels"]).ravel() for run in runs], axis=0)
            errors = [100 * image_errors[window].mean() for window in windows]
            axes.plot(positions, errors, marker=get_marker(len(errors)), **get_line_style(ranking, entry))
    domains, edges = [], [0]
    for domain, segments in groupby(zip(map(get_domain_name, names), sizes, strict=True), key=itemgetter(0)):
        domains.append(domain)
        edges.append(edges[-1] + sum(size for _, size in segments))
    for start, end in zip(edges[1::2], edges[2::2], strict=False):
        axes.axvspan(start, end, color="0.94", zorder=0, linewidth=0)
    set_domain_ticks(axes, [(start + end) / 2 for start, end in pairwise(edges)], domains)
    axes.set(xlim=(0, edges[-1]), ylabel="error %")
    add_legend(figure, axes)
    yield Plot("stream", f"Error along the stream, over windows of about {len(windows[0])} images.", figure)


def get_domain_name(segment: str) -> str:
    """Return the domain of `segment`, an element of a protocol's `segments`, or "mixed"."""
    is_mixed = re.search(r" \d \+ ", segment)  # a severity precedes the separator; a name may contain " + "
    return "mixed" if is_mixed else segment.removeprefix("reset, ").rpartition(" ")[0]


def plot_gains(ranking: Ranking) -> Iterator[Plot]:
    """Plot the gain of each entry of `ranking` that has a confidence interval."""
    if ranking.baseline and (entries := [entry for entry in select_top_entries(ranking) if entry.interval]):
        figure, axes = create_axes(7, 0.9 + 0.3 * len(entries))
        for index, entry in enumerate(entries):
            axes.errorbar(
                entry.gain or 0,
                index,
                xerr=entry.margin,
                fmt="o",
                color=get_line_style(ranking, entry)["color"],
            )
        axes.axvline(0, color="black", linestyle="--", linewidth=1)
        axes.set_yticks(range(len(entries)), [entry.short_label for entry in entries])
        axes.set(xlabel=f"points gained over {ranking.baseline.short_label}", ylim=(len(entries) - 0.5, -0.5))
        yield Plot("gains", "Each gain, with its paired 95 % interval.", figure)


def plot_heat_map(ranking: Ranking) -> Iterator[Plot]:
    """Plot the scores of `ranking` by entry and domain."""
    columns = list(ranking.entries[0].domain_errors)
    task = ranking.task
    if len(columns) == 1:  # the plot would repeat the table
        return
    errors = np.array(
        [
            [*(entry.domain_errors.get(name, np.nan) for name in columns), entry.error]
            for entry in ranking.entries
        ]
    )
    kind = "domain" if ranking.is_natural else "corruption"
    caption = f"{task.get_metric_title()} by method and {kind}, in percent."
    yield Plot("corruptions", caption, draw_heat_map(ranking, columns, errors))


def draw_heat_map(ranking: Ranking, columns: Sequence[str], errors: np.ndarray) -> Figure:
    """Return a heat map in which a higher error is darker.

    Args:
        ranking: Gives the row labels and the metric.
        columns: The column labels, without the mean.
        errors: Shape (entries, columns + 1), with each entry's mean last. NaN leaves a cell empty.
    """
    figure, axes = create_axes(2.5 + 0.5 * len(columns), 1.2 + 0.32 * len(errors))
    axes.imshow(errors, cmap="YlOrRd", vmin=0, vmax=100, aspect="auto")
    for (row, column), error in np.ndenumerate(errors):
        text = "" if np.isnan(error) else f"{ranking.task.convert_to_score(error):.1f}"
        axes.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            size=8,
            color="w" if error > MIN_DARK_CELL_ERROR else "k",
        )
    axes.axvline(len(columns) - 0.5, color="white", linewidth=3)
    axes.set_xticks(range(len(columns) + 1), [*columns, "mean"], rotation=35, ha="right")
    axes.set_yticks(range(len(errors)), [entry.short_label for entry in ranking.entries])
    return figure


def plot_throughput(ranking: Ranking) -> Iterator[Plot]:
    """Plot the score of each entry of `ranking` against its images per second."""
    figure, axes = create_axes(7, 3.4)
    for index, entry in enumerate(select_top_entries(ranking)):
        speed = entry.images_per_second
        style: dict[str, Any] = get_line_style(ranking, entry) | {
            "linestyle": "",
            "marker": MARKERS[index % len(MARKERS)],
        }
        axes.plot(speed, ranking.task.convert_to_score(entry.error), markersize=8, **style)
    axes.set(xlabel="images/s", ylabel=f"{ranking.task.metric} %")
    _set_log_scale(axes)
    add_legend(figure, axes)
    corner = "Upper" if ranking.task.higher_is_better else "Lower"
    yield Plot(
        "throughput",
        f"{ranking.task.get_metric_title()} against throughput. {corner} right is better.",
        figure,
    )


def plot_forgetting(ranking: Ranking) -> Iterator[Plot]:
    """Plot the forgetting of each entry of `ranking` that measured it."""
    if measured := [(entry, value) for entry in ranking.entries if (value := entry.forgetting) is not None]:
        figure, axes = create_axes(9, 1 + 0.35 * len(measured))
        colors = [get_line_style(ranking, entry)["color"] for entry, _ in measured]
        bars = axes.barh(range(len(measured)), [value for _, value in measured], color=colors)
        axes.bar_label(bars, fmt="%+.1f", padding=3)
        axes.set_yticks(range(len(measured)), [entry.short_label for entry, _ in measured])
        axes.set(
            xlabel="points of clean mIoU lost" if ranking.task.is_dense else "points of clean error added",
            xmargin=0.1,
            ylim=(len(measured) - 0.5, -0.5),
        )
        yield Plot("forgetting", "Forgetting: the degradation on clean images after the stream.", figure)


def plot_calibration(ranking: Ranking) -> Iterator[Plot]:
    """Plot a reliability diagram of the entries of `ranking`."""
    figure, axes = create_axes(6.5, 4)
    axes.plot([0, 1], [0, 1], color="0.8")
    for entry in select_top_entries(ranking):
        if stored := load_stored_predictions(entry):
            points = (
                _compute_pixel_reliability(stored) if ranking.task.is_dense else _compute_reliability(stored)
            )
            axes.plot(*zip(*points, strict=True), marker=".", **get_line_style(ranking, entry))
    axes.set(xlabel="confidence", ylabel="accuracy", aspect="equal")
    add_legend(figure, axes)
    bins = f"bins of equal {'width' if ranking.task.is_dense else 'count'}"
    yield Plot("calibration", f"Calibration, in {bins}. Below the line is overconfident.", figure)


def _compute_reliability(stored: list[dict[str, np.ndarray]]) -> list[tuple[float, float]]:
    """Return the mean confidence and the accuracy of each bin."""
    confidences = np.concatenate([arrays["confidences"].ravel() for arrays in stored])
    is_correct = np.concatenate([(arrays["predictions"] == arrays["labels"]).ravel() for arrays in stored])
    bins = np.array_split(confidences.argsort(), min(RELIABILITY_BINS, len(confidences)))
    return [(confidences[indices].mean(), is_correct[indices].mean()) for indices in bins]


def _compute_pixel_reliability(stored: list[dict[str, np.ndarray]]) -> list[tuple[float, float]]:
    bins = np.sum([arrays["calibration"] for arrays in stored], axis=(0, 1, 2))
    return [
        (confidence_sum / (incorrect + correct), correct / (incorrect + correct))
        for incorrect, correct, confidence_sum in bins
        if incorrect + correct
    ]


def plot_ablations(ranking: Ranking) -> Iterator[Plot]:
    """Plot the score against each option that varies in `ranking` while all others are constant."""
    task = ranking.task
    sources = [task.convert_to_score(entry.error) for entry in ranking.entries if entry.is_source]
    for method, key in dict.fromkeys(
        (entry.method, key) for entry in ranking.entries for key in entry.options
    ):
        families: dict[str, list[Entry]] = {}
        for entry in ranking.entries:
            if entry.method == method and key in entry.options:
                families.setdefault(
                    hash_values(entry.options | {key: None}, entry.first_run.description), []
                ).append(entry)
        curves = [family for family in families.values() if len(family) > 1]
        if not curves or key == "guard":
            continue
        figure, axes = create_axes(9, 3.2)
        is_numeric = all(type(entry.options[key]) in (int, float) for family in curves for entry in family)
        for family in curves:
            _draw_curve(
                axes, family, task, key, is_numeric, _format_curve_label(family[0], key, curves) or method
            )
        if sources:
            axes.axhline(sources[0], color="black", linestyle="--", gid="source")
        axes.set(xlabel=key, ylabel=f"{task.metric} %")
        add_legend(figure, axes)
        yield Plot(f"ablation-{method}-{key}", f"{method}: {task.metric} against {key}.", figure)


def _draw_curve(
    axes: Axes, family: list[Entry], task: type[Task], key: str, is_numeric: bool, label: str
) -> None:
    points = sorted(
        (
            entry.options[key] if is_numeric else str(entry.options[key]),
            task.convert_to_score(entry.error),
            entry.deviation or 0,
        )
        for entry in family
    )
    values, errors, deviations = zip(*points, strict=True)
    axes.errorbar(values, errors, deviations, fmt="o-" if is_numeric else "o").lines[0].set_gid(label)
    if is_numeric and values[0] > 0 and values[-1] / values[0] >= MIN_LOG_SCALE_RATIO:
        _set_log_scale(axes)
    elif not is_numeric:
        axes.margins(x=0.3)


def _set_log_scale(axes: Axes) -> None:
    """Use plain tick labels: matplotlib's default ones need math text, which `STYLE` disables."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs="all" if high < 5 * low else (1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())


def _format_curve_label(entry: Entry, varied_key: str, curves: Sequence[list[Entry]]) -> str:
    """Return the description of `entry`, and the options in which its curve differs from the others."""
    differences = [
        f"{key} {value}"
        for key, value in entry.options.items()
        if key != varied_key and any(curve[0].options.get(key) != value for curve in curves)
    ]
    return ", ".join(filter(None, [entry.first_run.description, *differences]))


def load_stored_predictions(entry: Entry) -> list[dict[str, np.ndarray]]:
    """Return the arrays of predictions.npz for each run of `entry` that has the file."""
    return [read_arrays(path) for run in entry.runs if (path := run.directory / PREDICTIONS_FILE).exists()]


SCORE_PLOTS = (
    plot_gains,
    plot_stream_errors,
    plot_heat_map,
    plot_throughput,
    plot_forgetting,
    plot_calibration,
    plot_ablations,
)
