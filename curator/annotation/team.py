"""Annotator statistics: answer rates, errors on gold items, and the estimated time remaining."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from curator.context import Context
from curator.labels.state import AnnotatorStatistics, LabelState
from curator.store.database import get_fact, set_fact
from curator.types import CLASS_NAMES, SKIPPED, VERDICTS, QueueItem

_MAX_ANSWER_GAP = timedelta(minutes=5)  # a longer gap between two answers is not working time; a heuristic
_MIN_GAP_COUNT = 3  # gaps required to report a rate; a heuristic
_RECENT_GAP_COUNT = 100  # the rate is averaged over this many of the latest gaps; a heuristic
_ACTIVITY_WINDOW = timedelta(hours=1)  # the team rate omits annotators idle for this long before the latest answer
_HOUR = timedelta(hours=1)
_ROSTER_FACT = "roster"  # key of the annotators at the latest push, and of the number of skips that it knew


@dataclass(frozen=True)
class GoldErrors:
    wrong: int
    total: int


@dataclass(frozen=True, kw_only=True)
class AnnotatorProgress(AnnotatorStatistics):
    per_hour: float | None
    """Recent answers per hour of work in Label Studio."""
    gold_errors: dict[str, GoldErrors]
    """By the gold item's true class."""
    trusted: bool
    """All of this annotator's votes are trusted labels, so the reliability estimate is unused."""


@dataclass(frozen=True)
class TeamProgress:
    annotators: list[AnnotatorProgress]
    votes_left: int  # without those that no annotator can give
    seconds_left: float | None  # at the current rates of the recently active annotators
    blocked_items: int  # pending items that every annotator has answered or skipped
    needs_push: bool  # an item was skipped after the latest push, which would give it to another annotator


def _compute_hourly_rate(times: list[datetime]) -> float | None:
    gaps = [end - start for start, end in pairwise(times) if end - start < _MAX_ANSWER_GAP][-_RECENT_GAP_COUNT:]
    duration = sum(gaps, timedelta())
    return len(gaps) * _HOUR / duration if len(gaps) >= _MIN_GAP_COUNT and duration else None


def _collect_answer_times(state: LabelState) -> dict[str, list[datetime]]:
    """Return the time of each answer's first version in Label Studio. Rows of a table have only an import time."""
    originals = {vote.origin: vote for vote in reversed(state.history) if vote.task and vote.verdict in VERDICTS}
    times = defaultdict(list)
    for vote in sorted(originals.values(), key=lambda vote: vote.said_at):
        times[vote.annotator].append(vote.said_at)
    return times


def _count_gold_errors(state: LabelState, annotator: str) -> dict[str, GoldErrors]:
    confusion = Counter(
        (truth, vote.verdict)
        for content_key, truth in state.gold_labels.items()
        for vote in state.get_votes(content_key)
        if vote.annotator == annotator and (content_key in state.train_gold_labels or not vote.trusted)
    )
    totals = {truth: sum(confusion[truth, verdict] for verdict in CLASS_NAMES) for truth in CLASS_NAMES}
    return {truth: GoldErrors(total - confusion[truth, truth], total) for truth, total in totals.items()}


def list_excluded_annotators(state: LabelState, items: Sequence[QueueItem]) -> list[set[str]]:
    """Return, for each of `items`, the annotators who have voted on it or skipped it."""
    skipped_by = defaultdict(set)
    for annotation in state.latest.values():
        if annotation.verdict == SKIPPED:
            skipped_by[annotation.round, annotation.content_key].add(annotation.annotator)
    return [
        {vote.annotator for vote in state.get_votes(item.content_key)} | skipped_by[item.round, item.content_key]
        for item in items
    ]


def _count_skips(state: LabelState) -> int:
    return sum(annotation.verdict == SKIPPED for annotation in state.history)


def save_roster(context: Context, state: LabelState, annotators: list[str]) -> None:
    """Store what `read_team_progress` needs to know of the server."""
    with context.db.write() as tx:
        set_fact(tx, _ROSTER_FACT, {"annotators": annotators, "skip_count": _count_skips(state)})


def read_team_progress(context: Context, state: LabelState) -> TeamProgress:
    """Return the progress of the annotators of the latest push. This makes no request to the server."""
    with context.db.read() as tx:
        roster = get_fact(tx, _ROSTER_FACT)
    if not roster:
        return compute_team_progress(state)
    return compute_team_progress(state, roster["annotators"], has_new_skip=_count_skips(state) > roster["skip_count"])


def compute_team_progress(
    state: LabelState, roster: Collection[str] = (), *, has_new_skip: bool = False
) -> TeamProgress:
    """An empty `roster` means that the annotators are unknown, so that every missing vote may be given."""
    times = _collect_answer_times(state)
    rates = {name: rate for name in times if (rate := _compute_hourly_rate(times[name]))}
    untrusted = {vote.annotator for vote in state.latest.values() if not vote.trusted}
    annotators = [
        AnnotatorProgress(
            **asdict(statistics),
            per_hour=rates.get(statistics.annotator),
            gold_errors=_count_gold_errors(state, statistics.annotator),
            trusted=statistics.annotator not in untrusted,
        )
        for statistics in state.compute_annotator_statistics()
    ]
    pending = state.list_pending_items()
    vote_counts = [item.required_votes - len(state.get_votes(item.content_key)) for item in pending]
    if roster:
        eligible_counts = (len(set(roster) - excluded) for excluded in list_excluded_annotators(state, pending))
        vote_counts = list(map(min, vote_counts, eligible_counts))
    votes_left, seconds_left = sum(vote_counts), None
    if votes_left and rates:
        latest_time = max(times[name][-1] for name in rates)
        team_rate = sum(rate for name, rate in rates.items() if latest_time - times[name][-1] < _ACTIVITY_WINDOW)
        seconds_left = votes_left / team_rate * _HOUR.total_seconds()
    return TeamProgress(annotators, votes_left, seconds_left, vote_counts.count(0), has_new_skip and votes_left > 0)
