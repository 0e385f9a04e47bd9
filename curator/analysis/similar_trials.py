"""`similar`: find the pool trials that are most similar to a clip, and optionally queue them as a round."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from curator import limits
from curator.analysis.similarity import FeatureGroups, SimilaritySpace
from curator.analysis.similarity_features import (
    compute_cached_mask,
    compute_feature_groups,
    get_feature_extractors,
    load_feature_groups,
)
from curator.audio.trials import read_trial
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import CachedFeatures, TrialKeys, require_scored_trials, score_trials
from curator.inference.pool import PoolIndex
from curator.labels.state import read_label_state
from curator.learners.training import load_or_fit_model
from curator.models.base import Countermeasure, Extractor
from curator.progress import create_progress_bar
from curator.rounds import waves
from curator.rounds.filters import PoolFilters
from curator.rounds.scope import build_scope
from curator.store import rounds
from curator.store.database import iter_chunks
from curator.trials.audio_files import filter_available_trials
from curator.trials.leakage import compute_leakage_mask
from curator.trials.resolver import resolve_trials_or_file
from curator.types import Floats, Ints, Round, Trial

_BACKGROUND_SIZE = 600  # Pool trials that the similarity space is fitted on. Heuristic.
_MIN_SHORTLIST_SIZE = 500  # Trials that are ranked again with the costly extractors. Resource limit.
_SHORTLIST_PER_MATCH = 5  # The shortlist grows by this much for each requested match. Heuristic.
_CM_SEARCH_SIZE = 20_000  # The default of --search if the cheapest extractor is a CM. Resource limit.
_ENCODER_SEARCH_SIZE = 3000  # The default of --search if it is an encoder. Resource limit.
_BLOCK_ROWS = 2048  # Resource limit on the feature rows in memory.
_ROUND_MODE = "similar"


@dataclass(frozen=True)
class SimilarTrial:
    trial: str
    set: str
    likeness: float
    """Cosine similarity, from -1 to 1; unrelated clips are near 0."""
    score: float
    label: str | None


@dataclass(frozen=True)
class SimilarityResult:
    target: str
    model: str
    searched: int
    available: int
    matches: list[SimilarTrial]
    queued: waves.SelectResult | None


def find_similar_trials(
    context: Context,
    target: str,
    *,
    count: int,
    search: int | None,
    filters: PoolFilters,
    queue: bool,
    heatmaps: bool,
    push: bool,
) -> SimilarityResult:
    if not 1 <= count <= limits.MAX_BUDGET:
        raise CuratorError(f"--count must be between 1 and {limits.MAX_BUDGET:,}, not {count}.")
    if search is not None and search < 1:
        raise CuratorError(f"--search must be at least 1, not {search}.")
    queries, (record, model) = resolve_trials_or_file(context, target), load_or_fit_model(context)
    label_state, scope = read_label_state(context), build_scope(context, PoolIndex.read(context), filters)
    excluded_keys = [*(t.content_key for t in queries), *(waves.get_taken_classes(label_state) if queue else ())]
    is_eligible, excluded_rows = scope.allowed.copy(), scope.index.find_rows(excluded_keys)
    is_eligible[excluded_rows[excluded_rows >= 0]] = False
    if not is_eligible.any():
        raise CuratorError("No pool trial is left to search. Add audio with `curator add`.")

    extractors, background = get_feature_extractors(context, model), scope.index.trial_keys[:_BACKGROUND_SIZE]
    search = search or (_CM_SEARCH_SIZE if isinstance(extractors[0], Countermeasure) else _ENCODER_SEARCH_SIZE)
    searched = _limit_uncached(context, extractors[:1], scope.index.trial_keys[is_eligible], search)
    ranked, similarities = _rank_by_similarity(context, extractors[:1], queries, searched, background)
    if len(extractors) > 1:  # The cheapest extractor's ranking is the shortlist for the costly ones.
        shortlist = _limit_uncached(context, extractors, ranked, max(_MIN_SHORTLIST_SIZE, _SHORTLIST_PER_MATCH * count))
        ranked, similarities = _rank_by_similarity(context, extractors, queries, shortlist, background)

    scores, trials = score_trials(context, model, _load_top_trials(context, ranked.ids, count, queueable_only=queue))
    similarity_by_id = dict(zip(ranked.ids.tolist(), similarities.tolist(), strict=True))
    matches = [
        SimilarTrial(trial.name, trial.set, similarity_by_id[trial.id], score, label_state.get_label(trial.content_key))
        for trial, score in zip(trials, scores.values.tolist(), strict=True)
    ]
    queued = None
    if queue:
        settings = waves.build_round_settings(context, model, heatmaps, _ROUND_MODE) | filters.to_settings()
        settings |= {"strategy": _ROUND_MODE, "audit": 0.0, "known": 0}
        settings["filters"] = [f"like {target}", *settings["filters"]]
        new_round = Round.create(record.name, count, 0, settings)
        queued = _queue_matches(context, new_round, model, trials, similarity_by_id, push)
    return SimilarityResult(target, record.name, len(searched), int(is_eligible.sum()), matches, queued)


def _limit_uncached(context: Context, extractors: Sequence[Extractor], keys: TrialKeys, count: int) -> TrialKeys:
    """Return the first `count` of `keys`, and every later one whose features are cached."""
    return keys[compute_cached_mask(context, extractors, keys) | (np.arange(len(keys)) < count)]


def _load_query_features(context: Context, extractors: Sequence[Extractor], queries: list[Trial]) -> FeatureGroups:
    if queries[0].id:
        features = CachedFeatures(context, extractors, TrialKeys.from_trials(queries))
        require_scored_trials(int(features.available.sum()), f"the trials of '{queries[0].parent}'")
        return load_feature_groups(features, np.flatnonzero(features.available))
    if isinstance(extractors[0], Countermeasure) and not extractors[0].takes_audio:
        raise CuratorError("This model is a table of precomputed outputs, so name a trial that it lists, not a file.")
    return compute_feature_groups(extractors, [read_trial(trial) for trial in queries])


def _rank_by_similarity(
    context: Context, extractors: Sequence[Extractor], queries: list[Trial], keys: TrialKeys, background: TrialKeys
) -> tuple[TrialKeys, Floats]:
    """Return the readable `keys` and their similarity to the nearest of `queries`, in descending order."""
    query_features = _load_query_features(context, extractors, queries)
    features = CachedFeatures(context, extractors, TrialKeys.concatenate([keys, background]))
    rows = np.flatnonzero(features.available)
    rows, background_rows = rows[rows < len(keys)], rows[rows >= len(keys)]
    require_scored_trials(min(len(rows), len(background_rows)), "the pool's trials")
    similarity_space, blocks = SimilaritySpace(load_feature_groups(features, background_rows)), []
    query_points = similarity_space.project_features(query_features)
    with create_progress_bar("Searching", len(rows)) as progress:
        for block_rows in map(np.array, iter_chunks(rows, _BLOCK_ROWS)):
            points = similarity_space.project_features(load_feature_groups(features, block_rows))
            blocks.append((points @ query_points.T).max(1))
            progress.update(len(block_rows))
    similarities = np.concatenate(blocks)
    order = np.argsort(-similarities, kind="stable")
    return keys[rows[order]], similarities[order]


def _load_top_trials(context: Context, ranked_ids: Ints, count: int, *, queueable_only: bool) -> list[Trial]:
    top_trials: list[Trial] = []
    for ids in iter_chunks(ranked_ids.tolist(), count):
        with context.db.read() as tx:
            trials = context.catalog.get_by_id(tx, ids)
        if queueable_only:
            trials = filter_available_trials(context, list(compress(trials, ~compute_leakage_mask(context, ids))))
        if len(top_trials := top_trials + trials) >= count:
            break
    return top_trials[:count]


def _queue_matches(
    context: Context,
    new_round: Round,
    model: Countermeasure,
    trials: list[Trial],
    similarity_by_id: dict[int, float],
    push: bool,
) -> waves.SelectResult:
    selected = [
        replace(choice, reason=f"like the clip that was searched for ({similarity_by_id[choice.trial.id]:.2f})")
        for choice in waves.build_selected_trials(context, model, trials, "pick", "")
    ]
    with context.lock_job(waves.SELECTION_LOCK):
        with context.db.write() as tx:
            label_state = read_label_state(context, tx)
            taken = waves.get_taken_classes(label_state)  # Read again, since it may have changed during the search.
            if not (selected := [choice for choice in selected if choice.trial.content_key not in taken]):
                raise CuratorError("No pool trial is left to queue. Add audio with `curator add`.")
            opened = rounds.open_round(tx, new_round, {})
            waves.enqueue_trials(tx, label_state, opened, opened.model, selected)
        return waves.publish_round(context, opened, push)
