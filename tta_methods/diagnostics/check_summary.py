"""The result of `check` as sentences, as tables and as the content of check.json."""

from dataclasses import asdict
from typing import Any

from tta_methods.diagnostics.check_result import CheckResult, Metric
from tta_methods.diagnostics.deferral import MIN_LOSS, MIN_RECOVERED_FRACTION, get_skip_reason
from tta_methods.diagnostics.drift import FALSE_ALARM_RATE
from tta_methods.diagnostics.gain_estimation import MIN_RELEVANT_GAIN, Gain
from tta_methods.diagnostics.labels import get_unique_class_names
from tta_methods.diagnostics.metric_estimation import Estimate, Scores

FORMAT_VERSION = 2
RECOMMENDED_MARK = " (recommended)"
Table = list[dict[str, str]]  # rows, by column title
SKIP_EXPLANATIONS = {
    "no_shift": "no shift was found",
    "no_labels": "the requested labels will show whether that is worth the cost",
    "small_loss": f"Source loses under {MIN_LOSS:g} points on this stream",
    "sufficient_gain": f"a candidate recovers {100 * MIN_RECOVERED_FRACTION:g} % or more of Source's loss",
    "implausible_prior": "the labels rule out that prior",
}


def get_metric_name(result: CheckResult, metric: Metric | None = None) -> str:
    """Return the name in text of `metric`, by default of the one that decides `result`."""
    if (metric or result.metric) == "balanced_accuracy":
        return "balanced accuracy"
    return "pixel accuracy" if result.cache.is_dense else "accuracy"


def describe_verdict(result: CheckResult) -> str:
    """Return the verdict of `result` and its evidence as sentences."""
    describe = {"helps": _describe_gain, "no_gain": _describe_no_gain}.get(result.verdict, _describe_unclear)
    sentences = [describe(result), _describe_majority_baseline(result)]
    sentences.insert(0 if result.needs_retraining else len(sentences), _describe_shortfall(result))
    return " ".join(
        filter(None, [*sentences, _describe_unused_labels(result), _describe_unrecognized(result)])
    )


def _describe_gain(result: CheckResult) -> str:
    gain = result.gains[result.selected_index - 1]
    label = result.selected_candidate.label
    amount = f"{gain.estimate:.1f} points of {get_metric_name(result)}"
    if not gain.is_exact:
        opening = "Until then, adapting helps" if result.needs_retraining else "Adapting helps"
        return (
            f"{opening}. By {len(result.sample.used_indices)} labels, {label} gains "
            f"{amount} (95 % interval: {gain.low:.1f} to {gain.high:.1f})."
        )
    return (
        f"{'Until then, adapting' if result.needs_retraining else 'Adapting'} helps on these "
        f"{len(result.cache.names)} images: {label} gains exactly {amount}, "
        f"since every image whose prediction it changes is labelled. {_describe_new_images(result, gain)}"
    )


def _describe_no_gain(result: CheckResult) -> str:
    gains = result.gains
    subject = "no method that ran" if result.cache.skipped_candidates else "no method"
    conclusion = (
        f"On these {len(result.cache.names)} images, {subject} gains {MIN_RELEVANT_GAIN:g} point or more"
    )
    max_changed = max(gain.changed for gain in gains)
    new_images = _describe_new_images(result, max(gains, key=lambda gain: gain.high))
    if not max_changed:
        return f"{conclusion}: none changes a prediction. {new_images}"
    if all(gain.is_exact for gain in gains):
        best_gain = max(gain.estimate or 0 for gain in gains)
        amount = f"{best_gain:+.2f} points of {get_metric_name(result)}"
        return f"{conclusion}: the best result is exactly {amount}. {new_images}"
    if label_count := len(result.sample.used_indices):
        return f"{conclusion} of {get_metric_name(result)}, by {label_count} labels and with 95 % confidence."
    return f"{conclusion}: none changes more than {max_changed:.2f} % of the predictions."


def _describe_new_images(result: CheckResult, gain: Gain) -> str:
    interval = f"{gain.low:+.1f} to {gain.high:+.1f}"
    if result.applies_to_new_images:
        return f"For new images like these, the 95 % interval is {interval}."
    return f"These are too few images to tell whether it helps on new ones (95 % interval: {interval})."


def _describe_unclear(result: CheckResult) -> str:
    opening = "It is unclear whether adapting helps"
    if result.unclear_reason == "unrecognized_images":
        return f"{opening}: that depends on the images that have no class."
    if result.unclear_reason == "too_few_labels":
        label_count = len(result.sample.used_indices)
        text = f"{opening} in {get_metric_name(result)}: {label_count} labels are too few to tell."
        unseen_count = len(result.cache.class_names) - len(result.class_frequencies)
        if result.metric == "accuracy" or not unseen_count:
            return text
        return (
            f"{text} They lack {unseen_count} of the model's classes. If those never occur, list the others "
            "with --classes, or use --metric accuracy."
        )
    if result.unclear_reason == "incomplete_sample":
        return "There is no verdict: the labels cover neither the requested sample nor all images."
    return (
        f"{opening}. The methods change up to {max(gain.changed for gain in result.gains):.0f} % of the "
        "predictions, and only labels can show whether that is for the better."
    )


def _describe_majority_baseline(result: CheckResult) -> str:
    if not result.majority_scores:
        return ""
    scores, baseline = result.scores[result.selected_index], result.majority_scores.accuracy
    subject = "Its" if result.verdict == "helps" else f"With {result.selected_candidate.label}, the"
    text = (
        f"{subject} {get_metric_name(result, 'accuracy')} is {scores.accuracy.estimate:.1f} % "
        f"and the balanced accuracy {scores.balanced_accuracy.estimate:.1f} %."
    )
    if scores.accuracy.estimate >= baseline.estimate or len(result.class_frequencies) == 1:
        return text
    name = result.cache.class_names[next(iter(result.class_frequencies))]
    return f"{text} Always predicting {name!r} would be more accurate, at {baseline.estimate:.1f} %."


def _describe_shortfall(result: CheckResult) -> str:
    shortfall = result.shortfall
    if not shortfall:
        return ""
    comparison = (
        f"{shortfall.best.estimate:.1f} % {get_metric_name(result, shortfall.metric)}, against "
        f"{shortfall.reference.estimate:.1f} % on {_get_reference_name(result)}"
    )
    subject = "best candidate that ran" if result.cache.skipped_candidates else "best candidate"
    if shortfall.is_significant:
        return f"Adapting is not enough: retrain the model. Even the {subject} has {comparison}."
    return f"The {subject} has {comparison}, but the labels are too few to tell whether to retrain."


def _get_reference_name(result: CheckResult) -> str:
    return "held-out images" if result.reference and result.reference.is_held_out else "the reference images"


def _describe_unused_labels(result: CheckResult) -> str:
    sample, label_count = result.sample, len(result.labels_by_index)
    unused_count = label_count - len(sample.used_indices)
    if not unused_count:
        return ""
    explanation = (
        f"{unused_count} of the {label_count} labels are not used: selected or skipped "
        "images would bias the estimate, so only fully labelled rounds of the random sample count."
    )
    if not result.requested_indices:
        return explanation
    strata = sample.pending_strata
    return (
        f"{explanation} Round {strata[0].round_count + 1} lacks {len(result.requested_indices)} "
        f"of its {sum(stratum.next_round_size for stratum in strata)} labels."
    )


def _describe_unrecognized(result: CheckResult) -> str:
    if not (image_count := len(result.unrecognized_indices)):
        return ""
    return (
        f'The figures leave out the images marked "cannot tell" ({image_count}), '
        "and the verdict allows for any class that those may have."
    )


def describe_skipped_candidates(result: CheckResult) -> str:
    """Return which candidates of `result` have not run, and why; empty if all have."""
    labels_by_reason: dict[Any, list[str]] = {}
    for candidate in result.cache.skipped_candidates:
        labels_by_reason.setdefault(get_skip_reason(result, candidate), []).append(candidate.label)
    clauses = [f"{', '.join(labels)} ({SKIP_EXPLANATIONS[key]})" for key, labels in labels_by_reason.items()]
    return f"Not run: {'; '.join(clauses)}. The methods named in --methods always run." if clauses else ""


def describe_command_purpose(result: CheckResult) -> str:
    """Return what the command that `result` recommends is for."""
    if result.needs_retraining:
        return "Until the model is retrained"
    return {"helps": "Adapt", "no_gain": "Predict without adapting", "unclear": "Predict safely meanwhile"}[
        result.verdict
    ]


def describe_reference(result: CheckResult) -> str:
    """Return what the reference scores of `result` lack, or an empty string."""
    if not result.reference:
        return "" if result.cache.is_dense else "To learn whether to retrain, give held-out images as --val."
    if result.reference.is_held_out:
        return ""
    return "If the model was trained on the reference, that score is too high: give other images as --val."


def describe_drift(result: CheckResult) -> str:
    """Return where and in which features the stream of `result` drifted; empty without a reference."""
    if not result.drift_windows:
        return ""
    rate = f"The test raises a false alarm in at most {100 * FALSE_ALARM_RATE:g} % of checks."
    if not result.has_drifted:
        return f"No drift from the reference was found. {rate}"
    ranges: list[list[int]] = []
    for window in (window for window in result.drift_windows[1:] if window.has_drifted):
        if ranges and ranges[-1][1] == window.start:
            ranges[-1][1] = window.stop
        else:
            ranges.append([window.start, window.stop])
    names = result.cache.names
    if ranges in ([], [[0, len(names)]]):
        location = "as a whole"
    else:
        location = " and ".join(f"from {names[start]} to {names[stop - 1]}" for start, stop in ranges)
    features = []
    if any(window.embedding_score > 1 for window in result.drift_windows):
        features.append("the model's embeddings")
    if any(window.pixel_score > 1 for window in result.drift_windows):
        features.append("the pixel statistics")
    evidence = " and in ".join(features)
    return f"The stream has drifted from the reference {location}. That shows in {evidence}. {rate}"


def build_gain_table(result: CheckResult) -> Table:
    """Return a row for each candidate of `result` after Source."""
    rows = []
    cache = result.cache
    for index, (candidate, gain) in enumerate(zip(cache.candidates[1:], result.gains, strict=True), 1):
        row = {"Method": _get_row_label(result, index)}
        if any(gain.labels for gain in result.gains):
            estimate = "unknown" if gain.estimate is None else f"{gain.estimate:+.1f}"
            row["Gain"] = f"{estimate} (exact)" if gain.is_exact else estimate
            row["95 % interval"] = f"{gain.low + 0:+.1f} to {gain.high:+.1f}"
        row["Predictions changed"] = f"{gain.changed:.1f} %"
        row["Predicted by the method"] = (
            f"{100 - 100 * cache.source_prediction_counts[index] / len(cache.names):.0f} %"
        )
        if any(cache.source_data_flags):
            row["Source data"] = "yes" if cache.source_data_flags[index] else "no"
        if any(result.departures.values()):
            row["Modified"] = ", ".join(result.departures[candidate])
        rows.append(row)
    return rows


def build_score_table(result: CheckResult) -> Table:
    """Return the accuracy and balanced accuracy of each candidate of `result`, and of the baselines."""
    rows = [(_get_row_label(result, index), scores) for index, scores in enumerate(result.scores)]
    if result.majority_scores:
        name = result.cache.class_names[next(iter(result.class_frequencies))]
        rows.append((f"always {name!r} (majority class)", result.majority_scores))
    if result.reference_scores:
        rows.append((f"source on {_get_reference_name(result)}", result.reference_scores))
    return [
        {
            "Method": label,
            f"{get_metric_name(result, 'accuracy').capitalize()} %": _format_estimate(scores.accuracy),
            "Balanced accuracy %": _format_estimate(scores.balanced_accuracy),
        }
        for label, scores in rows
    ]


def build_recall_table(result: CheckResult) -> Table:
    """Return a row for each labeled class of `result`, starting with the most frequent one."""
    if not result.scores:
        return []
    columns = {result.cache.candidates[i].label: result.scores[i] for i in (0, result.compared_index)}
    if result.reference_scores:
        columns[f"source on {_get_reference_name(result)}"] = result.reference_scores
    names = get_unique_class_names(result.cache.label_space)
    return [
        {"Class": names[index], "Share %": _format_estimate(frequency)}
        | {
            f"Recall %, {label}": _format_estimate(scores.recall.get(index))
            for label, scores in columns.items()
        }
        for index, frequency in result.class_frequencies.items()
    ]


def _get_row_label(result: CheckResult, index: int) -> str:
    is_recommended = index == result.selected_index and result.verdict != "unclear"
    return result.cache.candidates[index].label + (RECOMMENDED_MARK if is_recommended else "")


def _format_estimate(value: Estimate | None) -> str:
    return f"{value.estimate:.1f} ({value.low:.0f} to {value.high:.0f})" if value else "unknown"


def build_record(result: CheckResult, arguments: list[str]) -> dict[str, Any]:
    """Return the content of check.json for `result`, with the recommended `arguments` of `adapt`."""
    cache = result.cache
    names = get_unique_class_names(cache.label_space)

    def convert_scores(scores: Scores | None) -> dict[str, Any] | None:
        if not scores:
            return None
        return {
            "accuracy": scores.accuracy._asdict(),
            "balanced_accuracy": scores.balanced_accuracy._asdict(),
            "recall": {names[index]: value._asdict() for index, value in scores.recall.items()},
        }

    scores = list(map(convert_scores, result.scores)) or [None] * len(cache.candidates)
    rows = zip(cache.candidates[1:], result.accuracy_gains, result.balanced_gains, scores[1:], strict=True)
    return {
        "format_version": FORMAT_VERSION,
        "verdict": result.verdict,
        "needs_retraining": result.needs_retraining,
        "metric": result.metric,
        "summary": describe_verdict(result),
        "unclear_reason": result.unclear_reason,
        "applies_to_new_images": result.applies_to_new_images,
        "drifted": result.has_drifted,
        "arguments": arguments,
        "model": cache.architecture,
        "images": len(cache.names),
        "unreadable_images": cache.unreadable_count,
        "labels": len(result.labels_by_index),
        "used_labels": len(result.sample.used_indices),
        "unrecognized_images": len(result.unrecognized_indices),
        "class_frequencies": {names[i]: value._asdict() for i, value in result.class_frequencies.items()},
        "source_scores": scores[0],
        "majority_scores": convert_scores(result.majority_scores),
        "reference_scores": convert_scores(result.reference_scores),
        "is_reference_held_out": result.reference and result.reference.is_held_out,
        "candidates": [
            asdict(candidate) | asdict(gain) | {"balanced_gain": asdict(balanced_gain), "scores": values}
            for candidate, gain, balanced_gain, values in rows
        ],
        "skipped_candidates": [
            asdict(candidate) | {"reason": get_skip_reason(result, candidate)}
            for candidate in cache.skipped_candidates
        ],
        "stretches": [
            {
                "start": window.start,
                "stop": window.stop,
                "content": window.embedding_score,
                "look": window.pixel_score,
            }
            for window in result.drift_windows
        ],
    }
