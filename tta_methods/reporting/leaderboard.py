"""leaderboard.csv: one row per finished run."""

from pathlib import Path

from tta_methods.io.ownership import lock_output, warn_if_not_owned
from tta_methods.io.results import RESULT_FILE, read_valid_results
from tta_methods.reporting.columns import merge_columns
from tta_methods.reporting.output_kinds import LEADERBOARD
from tta_methods.reporting.ranking import Entry, Ranking, rank_individual_runs
from tta_methods.reporting.rendering import render_csv, write_text

LEADERBOARD_FILE = "leaderboard.csv"


def write_leaderboard(save_dir: Path) -> Path:
    """Rebuild the leaderboard from the results in `save_dir`, ranked per protocol. Return its path."""
    path = save_dir / LEADERBOARD_FILE
    with warn_if_not_owned(), lock_output(path, LEADERBOARD, wait=True):
        rankings = rank_individual_runs(read_valid_results(sorted(save_dir.glob(f"*/{RESULT_FILE}"))))
        rows = [_build_row(ranking, entry) for ranking in rankings for entry in ranking.entries]
        columns = [
            name
            for name in merge_columns(rows)
            if name == "gain" or any(row.get(name) is not None for row in rows)
        ]
        write_text(path, LEADERBOARD, render_csv(columns, rows))
    return path


def _build_row(ranking: Ranking, entry: Entry) -> dict[str, object]:
    run = entry.first_run
    return {
        "protocol": ranking.name,
        "rank": entry.rank,
        "method": entry.method,
        **ranking.task.format_csv_cells(entry.error, entry.domain_errors),
        "gain": entry.gain,
        "images_per_second": entry.images_per_second,
        "calibration_error": entry.calibration_error,
        **ranking.get_metric_cells(entry),
        "forgetting": entry.forgetting,
        "marks": "; ".join(entry.flags),
        "model": run.protocol["model"],
        "preprocessing": run.protocol["preprocessing"]["kind"],
        "samples": run.protocol["samples"],
        "batch_size": run.batch_size,
        "seed": run.seed,
        "precision": run.precision,
        "description": run.description,
        "run": run.directory.name,
    }
