"""Write the report: a self-contained HTML page, and its figures as PDF and PNG files."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from tta_methods.io.image_files import log_image_files
from tta_methods.io.ownership import lock_output, write_output
from tta_methods.reporting.analyses import ANALYSIS_PLOTS, plot_activation_maps
from tta_methods.reporting.drawing import STYLE, freeze_layout, write_page
from tta_methods.reporting.figures import SCORE_PLOTS, Plot
from tta_methods.reporting.logged_values import plot_logged_values
from tta_methods.reporting.output_kinds import FIGURE, REPORT_PAGE
from tta_methods.reporting.prediction_examples import plot_prediction_examples
from tta_methods.reporting.prose import format_caption, format_footnote, format_headline, format_title
from tta_methods.reporting.ranking import Ranking
from tta_methods.reporting.segmentation_figures import SEGMENTATION_PLOTS, plot_overlays
from tta_methods.reporting.tables import format_rows

REPORT_FILE = "report.html"
CSS_PIXELS_PER_INCH = 100
IMAGE_PLOTS = (plot_prediction_examples, plot_overlays, plot_activation_maps)  # these show input images


def write_report(rankings: Sequence[Ranking], directory: Path) -> Path:
    """Write report.html and figures/ for `rankings` in `directory`, and return the page's path."""
    page = directory / REPORT_FILE
    sections = []
    image_files: list[Path] = []
    with lock_output(page, REPORT_PAGE, wait=True), matplotlib.rc_context(STYLE):
        for ranking in rankings:
            task_plots = SEGMENTATION_PLOTS if ranking.task.is_dense else ()
            plotters = (
                *task_plots,
                plot_prediction_examples,
                *SCORE_PLOTS,
                plot_logged_values,
                *ANALYSIS_PLOTS,
            )
            figures = []
            for plotter in plotters:
                for plot in plotter(ranking):
                    paths = _get_figure_paths(plot, directory / "figures", ranking.name)
                    figures.append(_save_figure(plot, paths))
                    if plotter in IMAGE_PLOTS:
                        image_files += paths
            sections.append(
                {
                    "title": format_title(ranking),
                    "headline": format_headline(ranking),
                    "caption": format_caption(ranking),
                    "rows": format_rows(ranking),
                    "footnote": format_footnote(ranking),
                    "figures": figures,
                }
            )
        with write_output(page, REPORT_PAGE) as temporary:
            write_page(__package__, "page.html", temporary, sections=sections)
    if image_files:
        log_image_files([page, *image_files])
    return page


def _get_figure_paths(plot: Plot, directory: Path, protocol: str) -> list[Path]:
    stem = re.sub(r"[^\w-]", "_", f"{protocol}-{plot.name}")
    return [directory / f"{stem}.{suffix}" for suffix in ("pdf", "png")]


def _save_figure(plot: Plot, paths: Sequence[Path]) -> dict[str, str]:
    """Write the figure to each of `paths`, of which the last is the PNG file that the page embeds."""
    freeze_layout(plot.figure, STYLE["savefig.dpi"])
    for path in paths:
        with write_output(path, FIGURE, durable=False) as temporary:
            plot.figure.savefig(temporary)
    return {
        "name": plot.name,
        "caption": plot.caption,
        "png": base64.b64encode(paths[-1].read_bytes()).decode(),
        "width": str(round(CSS_PIXELS_PER_INCH * plot.figure.get_figwidth())),
    }
