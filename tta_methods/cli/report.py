"""Plot finished runs, as one HTML page and as figure files."""

from argparse import Namespace

from tta_methods.cli.leaderboard import add_arguments

__all__ = ["add_arguments", "main"]


def main(arguments: Namespace) -> None:
    """Run `tta-bench report` with the parsed `arguments`."""
    from tta_methods.console import logger
    from tta_methods.io.image_files import find_image_files, log_image_files
    from tta_methods.io.results import load_results
    from tta_methods.reporting.ranking import rank_runs
    from tta_methods.reporting.report_page import write_report

    runs = load_results(*arguments.directories)
    rankings = rank_runs(runs, arguments.against)
    print("Wrote", write_report(rankings, arguments.out or arguments.directories[0]))
    image_files = find_image_files(run.directory for run in runs)
    log_image_files(image_files)
    if not image_files:
        logger.info(
            "The report has no example images, because no run stored any. To store them, repeat a run as: "
            "tta-bench run --cfg RUN_DIRECTORY/config.yaml TEST.WITH_SOURCE True TEST.REPORT True"
        )
