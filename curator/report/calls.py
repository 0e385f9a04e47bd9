"""The overview of a pool of calls: the spoofed fraction, the calls to review first, and the rejection rate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.evaluation.labelled_sets import evaluate_sets
from curator.evaluation.prevalence import Prevalence, estimate_set_prevalence
from curator.inference.outputs import is_cached, score_trial_keys
from curator.inference.pool import PoolIndex
from curator.labels.state import LabelState
from curator.metrics.intervals import Interval
from curator.models.base import Countermeasure
from curator.report.clips import Clip, format_span
from curator.report.scorecard import Scorecard
from curator.store import catalog
from curator.store.lineage import ModelRecord
from curator.trials.recordings import compute_recording_score
from curator.types import Trial

_POOL_SAMPLE_SIZE = 200  # Resource limit on the trials that decide whether a pool holds calls.
_MAX_NEW_TRIALS = 10_000  # Resource limit on the uncached trials that the overview scores.
_MAX_RANKED_SEGMENTS = 10_000  # Resource limit: only the calls of this many lowest-scoring segments are ranked.
_MAX_REVIEW_CALLS = 10  # Display limit.

_Call = list[Trial]


@dataclass(frozen=True)
class RejectionRate:
    """The fraction of bona fide calls that the model rejects at its threshold."""

    rate: float
    interval: Interval
    source: str
    """The calls that it was measured on, in words."""


@dataclass(frozen=True)
class CallOverview:
    prevalence: Prevalence | None
    prevalence_error: str
    """Why `prevalence` is None."""
    rejection: RejectionRate | None
    review_clips: list[Clip]
    spoofed_count: int
    """The number of calls that are labelled spoofed."""
    flagged_count: int
    """Of the `ranked_count` calls, those at or below the threshold."""
    ranked_count: int
    is_complete: bool
    """Whether every call was ranked."""
    unscored_count: int
    """The number of segments left out because of `_MAX_NEW_TRIALS`."""


def has_call_pool(context: Context) -> bool:
    with context.db.read() as tx:
        return _are_segments(context.catalog.get_by_id(tx, catalog.sample_pool_ids(tx, _POOL_SAMPLE_SIZE)))


def _are_segments(trials: Sequence[Trial]) -> bool:
    """Return whether most `trials` are spans or channels of a file."""
    return 2 * sum(trial.content_key != trial.digest for trial in trials) > len(trials)


def build_call_overview(
    context: Context, record: ModelRecord, model: Countermeasure, label_state: LabelState, scorecard: Scorecard
) -> CallOverview:
    calls, scores, unscored_count = _load_suspect_calls(context, model)
    compute_score = partial(_compute_call_score, scores)
    spoofed_keys = [key for key, consensus in label_state.consensus.items() if consensus.label == "spoof"]
    spoofed_keys += [bag.contents[0] for bag in label_state.bags]
    with context.db.read() as tx:
        spoofed_digests = {trial.digest for trial in context.catalog.find_by_column(tx, "content", spoofed_keys)}
        pool_names = [info.name for info in catalog.list_sets(tx) if info.role == "pool"]
    unresolved = [
        call
        for call in calls
        if call[0].digest not in spoofed_digests and not all(label_state.get_label(t.content_key) for t in call)
    ]
    prevalence, error = None, "Part of the pool has no score yet. Run `curator prevalence --by-recording`."
    try:
        prevalence = None if unscored_count else estimate_set_prevalence(context, pool_names, by_recording=True)
    except CuratorError as cause:
        error = str(cause)
    return CallOverview(
        prevalence=prevalence,
        prevalence_error=error,
        rejection=_measure_rejection(context, record, scorecard),
        review_clips=[
            _build_review_clip(call, scores, model.threshold, label_state)
            for call in sorted(unresolved, key=compute_score)[:_MAX_REVIEW_CALLS]
        ],
        spoofed_count=len(spoofed_digests),
        flagged_count=sum(compute_score(call) <= model.threshold for call in calls),
        ranked_count=len(calls),
        is_complete=not unscored_count and len(scores) == sum(map(len, calls)),
        unscored_count=unscored_count,
    )


def _load_suspect_calls(context: Context, model: Countermeasure) -> tuple[list[_Call], dict[str, float], int]:
    """Return the calls of the lowest-scoring segments, the scores by content key, and the number left unscored."""
    keys = PoolIndex.read(context).trial_keys
    sources = model.sources if model.has_frozen_features else [model]  # A probe's head costs little.
    cached = np.logical_and.reduce([is_cached(context, source, keys) for source in sources])
    unscored_count = count if (count := int((~cached).sum())) > _MAX_NEW_TRIALS else 0
    keys = keys[cached] if unscored_count else keys
    scores, is_scored = score_trial_keys(context, model, keys)
    ids = keys.ids[is_scored]
    with context.db.read() as tx:
        lowest = context.catalog.get_by_id(tx, ids[np.argsort(scores.values)[:_MAX_RANKED_SEGMENTS]].tolist())
        segments = context.catalog.find_by_column(tx, "digest", {trial.digest for trial in lowest})
    calls = defaultdict(list)
    for trial, is_pool_trial in zip(segments, np.isin([trial.id for trial in segments], ids), strict=True):
        if is_pool_trial:
            calls[trial.digest].append(trial)
    return list(calls.values()), dict(zip(scores.ids.astype(str), scores.values.tolist(), strict=True)), unscored_count


def _compute_call_score(scores: Mapping[str, float], trials: Sequence[Trial]) -> float:
    values = np.array([scores[trial.content_key] for trial in trials])
    return compute_recording_score(values, [trial.span.channel for trial in trials])


def _build_review_clip(call: _Call, scores: Mapping[str, float], threshold: float, label_state: LabelState) -> Clip:
    channels = dict.fromkeys(trial.span.channel for trial in call)
    sides = [[trial for trial in call if trial.span.channel == channel] for channel in channels]
    side = sorted(min(sides, key=partial(_compute_call_score, scores)), key=lambda trial: scores[trial.content_key])
    margin = _compute_call_score(scores, call) - threshold
    note = f"Its most suspect side plays, lowest score first, starting with {format_span(side[0])}."
    if label_count := sum(label_state.get_label(trial.content_key) is not None for trial in side):
        note += f" Of that side's {len(side)} segments, {label_count} are labelled bona fide."
    return Clip(call[0].recording, side, "accepted" if margin > 0 else "flagged", f"margin {margin:+.2f}", note)


def _measure_rejection(context: Context, record: ModelRecord, scorecard: Scorecard) -> RejectionRate | None:
    """Prefer a dev or test set of calls, then the calls that set the threshold, then the pool's labelled calls."""
    threshold = record.details.get("threshold")
    stored = None
    if threshold and "rejected" in threshold:
        source = f"{threshold['recordings']:,} held-out pool calls that are presumed real, and that set the threshold"
        stored = RejectionRate(threshold["rejected"], Interval(threshold["low"], threshold["high"]), source)
    for results in scorecard.sets:
        if _are_segments(results.models[-1].scores.trials) and not (results.is_pool and stored):
            with suppress(CuratorError):  # Every recording may have a spoofed segment.
                evaluation = evaluate_sets(context, [results.name], record.name, by_recording=True)[0]
                if point := evaluation.at_model_threshold:
                    source = f"the {evaluation.bonafide:,} calls labelled bona fide in {results.name}"
                    return RejectionRate(point.real_rejected, point.real_rejected_interval, source)
    return stored
