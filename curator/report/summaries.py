"""The cards that open the report. Each answers one question from a result that a command also prints."""

from collections.abc import Sequence
from dataclasses import dataclass

from curator.evaluation.measures import GroupMetrics
from curator.learners.gain import LabellingGain, read_comparisons
from curator.metrics.intervals import Interval
from curator.progress import format_count
from curator.report.calls import CallOverview
from curator.report.mistakes import SetMistakes
from curator.report.page import format_interval, format_percent
from curator.report.scorecard import Scorecard, SetResults
from curator.store.lineage import ModelRecord

_NOT_MEASURED, _TOO_FEW = "Not measured yet", "Too few trials to tell"
_LABELS_ADVICE = "This needs a model and labels of both classes: label a round, or `curator add FILE --to dev`."
_MAX_NAMED_CALLS = 3  # Display limit.


@dataclass(frozen=True)
class Summary:
    id: str
    question: str
    headline: str
    detail: str
    link: str | None = None
    """The id of the element that holds the audio."""


def summarize_progress(scorecard: Scorecard, candidate: ModelRecord | None) -> Summary:
    """`candidate` is the latest retrained model. Its validation answers if no set is large enough."""
    question = "progress", "Is the model getting better?"
    if results := _find_conclusive_set(scorecard):
        first, current = results.models[0], results.current
        subject = f"{'Held-out ' if results.is_pool else ''}EER on {_describe_set(results)}"
        if results.change is None:
            detail = f"{subject}: {format_interval(current.eer_interval)} %. There is no earlier model to compare with."
            return Summary(*question, f"EER {format_percent(current.eer)}", " ".join([detail, *current.notes]))
        subject = f"{subject}, from '{first.name}' to the active model"
        headline, detail = _describe_change(subject, first.evaluation.eer, current.eer, results.change)
        return Summary(*question, headline, " ".join([detail, *current.notes]))
    for row in read_comparisons(candidate) if candidate else []:
        if candidate and row.role not in ("base", "dev") and row.before is not None and row.change:
            subject = f"Cross-fitted EER on {row.set} ({row.trials:,}), from '{candidate.parent}' to '{candidate.name}'"
            return Summary(*question, *_describe_change(subject, row.before, row.after, row.change))
    return Summary(*question, *_explain_missing_result(scorecard))


def summarize_failures(scorecard: Scorecard, mistakes: Sequence[SetMistakes]) -> Summary:
    """`mistakes` is aligned with `scorecard.sets`, or empty."""
    question = "failures", "Where does it still fail?"
    if not (results := _find_conclusive_set(scorecard)):
        return Summary(*question, *_explain_missing_result(scorecard))
    index, worst, point = scorecard.sets.index(results), results.current.worst_group, results.current.at_model_threshold
    link = f"mistakes-{index}" if mistakes and mistakes[index].clips else None
    if worst and worst.column in results.breakdowns and worst.metrics.eer:
        description = _describe_group(worst.column, worst.name, worst.metrics, results)
        detail = f"On {results.name}, the worst group is {description}."
        groups = [(column, group) for column, members in results.breakdowns.items() for group in members]
        column, group = max(groups, key=lambda pair: pair[1].metrics.eer_interval.low)
        if group.metrics.eer_interval.low > worst.metrics.eer_interval.low:
            detail += f" Better established is {_describe_group(column, group.name, group.metrics, results)}."
        headline = f"{worst.column} {worst.name}: {format_percent(worst.metrics.eer)} EER"
        return Summary(*question, headline, detail, link)
    assert point  # A model's evaluation always has one.
    detail = (
        f"On {_describe_set(results)}, it accepts {format_percent(point.spoofs_accepted)} of spoofs "
        f"({format_interval(point.spoofs_accepted_interval)}) and rejects {format_percent(point.real_rejected)} of "
        f"bona fide speech ({format_interval(point.real_rejected_interval)})."
    )
    if point.real_rejected > point.spoofs_accepted:
        return Summary(*question, f"Rejects {format_percent(point.real_rejected, 0)} of bona fide", detail, link)
    if point.spoofs_accepted:
        return Summary(*question, f"Accepts {format_percent(point.spoofs_accepted, 0)} of spoofs", detail, link)
    return Summary(*question, f"No error in {_count_units(results)}", detail)


def summarize_gain(gain: LabellingGain) -> Summary:
    return Summary("gain", "Is another round worth it?", gain.answer.capitalize(), gain.why)


def summarize_calls(calls: CallOverview) -> list[Summary]:
    return [_summarize_prevalence(calls), _summarize_review(calls), _summarize_rejection(calls)]


def _summarize_prevalence(calls: CallOverview) -> Summary:
    question = "prevalence", "How many calls are spoofed?"
    found = f"Labelled spoofed so far: {calls.spoofed_count:,}."
    if not (result := calls.prevalence):
        return Summary(*question, _NOT_MEASURED, calls.prevalence_error)
    estimate, low, high = (round(fraction * result.total) for fraction in (result.estimate, result.low, result.high))
    if not result.is_estimated:
        headline = f"{'At least ' if low < high else ''}{low:,} of {result.total:,}"
        return Summary(*question, headline, " ".join([found, *result.notes]))
    detail = f"{format_percent(result.estimate)} of calls; the 95 % interval is {low:,} to {high:,} calls. {found}"
    return Summary(*question, f"About {estimate:,} of {result.total:,}", " ".join([detail, *result.notes]))


def _summarize_review(calls: CallOverview) -> Summary:
    question = "review-summary", "Which should be heard first?"
    if not (names := [clip.name for clip in calls.review_clips[:_MAX_NAMED_CALLS]]):
        return Summary(*question, "None", "Every scored call is labelled.")
    detail = f"Then {' and '.join(names[1:])}. " if names[1:] else ""
    detail += "The lowest scores, leaving out calls that are already labelled spoofed or labelled in full."
    if calls.unscored_count:
        detail += f" {calls.unscored_count:,} segments have no score yet: run `curator score`."
    return Summary(*question, names[0], detail, "review")


def _summarize_rejection(calls: CallOverview) -> Summary:
    question = "rejection", "How many real callers would be flagged?"
    flagged = f"The model flags {'' if calls.is_complete else 'at least '}{format_count(calls.flagged_count, 'call')}"
    flagged += f" of the pool's {calls.ranked_count:,}." if calls.is_complete else " in the pool."
    if not (rejection := calls.rejection):
        return Summary(*question, _NOT_MEASURED, f"This needs calls that are known to be real. {flagged}")
    detail = f"The 95 % interval is {format_interval(rejection.interval)} %, on {rejection.source}. {flagged}"
    return Summary(*question, format_percent(rejection.rate), detail)


def _find_conclusive_set(scorecard: Scorecard) -> SetResults | None:
    return next((results for results in scorecard.sets if results.current.is_conclusive), None)


def _explain_missing_result(scorecard: Scorecard) -> tuple[str, str]:
    if not scorecard.sets:
        return _NOT_MEASURED, next(iter(scorecard.failures.values()), _LABELS_ADVICE)
    results = scorecard.sets[0]
    counts = f"{results.current.bonafide:,} bona fide and {results.current.spoof:,} spoofed {results.unit}s"
    return _TOO_FEW, f"'{results.name}' has only {counts}. Label more, or `curator add FILE --to dev`."


def _count_units(results: SetResults) -> str:
    return format_count(results.current.bonafide + results.current.spoof, results.unit)


def _describe_set(results: SetResults) -> str:
    return f"{results.name} ({_count_units(results)})"


def _describe_change(subject: str, before: float, after: float, change: Interval) -> tuple[str, str]:
    answer = "Yes" if change.high < 0 else "No" if change.low > 0 else "Cannot tell"
    headline = f"{answer}: {format_percent(before)} \N{RIGHTWARDS ARROW} {format_percent(after)}"
    return headline, f"{subject}: {format_interval(change, '+')} points (95 %, paired)."


def _describe_group(column: str, name: str, metrics: GroupMetrics, results: SetResults) -> str:
    size = format_count(metrics.bonafide + metrics.spoof, results.unit)
    return f"{column} {name}, at {format_percent(metrics.eer)} ({format_interval(metrics.eer_interval)}; {size})"
