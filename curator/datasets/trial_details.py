"""`show`: the stored details of one trial, or of each segment of a recording."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from curator.context import Context
from curator.labels.state import LabelState, read_label_state
from curator.store import lineage
from curator.store.arrays import ArrayCache, to_key_array
from curator.trials.recordings import split_bags
from curator.trials.resolver import load_resolver
from curator.trials.spans import overlaps_trial
from curator.types import SPOOF_IN_PART, Scores, Trial


@dataclass(frozen=True)
class VoteDetails:
    annotator: str
    said: str
    said_at: datetime
    trusted: bool
    current: bool
    """The vote has not been replaced or withdrawn."""
    source: str


@dataclass(frozen=True)
class QueueItemDetails:
    round: int
    kind: str
    rank: int
    status: str
    reason: str


@dataclass(frozen=True)
class LabelledSpan:
    """A part of a trial with its own label. Times are in seconds from the start of the file."""

    audio_channel: int | None
    start: float
    end: float
    label: str
    source: str
    """The id of the labelled excerpt, or the annotator who marked the region."""


@dataclass(frozen=True)
class TrialDetails:
    trial: str
    set: str
    recording: str
    path: str
    audio_channel: int | None
    start: float
    end: float
    problem: str | None
    label: str | None
    """Also `doubtful`, `unusable`, or `spoof-in-part` for a trial with a spoofed span or in a spoofed call."""
    attributes: dict[str, str]
    votes: list[VoteDetails]
    scores: dict[str, float | None]
    """By model name. None if that model has not scored this audio yet."""
    rounds: list[QueueItemDetails]
    spans: list[LabelledSpan]


def get_trial_details(context: Context, name: str) -> list[TrialDetails]:
    with context.db.read() as tx:
        trials = load_resolver(context, tx, [name]).resolve(name)
        state, models = read_label_state(context, tx), lineage.list_models(tx)
        siblings = context.catalog.find_by_column(tx, "parent", {trial.parent for trial in trials if trial.label})
        same_file = context.catalog.find_by_column(tx, "digest", {trial.digest for trial in trials} - {""})
    excerpts = {trial.content_key: trial for trial in same_file if trial.excerpt}.values()
    spans = {trial.content_key: _list_labelled_spans(state, trial, excerpts) for trial in trials}
    bag_keys = {trial.content_key for bag in split_bags(siblings)[1] for trial in bag}
    bag_keys |= {key for bag in state.bags for key in bag.contents}
    directories = {model.name: context.get_cache_directory(model.fingerprint) for model in models}
    scores = {model_name: _read_cached_scores(directory, trials) for model_name, directory in directories.items()}
    return [
        TrialDetails(
            trial=trial.name,
            set=trial.set,
            recording=trial.recording,
            path=trial.span.location,
            audio_channel=trial.span.channel,
            start=trial.span.start,
            end=trial.end,
            problem=str(trial.problem) if trial.problem else None,
            label=_get_label(state, trial, spans[trial.content_key], is_in_bag=trial.content_key in bag_keys),
            attributes=trial.attributes,
            votes=[
                VoteDetails(
                    vote.annotator, vote.verdict, vote.said_at, vote.trusted, state.is_current(vote), vote.source
                )
                for vote in state.history
                if vote.content_key == trial.content_key
            ],
            scores={model_name: by_key.get(trial.content_key) for model_name, by_key in scores.items()},
            rounds=[
                QueueItemDetails(item.round, item.kind, item.rank, state.get_status(item), item.reason)
                for item in state.items
                if item.content_key == trial.content_key
            ],
            spans=spans[trial.content_key],
        )
        for trial in trials
    ]


def _list_labelled_spans(state: LabelState, trial: Trial, excerpts: Iterable[Trial]) -> list[LabelledSpan]:
    """Return the labelled `excerpts` that overlap `trial`, and the regions that its annotators marked as spoofed."""
    channel, start = trial.span.channel, trial.span.start
    spans = [
        LabelledSpan(channel, excerpt.span.start, excerpt.end, consensus.outcome, excerpt.name)
        for excerpt in excerpts
        if overlaps_trial(excerpt, trial) and (consensus := state.consensus.get(excerpt.content_key))
    ]
    spans += [
        LabelledSpan(channel, round(start + region_start, 2), round(start + region_end, 2), "spoof", vote.annotator)
        for vote in state.get_votes(trial.content_key)
        if vote.verdict == "spoof"
        for region_start, region_end in vote.regions
    ]
    return sorted(spans, key=lambda span: span.start)


def _get_label(state: LabelState, trial: Trial, spans: list[LabelledSpan], *, is_in_bag: bool) -> str | None:
    consensus = state.consensus.get(trial.content_key)
    if consensus and not trial.label:
        return consensus.outcome
    has_spoofed_span = not trial.label and any(span.label == "spoof" for span in spans)
    return SPOOF_IN_PART if is_in_bag or has_spoofed_span else trial.label


def _read_cached_scores(cache_directory: Path, trials: list[Trial]) -> dict[str, float]:
    """Return the cached scores of `trials` by content key, without loading a model."""
    cache, keys = ArrayCache(cache_directory), to_key_array(trial.content_key for trial in trials)
    positions = cache.locate_keys(keys)
    is_cached = positions >= 0
    if not is_cached.any():
        return {}
    array_names = {"logits", "score"}.intersection(cache.list_array_names())
    arrays = {name: cache.read_rows(name, positions[is_cached]) for name in array_names}
    logits = arrays.pop("logits")
    scores = Scores(keys[is_cached], logits, logits[:, :0], extras=dict(arrays))
    return {key.decode(): float(value) for key, value in zip(scores.ids, scores.values, strict=True)}
