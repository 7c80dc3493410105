"""Render check.html, a self-contained page."""

import base64
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from tta_methods.data.overlays import build_palette
from tta_methods.diagnostics import check_summary
from tta_methods.diagnostics.check_result import CheckResult
from tta_methods.diagnostics.drift import DriftWindow
from tta_methods.diagnostics.labels import (
    NO_CLASS_NAME,
    UNRECOGNIZED_NAME,
    build_label_rows,
    get_unique_class_names,
)
from tta_methods.diagnostics.prediction_cache import NO_OVERLAY, PredictionCache
from tta_methods.io.files import hash_values
from tta_methods.ops.class_prior import MAX_CLASS_IMBALANCE, compute_class_imbalance
from tta_methods.registry import METHODS
from tta_methods.reporting.drawing import STYLE, create_axes, freeze_layout, write_page

MAX_GALLERY_IMAGES = 12
MAX_PLOTTED_CLASSES = 10  # the colors of matplotlib's cycle
MAX_LEGEND_CHARACTERS = 28
MAX_BIN_COUNT = 40
MIN_IMAGES_PER_BIN = 40
CHART_SIZE = (3.8, 2.3)  # in inches, without the legend; at 400 pixels, a point is about a pixel
LEGEND_ROW_HEIGHT = 0.2
CHART_DPI = 200
# Drawn on top, since a paused method has the same confidence.
SOURCE_LINE_STYLE = {"color": "black", "linestyle": "--", "zorder": 3}


@dataclass(frozen=True)
class LabelRequest:
    """What the page needs to ask for labels.

    Attributes:
        path: The CSV file to fill in.
        command: The command that evaluates the labels.
        previews: Uncropped JPEG files of the requested images, by name.
        storage_key: Identifies the stream among the labels that the browser stores.
    """

    path: Path
    command: str
    previews: Mapping[str, bytes]
    storage_key: str


def write_check_page(result: CheckResult, command: str, request: LabelRequest | None, path: Path) -> None:
    """Write the page for `result` to `path`, with the recommended `command` and any `request` for labels."""
    cache = result.cache
    with matplotlib.rc_context(STYLE):
        charts = [(text, _encode_png(figure)) for text, figure in _plot_charts(result, result.compared_index)]
    context = _build_overlays(cache) if cache.is_dense else _build_galleries(result, result.compared_index)
    if request and not cache.is_dense:
        context |= _build_label_form(result, request)
    methods = {candidate.method: METHODS[candidate.method] for candidate in cache.candidates[1:]}
    write_page(
        __package__,
        "check.html",
        path,
        result=result,
        summary=check_summary,
        command=command,
        request=request,
        charts=charts,
        methods={name: (method.__doc__ or "").strip().partition("\n")[0] for name, method in methods.items()},
        **context,
    )


def _build_label_form(result: CheckResult, request: LabelRequest) -> dict[str, Any]:
    cache = result.cache
    class_names = get_unique_class_names(cache.label_space)
    return {
        "requested": [
            {
                "name": cache.names[index],
                "jpeg": base64.b64encode(request.previews.get(cache.names[index], b"")).decode(),
                "suggested": sorted({class_names[i] for i in cache.predictions[:, index, 0] if i >= 0}),
            }
            for index in result.requested_indices
        ],
        "label_form": {
            "classes": sorted(class_names),
            "special": [[NO_CLASS_NAME, "None of these classes"], [UNRECOGNIZED_NAME, "Cannot tell"]],
            "known": build_label_rows(result.labels, [], cache.label_space),
            "fileName": request.path.name,
            "storageKey": f"tta_methods.check.{hash_values(request.storage_key, class_names)}",
        },
    }


def _get_thumbnail(cache: PredictionCache, index: int, overlay_index: int = NO_OVERLAY) -> dict[str, Any]:
    jpeg = base64.b64encode(cache.thumbnails.get((index, overlay_index), b"")).decode()
    return {"name": cache.names[index], "jpeg": jpeg}


def _get_thumbnail_indices(cache: PredictionCache, mask: np.ndarray) -> list[int]:
    return [index for index in cache.get_shuffled_indices(mask) if (index, NO_OVERLAY) in cache.thumbnails]


def _build_galleries(result: CheckResult, candidate_index: int) -> dict[str, Any]:
    cache = result.cache
    class_names = get_unique_class_names(cache.label_space)
    names = [*class_names, "no prediction"]  # index -1 marks non-finite logits
    predictions = cache.predictions[..., 0]
    source, adapted = predictions[0], predictions[candidate_index]
    requested = result.requested_indices
    changed_indices = _get_thumbnail_indices(cache, adapted != source)
    # Showing the predictions for a requested image would bias its label.
    changed_indices = [index for index in changed_indices if index not in requested]
    return {
        "candidate_label": cache.candidates[candidate_index].label,
        "changed": [
            _get_thumbnail(cache, index) | {"before": names[source[index]], "after": names[adapted[index]]}
            for index in changed_indices[:MAX_GALLERY_IMAGES]
        ],
        "dominant_class": _describe_dominant_class(result, class_names),
    }


def _describe_dominant_class(result: CheckResult, class_names: Sequence[str]) -> dict[str, Any] | None:
    cache = result.cache
    source = cache.predictions[0, :, 0]
    marginal = np.bincount(source.clip(0), minlength=len(class_names)) / len(source)
    if compute_class_imbalance(torch.from_numpy(marginal)) < MAX_CLASS_IMBALANCE:
        return None
    class_index = int(marginal.argmax())
    requested = result.requested_indices
    indices = [
        index for index in _get_thumbnail_indices(cache, source == class_index) if index not in requested
    ]
    return {
        "name": class_names[class_index],
        "fraction": marginal[class_index],
        "thumbnails": [_get_thumbnail(cache, index) for index in indices[:MAX_GALLERY_IMAGES]],
    }


def _build_overlays(cache: PredictionCache) -> dict[str, Any]:
    labels = [candidate.label for candidate in cache.candidates if candidate.is_in_first_pass]
    captions = {NO_OVERLAY: "the image"} | dict(enumerate(labels))
    class_names = cache.class_names
    colors = [f"#{color.tobytes().hex()}" for color in build_palette(class_names)]
    return {
        "overlays": [
            [_get_thumbnail(cache, index, overlay) | {"caption": text} for overlay, text in captions.items()]
            for index in sorted({index for index, _ in cache.thumbnails})
        ],
        "legend": [
            (class_names[index], colors[index]) for index in np.unique(cache.predictions) if index >= 0
        ],
    }


def _plot_charts(result: CheckResult, candidate_index: int) -> Iterator[tuple[str, Figure]]:
    cache = result.cache
    image_count = len(cache.names)
    bin_count = min(image_count, max(2, min(MAX_BIN_COUNT, image_count // MIN_IMAGES_PER_BIN)))
    bins = np.array_split(np.arange(image_count), bin_count)
    counts = np.bincount(cache.predictions[[0, candidate_index]].clip(0).ravel())
    classes = [index for index in np.argsort(-counts, kind="stable")[:MAX_PLOTTED_CLASSES] if counts[index]]
    for index in (0, candidate_index):
        yield (
            f"The classes that {cache.candidates[index].label} predicts along the stream.",
            _plot_class_distribution(cache, index, classes, bins),
        )
    yield (
        "Mean confidence along the stream. A more confident model need not be a more accurate one.",
        _plot_confidence(cache, bins),
    )
    if windows := result.drift_windows[1:] or result.drift_windows:
        yield (
            "The drift score of each window of consecutive images against the reference: about 0 without "
            "drift, and above 1 with significant drift.",
            _plot_drift_scores(windows, image_count),
        )


def _plot_class_distribution(
    cache: PredictionCache, candidate_index: int, classes: Sequence[int], bins: Sequence[np.ndarray]
) -> Figure:
    figure, axes = create_axes(*CHART_SIZE)
    predictions = cache.predictions[candidate_index]
    masks = {f"C{position}": predictions == index for position, index in enumerate(classes)}
    names = [cache.class_names[index] for index in classes]
    if (is_other := ~np.isin(predictions, classes)).any():
        masks["0.85"] = is_other
        names.append("all other classes")
    percentages = [[100 * mask[indices].mean() for indices in bins] for mask in masks.values()]
    edges = [edge for indices in bins for edge in (indices[0], indices[-1] + 1)]
    areas = axes.stackplot(edges, np.repeat(percentages, 2, axis=1), colors=list(masks))
    axes.set(xlabel="image", ylabel="% of predictions", xlim=(0, edges[-1]), ylim=(0, 100))
    _add_legend(figure, areas, names)
    return figure


def _add_legend(figure: Figure, artists: Sequence[Artist], names: Sequence[str]) -> None:
    """Add a legend below the axes, and enlarge `figure` by its height."""
    names = [name[:MAX_LEGEND_CHARACTERS] for name in names]
    column_count = 2 if max(map(len, names)) <= 20 else 1
    figure.set_figheight(CHART_SIZE[1] + LEGEND_ROW_HEIGHT * math.ceil(len(names) / column_count))
    figure.legend(artists, names, loc="outside lower left", ncols=column_count, frameon=False)


def _plot_confidence(cache: PredictionCache, bins: Sequence[np.ndarray]) -> Figure:
    figure, axes = create_axes(*CHART_SIZE)
    for index, (candidate, confidences) in enumerate(zip(cache.candidates, cache.confidences, strict=True)):
        style: dict[str, Any] = {"color": f"C{index - 1}"} if index else SOURCE_LINE_STYLE
        means = [100 * confidences[indices].mean() for indices in bins]
        axes.plot([indices.mean() for indices in bins], means, gid=candidate.label, **style)
    axes.set(xlabel="image", ylabel="confidence %", xlim=(0, len(cache.names)), ylim=(0, 100))
    _add_legend(figure, list(axes.lines), [str(line.get_gid()) for line in axes.lines])
    return figure


def _plot_drift_scores(windows: Sequence[DriftWindow], image_count: int) -> Figure:
    figure, axes = create_axes(*CHART_SIZE)
    edges = [edge for window in windows for edge in (window.start, window.stop)]
    axes.plot(edges, np.repeat([window.embedding_score for window in windows], 2), gid="embeddings")
    axes.plot(edges, np.repeat([window.pixel_score for window in windows], 2), gid="pixel statistics")
    axes.axhline(1, color="black", linestyle=":", gid="drift threshold")
    axes.set(
        xlabel="image", ylabel="drift score", xlim=(0, image_count), ylim=(min(0, axes.get_ylim()[0]), None)
    )
    _add_legend(figure, list(axes.lines), [str(line.get_gid()) for line in axes.lines])
    return figure


def _encode_png(figure: Figure) -> str:
    buffer = io.BytesIO()
    freeze_layout(figure, CHART_DPI)
    figure.savefig(buffer, format="png", dpi=CHART_DPI)
    return base64.b64encode(buffer.getvalue()).decode()
