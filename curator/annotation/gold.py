"""Sampling trials with known labels, for gold items and for practice."""

from collections.abc import Collection, Iterator
from itertools import chain, islice

import numpy as np

from curator.annotation.connection import PRACTICE_FACT
from curator.context import Context
from curator.labels.splits import deduplicate_trials
from curator.labels.state import LabelState
from curator.store import catalog, database
from curator.trials.leakage import compute_leakage_mask
from curator.trials.recordings import split_bags
from curator.types import CLASS_NAMES, Trial

_TrialsByLabel = dict[str, list[Trial]]


def sample_gold_trials(
    context: Context, labels: LabelState, queued_keys: Collection[str], count: int, rng: np.random.Generator
) -> list[Trial]:
    """Return up to `count` trials that no annotator has heard, half of each class, in random order.

    Pool trials with a trusted label are used before train trials, because they sound like the other queue items.
    """
    with context.db.read() as tx:
        practice_keys = (database.get_fact(tx, PRACTICE_FACT) or {}).values()  # their labels were shown
    pool, train = _list_candidates(context, labels, {*queued_keys, *practice_keys})
    return [trial for trial, _ in _sample_balanced(context, [pool, train], count, rng)]


def sample_practice_trials(context: Context, labels: LabelState, count: int) -> list[tuple[Trial, str]]:
    """Return up to `count` (trial, label) pairs. Train trials are used first, to leave trusted pool trials for gold."""
    pool, train = _list_candidates(context, labels, {item.content_key for item in labels.items})
    return _sample_balanced(context, [train, pool], count, np.random.default_rng(0))


def _list_candidates(
    context: Context, labels: LabelState, excluded_keys: set[str]
) -> tuple[_TrialsByLabel, _TrialsByLabel]:
    """Return the pool trials that have trusted votes only, and the labelled train trials that have no vote."""
    trusted_ids = [
        consensus.trial_id for consensus in labels.consensus.values() if all(vote.trusted for vote in consensus.votes)
    ]
    with context.db.read() as tx:
        pool, held_out = context.catalog.get_by_id(tx, trusted_ids), catalog.get_held_out_digests(tx)
        train, _ = split_bags(context.catalog.list_with_role(tx, "train"))  # a bag's segment may be bona fide

    def filter_usable(trials: list[Trial]) -> list[Trial]:
        return deduplicate_trials(
            trial
            for trial in trials
            if not (trial.problem or trial.excerpt or trial.digest in held_out or trial.content_key in excluded_keys)
        )

    pool, train = filter_usable(pool), filter_usable([t for t in train if not labels.get_votes(t.content_key)])
    return (
        {label: [trial for trial in pool if labels.get_label(trial.content_key) == label] for label in CLASS_NAMES},
        {label: [trial for trial in train if trial.label == label] for label in CLASS_NAMES},
    )


def _sample_balanced(
    context: Context, sources: list[_TrialsByLabel], count: int, rng: np.random.Generator
) -> list[tuple[Trial, str]]:
    """Alternate between the classes while both last. Within a class, exhaust each of `sources` in turn."""

    def iter_shuffled(trials: list[Trial]) -> Iterator[Trial]:
        return (trials[index] for index in rng.permutation(len(trials)))

    ranked = [
        (rank + rng.random(), trial, label)
        for label in CLASS_NAMES
        for rank, trial in enumerate(chain.from_iterable(iter_shuffled(source[label]) for source in sources))
    ]
    ordered = ((trial, label) for _, trial, label in sorted(ranked, key=lambda entry: entry[0]))
    sample = list(islice((pair for pair in ordered if not compute_leakage_mask(context, [pair[0].id])[0]), count))
    return [sample[index] for index in rng.permutation(len(sample))]
