"""Selection of trials by time span, with excerpts for the trials that a span covers only in part."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from curator.audio.inspection import MIN_TRIAL_SECONDS
from curator.context import Context
from curator.store import catalog
from curator.store.database import Transaction
from curator.types import ROUNDING_SECONDS, Span, Trial, compute_content_key, format_channel_name, format_segment_name

_MAX_OVERHANG_SECONDS = 0.25  # a trial may extend this far beyond a span; allows for imprecise manual marking
_MIN_OVERLAP_SECONDS = 1.0  # for an excerpt; a segment may end in this much silence


def clip_trials_to_span(trials: Sequence[Trial], start: float, end: float | None) -> list[Trial]:
    """Return those of one file's `trials` that lie within the span, and excerpts of those that cross its boundaries."""
    stop = end or float("inf")

    def compute_distance(trial: Trial) -> float:
        return max(abs(trial.span.start - start), abs(trial.end - stop))

    def compute_overlap(trial: Trial) -> float:
        return min(trial.end, stop) - max(trial.span.start, start)

    if exact := [trial for trial in trials if compute_distance(trial) <= ROUNDING_SECONDS]:
        return exact
    max_overlap = max(map(compute_overlap, trials), default=0.0)
    min_overlap = max(MIN_TRIAL_SECONDS, min(max_overlap, _MIN_OVERLAP_SECONDS))
    clipped = []
    for trial in trials:
        if max(start - trial.span.start, trial.end - stop) <= _MAX_OVERHANG_SECONDS and compute_overlap(trial) > 0:
            clipped.append(trial)
        elif compute_overlap(trial) >= min_overlap:
            low, high = round(max(trial.span.start, start), 2), round(min(trial.end, stop), 2)
            clipped.append(create_excerpt(trial, trial.span.channel, low, high, seconds=high - low))
    return clipped


def create_excerpt(sibling: Trial, channel: int | None, start: float, end: float | None, *, seconds: float) -> Trial:
    """Return a trial for another span of `sibling`'s file. It keeps `sibling.id` until it is saved."""
    return replace(
        sibling,
        name=format_segment_name(format_channel_name(sibling.recording, channel), start, end or start + seconds),
        content_key=compute_content_key(sibling.digest, channel, start, end) if sibling.digest else sibling.content_key,
        span=Span(sibling.span.location, channel, start, end),
        seconds=seconds,
        excerpt=True,
    )


def overlaps_trial(excerpt: Trial, trial: Trial) -> bool:
    """Return whether `excerpt` is another trial of the same channel of the same file, and shares audio with `trial`."""
    is_same_side = (excerpt.digest, excerpt.span.channel) == (trial.digest, trial.span.channel)
    overlap = min(excerpt.end, trial.end) - max(excerpt.span.start, trial.span.start)
    return is_same_side and overlap > 0 and excerpt.content_key != trial.content_key


def save_excerpts(context: Context, tx: Transaction, excerpts: Iterable[Trial]) -> dict[str, Trial]:
    """Store the `excerpts` that their sets lack, and return all of them as stored, by content key."""
    by_name = {(trial.set, trial.name): trial for trial in excerpts}

    def load_stored() -> dict[tuple[str, str], Trial]:
        matches = context.catalog.find_by_column(tx, "name", (name for _, name in by_name))
        return {key: trial for trial in matches if (key := (trial.set, trial.name)) in by_name}

    stored = load_stored()
    for info in catalog.list_sets(tx):
        changed = [
            replace(trial, id=stored[key].id if key in stored else 0)
            for key, trial in by_name.items()
            if trial.set == info.name and (key not in stored or stored[key].problem)
        ]
        context.catalog.save_trials(tx, info.id, changed)
    return {by_name[key].content_key: trial for key, trial in load_stored().items()}
