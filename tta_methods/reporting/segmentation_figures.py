"""Plots of segmentation results."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tta_methods.data.overlays import build_palette, draw_overlay
from tta_methods.reporting.drawing import add_legend, create_axes
from tta_methods.reporting.figures import (
    Plot,
    draw_heat_map,
    get_line_style,
    load_stored_predictions,
    select_top_entries,
    set_domain_ticks,
)
from tta_methods.reporting.ranking import Entry, Ranking

MAX_OVERLAY_ENTRIES = 3
MAX_LEGEND_CLASSES = 40


def plot_stream_ious(ranking: Ranking) -> Iterator[Plot]:
    """Plot the mIoU of each segment, for the entries of `ranking`."""
    figure, axes = create_axes(11, 4.2)
    for entry in select_top_entries(ranking):
        ious = [[row.miou for row in run.segments] for run in entry.runs]
        # A sampled mix can leave a domain out under one seed.
        axes.plot(
            np.array([curve for curve in ious if len(curve) == len(ious[0])], float).mean(0),
            marker=".",
            **get_line_style(ranking, entry),
        )
    names = [row.corruption for row in ranking.entries[0].first_run.segments]
    set_domain_ticks(axes, range(len(names)), names)
    axes.set(ylabel="mIoU %")
    add_legend(figure, axes)
    yield Plot("stream", "mIoU of each segment along the stream.", figure)


def plot_class_ious(ranking: Ranking) -> Iterator[Plot]:
    """Plot the IoU by entry of `ranking` and by class."""
    errors = np.array([[*(100 - _compute_mean_class_ious(entry)), entry.error] for entry in ranking.entries])
    figure = draw_heat_map(ranking, ranking.protocol["classes"], errors)
    yield Plot("classes", "IoU by class, over the segments that label or predict it.", figure)


def _compute_mean_class_ious(entry: Entry) -> np.ndarray:
    ious = np.array([row.iou for run in entry.runs for row in run.segments], float)
    return np.ma.masked_invalid(ious).mean(0).filled(np.nan)


def plot_overlays(ranking: Ranking) -> Iterator[Plot]:
    """Plot the stored example images with their labels and the predictions of the entries of `ranking`."""
    source = [entry for entry in ranking.entries if entry.is_source][:1]
    best = [entry for entry in ranking.entries if not entry.is_source][:MAX_OVERLAY_ENTRIES]
    stored = [
        (entry.short_label, files[0])
        for entry in source + best
        if (files := [arrays for arrays in load_stored_predictions(entry) if "shown_images" in arrays])
    ]
    if not stored:
        return
    _, first = stored[0]
    classes = ranking.protocol["classes"]
    images = first["shown_images"]
    colors = build_palette(classes)
    columns = [("image", np.full_like(first["shown_labels"], -1)), ("labels", first["shown_labels"])]
    # Under a shuffle, another seed shows other images.
    columns += [
        (name, arrays["shown_predictions"])
        for name, arrays in stored
        if np.array_equal(arrays["shown_images"], images)
    ]
    height = 2.3 * images.shape[1] / images.shape[2]
    figure = Figure((2.3 * len(columns), 1 + height * len(images)), layout="constrained")
    grid: Any = figure.subplots(len(images), len(columns), squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        title, maps = columns[column]
        axes.imshow(draw_overlay(images[row], maps[row], colors))
        axes.set(
            title=title if row == 0 else "", ylabel=str(first["shown_domains"][row]) if column == 0 else ""
        )
        axes.set(xticks=[], yticks=[])
    areas = np.bincount(np.concatenate([maps[maps >= 0] for _, maps in columns]))
    legend_classes = sorted(index for index in np.argsort(-areas)[:MAX_LEGEND_CLASSES] if areas[index])
    patches = [Patch(color=colors[index] / 255) for index in legend_classes]
    options: Any = {"loc": "outside lower center", "ncols": 2 * len(columns) - 1, "frameon": False}
    figure.legend(patches, [classes[index] for index in legend_classes], **options)
    yield Plot("overlays", "The middle image of each domain, as predicted in its last round.", figure)


SEGMENTATION_PLOTS = (plot_stream_ious, plot_class_ious, plot_overlays)
