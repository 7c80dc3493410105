"""Galleries of images whose predictions adaptation corrected, and of those that it made incorrect."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from tta_methods.io.results import SAMPLES_FILE, read_arrays, select_evenly_spaced
from tta_methods.reporting.figures import Plot
from tta_methods.reporting.intervals import RunPredictions, load_run_predictions
from tta_methods.reporting.ranking import Ranking

COLUMN_COUNT = 8
MAX_PLOTTED_ENTRIES = 3
MAX_NAME_LENGTH = 18
MAX_SINGLE_LINE_LENGTH = 14
# The plot's name, the change in correctness, the number of rows, and the caption's predicate.
GALLERIES = (
    ("corrections", 1, 2, "corrected {} images that Source misclassified"),
    ("regressions", -1, 1, "misclassified {} images that Source classified correctly"),
)


def plot_prediction_examples(ranking: Ranking) -> Iterator[Plot]:
    """Plot the images of Source's samples.npz on which the best entries of `ranking` differ from Source."""
    source_runs = [run for entry in ranking.entries if entry.is_source for run in entry.runs]
    source = next((run for run in source_runs if (run.directory / SAMPLES_FILE).exists()), None)
    if not (source and (before := load_run_predictions(source))):
        return
    samples = read_arrays(source.directory / SAMPLES_FILE)
    entries = [entry for entry in ranking.entries if not entry.is_source]
    for number, entry in enumerate(entries[:MAX_PLOTTED_ENTRIES], 1):
        candidates = map(load_run_predictions, entry.runs)
        after = next((run for run in candidates if run and run.is_paired_with(before)), None)
        if after is None:
            continue
        for name, change, row_count, predicate in GALLERIES:
            is_changed = after.is_correct - before.is_correct == change
            indices = np.flatnonzero(is_changed[samples["places"]])
            if len(indices):
                caption = (
                    f"{entry.label} {predicate.format(is_changed.sum())}. "
                    "Each title has Source's prediction, and then the adapted one."
                )
                selected = select_evenly_spaced(indices, row_count * COLUMN_COUNT)
                yield Plot(f"{name}-{number}", caption, _draw_gallery(samples, selected, before, after))


def _draw_gallery(
    samples: dict[str, np.ndarray], indices: np.ndarray, before: RunPredictions, after: RunPredictions
) -> Figure:
    row_count = math.ceil(len(indices) / COLUMN_COUNT)
    class_names = [*samples["classes"], "non-finite"]  # non-finite logits are stored as the class −1
    jpeg_files = np.split(samples["jpegs"], samples["ends"])
    figure = Figure((11, 1.9 * row_count), layout="constrained")
    grid: Any = figure.subplots(row_count, COLUMN_COUNT, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, index in zip(grid.flat, indices, strict=False):
        stream_index = samples["places"][index]
        old, new = (_truncate_name(class_names[run.predictions[stream_index]]) for run in (before, after))
        separator = "\n" if len(old + new) > MAX_SINGLE_LINE_LENGTH else " "
        axes.imshow(Image.open(io.BytesIO(jpeg_files[index].tobytes()), formats=["JPEG"]))
        axes.set_title(f"{_truncate_name(samples['domains'][index])}\n{old} →{separator}{new}", fontsize=9)
    return figure


def _truncate_name(name: str) -> str:
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 1]}…"
