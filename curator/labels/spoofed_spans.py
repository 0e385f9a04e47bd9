"""Segments that are known to be partly spoofed, because a span within them is labelled spoofed."""

from collections import defaultdict
from collections.abc import Iterable

from curator.context import Context
from curator.labels.state import LabelState
from curator.store.database import Transaction
from curator.trials.spans import overlaps_trial
from curator.types import Trial


def find_partly_spoofed_keys(context: Context, tx: Transaction, state: LabelState) -> frozenset[str]:
    """Return the content keys of those segments, except the ones that have votes of their own."""
    spoofed_keys = (key for key, consensus in state.consensus.items() if consensus.label == "spoof")
    spans = [trial for trial in context.catalog.find_by_column(tx, "content", spoofed_keys) if trial.excerpt]
    return frozenset(
        {trial.content_key for trial, _ in find_enclosing_segments(context, tx, spans)} - set(state.consensus)
    )


def find_enclosing_segments(context: Context, tx: Transaction, spans: Iterable[Trial]) -> list[tuple[Trial, Trial]]:
    """Return a (segment, span) pair for each segment that one of the labelled `spans` overlaps."""
    spans_by_digest = defaultdict(list)
    for span in spans:
        spans_by_digest[span.digest].append(span)
    return [
        (trial, span)
        for trial in context.catalog.find_by_column(tx, "digest", spans_by_digest)
        for span in spans_by_digest[trial.digest]
        if not trial.excerpt and overlaps_trial(span, trial)
    ]
