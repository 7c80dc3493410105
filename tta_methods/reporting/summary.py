"""The table and the sentence that `tta-bench run` prints at its end."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from tta_methods.io.results import RunResult
from tta_methods.reporting.flags import list_qualifiers
from tta_methods.reporting.ranking import SOURCE, Baselines, Entry, Ranking
from tta_methods.reporting.rendering import render_prose
from tta_methods.tasks.task import TASKS


def format_comparison(results: Sequence[RunResult]) -> str:
    """Return a sentence that compares the other `results` with the first, or "" if that is not Source."""
    source, *entries = _create_entries(results)
    if not source.is_source or not entries:
        return ""
    comparisons = []
    for entry in entries:
        notes = list_qualifiers(entry.first_run)
        if len(source.domain_errors) > 1:
            better_count = sum(
                error < source.domain_errors[name] for name, error in entry.domain_errors.items()
            )
            notes.append(f"better on {better_count} of {len(source.domain_errors)} shifts")
        comparisons.append((entry, notes))
    return render_prose("comparison", task=TASKS[results[0].task], source=source, comparisons=comparisons)


def build_summary_table(results: Sequence[RunResult]) -> Group:
    """Return a table with a column for each of `results`, which share a protocol, and flags as footnotes."""
    task = TASKS[results[0].task]
    entries = _create_entries(results)
    table = Table(f"{task.metric} %", box=box.SIMPLE_HEAD)
    footnotes: list[Text] = []
    for entry in entries:
        title = entry.method
        if entry.flags:
            title += f" [{len(footnotes) + 1}]"
            footnotes.append(Text(f"{title}: {'; '.join(entry.flags)}"))
        table.add_column(Text("\n".join([title, *list_qualifiers(entry.first_run)])), justify="right")

    def add_row(title: str, values: Iterable[float | None], spec: str = ".1f", style: str = "") -> None:
        table.add_row(Text(title), *("" if v is None else format(v, spec) for v in values), style=style)

    for domain in entries[0].domain_errors:
        add_row(domain, (task.convert_to_score(entry.domain_errors[domain]) for entry in entries))
    table.add_section()
    last_round = results[0].segments[-1].round
    if task.is_dense and last_round > 1:
        for number in sorted({1, 2, last_round}):
            errors = (
                fmean(row.error for row in result.segments if row.round == number) for result in results
            )
            add_row(f"round {number}", map(task.convert_to_score, errors))
    add_row("mean", (task.convert_to_score(entry.error) for entry in entries), style="bold")
    if len(entries) > 1 and entries[0].gain is not None:
        add_row("gain over source", (entry.gain for entry in entries), "+.1f")
    if any(result.has_class_imbalance for result in results):
        add_row("balanced error", (entry.balanced_error for entry in entries))
    add_row("calibration error", (entry.calibration_error for entry in entries))
    for name in Ranking(entries).metric_names:
        add_row(name, (entry.metrics.get(name) for entry in entries), ".4g")
    if entries[0].forgetting is not None:
        add_row("forgetting", (entry.forgetting for entry in entries), "+.1f")
    add_row("images/s", (entry.images_per_second for entry in entries))
    return Group(table, *footnotes)


def _create_entries(results: Sequence[RunResult]) -> list[Entry]:
    baselines = Baselines([result for result in results if result.method == SOURCE])
    return [Entry(result.method, [result], baselines=baselines) for result in results]
