"""Plots of ADMA's analyses, from the files that a run writes with TEST.ANALYSE."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from tta_methods.io.results import ANALYSIS_DIRECTORY, read_arrays
from tta_methods.reporting.drawing import add_legend, create_axes
from tta_methods.reporting.figures import (
    Plot,
    get_domain_name,
    get_line_style,
    select_top_entries,
    set_domain_ticks,
)
from tta_methods.reporting.ranking import Entry, Ranking

HISTOGRAM_BINS = 10
MAX_PLOTTED_ENTRIES = 3


def compute_js_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Jensen-Shannon divergence in nats between the features `first` and `second`, shape (N, D).

    It is computed from one histogram per channel, and averaged over the channels.
    """
    low = np.minimum(first.min(0), second.min(0))
    high = np.maximum(first.max(0), second.max(0))

    def compute_histograms(features: np.ndarray) -> np.ndarray:
        scaled = (features - low) / np.maximum(high - low, 1e-12) * HISTOGRAM_BINS
        bins = scaled.astype(int).clip(0, HISTOGRAM_BINS - 1)
        return (bins[..., None] == np.arange(HISTOGRAM_BINS)).mean(0)

    def compute_entropies(histograms: np.ndarray) -> np.ndarray:
        return -(histograms * np.log(histograms.clip(min=1e-300))).sum(1)

    p, q = compute_histograms(first), compute_histograms(second)
    return float(np.mean(compute_entropies((p + q) / 2) - (compute_entropies(p) + compute_entropies(q)) / 2))


def plot_divergences(ranking: Ranking) -> Iterator[Plot]:
    """Plot the divergence between the features of consecutive segments, for the entries of `ranking`."""
    names = [get_domain_name(segment) for segment in ranking.protocol["segments"]]
    entries = [entry for entry in select_top_entries(ranking) if _load_analysis(entry, len(names) - 1)]
    if not entries or len(names) < 2:
        return
    figure, axes = create_axes(11, 4)
    for entry in entries:
        features = (_load_analysis(entry, index)["features"] for index in range(len(names)))
        axes.plot(
            [compute_js_divergence(*pair) for pair in pairwise(features)],
            marker=".",
            **get_line_style(ranking, entry),
        )
    set_domain_ticks(axes, range(len(names) - 1), [f"to {name}" for name in names[1:]])
    axes.set(ylabel="JS divergence", ylim=(0, None))
    add_legend(figure, axes)
    caption = "Jensen-Shannon divergence between the features of adjacent domains. Lower is more stable."
    yield Plot("divergence", caption, figure)


def plot_activation_maps(ranking: Ranking) -> Iterator[Plot]:
    """Plot Grad-CAM maps, masks and HOG targets on the last segment, for the best entries of `ranking`."""
    last = len(ranking.protocol["segments"]) - 1
    entries = [entry for entry in ranking.entries if not entry.is_source and _load_analysis(entry, last)]
    for index, entry in enumerate(entries[:MAX_PLOTTED_ENTRIES], 1):
        arrays = _load_analysis(entry, last)
        titles = {"images": "image", "activation_before": "CAM before", "activation_after": "CAM after"}
        titles |= {"mask": "masked patches", "hog": "HOG target"}
        columns = [name for name in titles if name in arrays]
        figure = Figure((1.9 * len(columns), 0.4 + 1.9 * len(arrays["images"])), layout="constrained")
        grid: Any = figure.subplots(len(arrays["images"]), len(columns), squeeze=False)
        for (row, column), axes in np.ndenumerate(grid):
            _draw_panel(
                axes, columns[column], arrays["images"][row].transpose(1, 2, 0), arrays[columns[column]][row]
            )
            axes.set(title=titles[columns[column]] if row == 0 else "", xticks=[], yticks=[])
        caption = (
            f"{entry.label} on the last domain: Grad-CAM for the predicted class before and after adapting, "
            "and for a ViT, the patches that ADMA's ranking would mask and their HOG targets."
        )
        yield Plot(f"activations-{index}", caption, figure)


def _draw_panel(axes: Any, kind: str, image: np.ndarray, values: np.ndarray) -> None:
    extent = {"extent": (0, image.shape[1], image.shape[0], 0)}
    axes.imshow(np.zeros_like(image) if kind == "hog" else image, **extent)
    if kind.startswith("activation"):
        axes.imshow(values, cmap="inferno", alpha=0.6, interpolation="bicubic", **extent)
    elif kind == "mask":
        axes.imshow(
            np.zeros(values.shape), cmap="gray", alpha=0.85 * values, interpolation="nearest", **extent
        )
    elif kind == "hog":
        bins, rows, columns = np.indices(values.shape).reshape(3, -1)
        cell_size = image.shape[0] / values.shape[1]
        angle = (bins + 0.5) * np.pi / len(values)
        centers = (np.stack([columns, rows], 1) + 0.5) * cell_size
        # `angle` is the gradient's direction, measured from the y axis. A stroke is perpendicular to it.
        half_stroke = np.stack([np.cos(angle), -np.sin(angle)], 1) * cell_size / 2
        strokes: Any = np.stack([centers - half_stroke, centers + half_stroke], 1)
        axes.add_collection(
            LineCollection(strokes, colors="w", alpha=values.ravel().clip(0, 1) ** 2, linewidths=0.7)
        )


def _load_analysis(entry: Entry, index: int) -> dict[str, np.ndarray]:
    paths = [
        path for run in entry.runs if (path := run.directory / ANALYSIS_DIRECTORY / f"{index}.npz").exists()
    ]
    return read_arrays(paths[0]) if paths else {}


ANALYSIS_PLOTS = (plot_divergences, plot_activation_maps)
