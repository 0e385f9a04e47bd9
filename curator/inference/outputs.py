"""Model outputs for trials, computed once for each model fingerprint and content key."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import Any, Self, TypeVar

import numpy as np
import torch

from curator.audio.trials import read_batch
from curator.batching import batch_by_size_or_timeout
from curator.context import Context
from curator.errors import AudioError, CuratorError
from curator.inference.engines import ENGINES, Batch
from curator.models.adapters.precomputed import Precomputed
from curator.models.augmentation import apply_view, compute_view_key
from curator.models.base import Countermeasure, Extractor, Outputs, compute_score
from curator.models.compaction import compact_features
from curator.models.extractors.composite import CompositeExtractor
from curator.models.networks.probe import select_feature_names
from curator.parallel.decoding import DECODING_THREADS, map_decoding
from curator.parallel.resources import get_core_count
from curator.progress import create_progress_bar
from curator.store.arrays import ArrayCache, CachedRows, to_key_array
from curator.store.database import iter_chunks
from curator.trials.audio_files import lock_registered_audio, report_failures
from curator.types import Bools, Floats, Ints, Keys, Scores, Trial

_CPU_BATCH_SIZE = 16  # trials in one engine task on a CPU; a heuristic
_GPU_BATCH_SIZE = 32  # the same on a GPU
_GPU_MERGED_BATCHES = 8  # decoded batches that a local GPU takes at once, to group their clips by length; a heuristic
_HEAD_BATCH_SIZE = 128  # rows of cached features in one pass of a probe's head; a memory limit
_MIN_BATCH_COUNT = 64  # a small job uses smaller batches, so that no worker is idle; a heuristic
_SHARD_ROWS = 4096  # results are written after this many rows; a memory limit
_SHARD_SECONDS = 15  # or after this long, which bounds the work that an interrupted run loses

T = TypeVar("T")
Arrays = dict[str, Floats]
_BatchResult = tuple[list[Trial], Arrays, list[tuple[Trial, AudioError]]]
"""The trials that succeeded, their arrays, and the failed trials with their errors."""


@dataclass(frozen=True)
class TrialKeys:
    """The ids and content keys of trials, as arrays that scale to millions of rows."""

    ids: Ints
    keys: Keys

    @classmethod
    def from_trials(cls, trials: Sequence[Trial]) -> Self:
        return cls(np.array([trial.id for trial in trials], int), to_key_array(trial.content_key for trial in trials))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        parts = [cls.from_trials([]), *parts]
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.keys for part in parts]))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Ints | Bools | slice) -> Self:
        return type(self)(self.ids[rows], self.keys[rows])


@dataclass(frozen=True)
class CacheLookup:
    """The row positions of trials in `cache`. The position of a trial that failed is -1."""

    cache: ArrayCache
    positions: Ints
    computed_count: int

    def select_rows(self, rows: Ints | Bools) -> Self:
        return replace(self, positions=self.positions[rows])


def _extract_batch(view: int, extractor: Extractor, trials: Sequence[Trial]) -> _BatchResult:
    """Decode `trials` and run `extractor`. Every engine can run this function."""
    return _infer_batch(view, extractor, read_batch(trials))


def _infer_batch(view: int, extractor: Extractor, pairs: list[tuple[Trial, Floats | AudioError]]) -> _BatchResult:
    failures = [(trial, wave) for trial, wave in pairs if isinstance(wave, AudioError)]
    decoded = [(trial, wave) for trial, wave in pairs if not isinstance(wave, AudioError)]
    if not decoded:
        return [], {}, failures
    arrays = extractor.infer([apply_view(wave, trial.content_key, view) for trial, wave in decoded])
    trials = [trial for trial, _ in decoded]
    is_finite = np.all([np.isfinite(array).reshape(len(trials), -1).all(1) for array in arrays.values()], axis=0)
    error = AudioError("not finite", "the model's output is NaN or infinite")
    failures += [(trial, error) for trial in compress(trials, ~is_finite)]
    return list(compress(trials, is_finite)), {name: array[is_finite] for name, array in arrays.items()}, failures


def _iter_batches(context: Context, extractor: Extractor, trial_keys: TrialKeys) -> Iterator[list[Trial]]:
    max_size = _CPU_BATCH_SIZE if extractor.device.type == "cpu" else _GPU_BATCH_SIZE
    for ids in iter_chunks(trial_keys.ids.tolist(), _SHARD_ROWS):
        with context.db.read() as tx:
            trials = context.catalog.find_by_column(tx, "id", ids)
        yield from iter_chunks(trials, min(max_size, 1 + len(trial_keys) // _MIN_BATCH_COUNT))


def map_on_engine(
    context: Context, function: Callable[[Any, Batch], T], extractor: Extractor, batches: Iterable[Batch]
) -> Iterator[T]:
    """Yield `function(extractor, batch)` for each batch, in order, on the configured engine."""
    compute = context.config.compute
    for source in extractor.sources if isinstance(extractor, Countermeasure | CompositeExtractor) else [extractor]:
        source.prepare(context.get_cache_directory(source.fingerprint))
    return ENGINES[compute.engine](compute).map(function, extractor, batches)


def map_trial_batches(
    context: Context, function: Callable[[Any, list[Trial]], T], extractor: Extractor, trial_keys: TrialKeys
) -> Iterator[T]:
    return map_on_engine(context, function, extractor, _iter_batches(context, extractor, trial_keys))


def _run_engine(context: Context, extractor: Extractor, trial_keys: TrialKeys, view: int) -> Iterator[_BatchResult]:
    compute = context.config.compute
    if compute.engine == "local" and (compute.workers or get_core_count()) > DECODING_THREADS:
        decoded_batches = map_decoding(read_batch, _iter_batches(context, extractor, trial_keys), compute.workers)
        if extractor.device.type != "cpu":
            decoded_batches = (list(chain(*group)) for group in iter_chunks(decoded_batches, _GPU_MERGED_BATCHES))
        return map_on_engine(context, partial(_infer_batch, view), extractor, decoded_batches)
    return map_trial_batches(context, partial(_extract_batch, view), extractor, trial_keys)


def _compute_from_audio(
    context: Context, extractor: Extractor, trial_keys: TrialKeys, view: int
) -> Iterator[tuple[Keys, Arrays]]:
    results, failures = _run_engine(context, extractor, trial_keys, view), []
    action = "Scoring" if isinstance(extractor, Countermeasure) else "Encoding"
    with create_progress_bar(f"{action}{' through a channel' if view else ''}", len(trial_keys)) as progress:
        for trials, arrays, batch_failures in results:
            failures += batch_failures
            progress.update(len(trials) + len(batch_failures))
            if trials:
                yield to_key_array(trial.content_key for trial in trials), arrays
    if not view:
        report_failures(failures)


def _compute_from_features(
    context: Context, model: Countermeasure, trial_keys: TrialKeys
) -> Iterator[tuple[Keys, Arrays]]:
    features = CachedFeatures(context, model.sources, trial_keys)
    for rows in map(np.array, iter_chunks(np.flatnonzero(features.available), _HEAD_BATCH_SIZE)):
        outputs = features.run_head(model, rows)
        yield trial_keys.keys[rows], {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


def store_results(
    context: Context, caches: Mapping[str, ArrayCache], results: Iterator[tuple[Keys, Arrays]], view: int, compact: bool
) -> None:
    """Append `results` to `caches`, which are keyed by array name prefix. Audio erased in the meantime is skipped."""
    for shard in batch_by_size_or_timeout(
        results, size=_SHARD_ROWS, seconds=_SHARD_SECONDS, get_size=lambda result: len(result[0])
    ):
        keys, batches = np.concatenate([keys for keys, _ in shard]), [batch for _, batch in shard]
        arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        if compact:
            arrays = {name: compact_features(torch.from_numpy(array)).numpy() for name, array in arrays.items()}
        with lock_registered_audio(context, keys.astype(str).tolist()) as mask:
            for prefix, cache in caches.items() if mask.any() else ():
                subset = {name.removeprefix(prefix): arrays[name][mask] for name in arrays if name.startswith(prefix)}
                cache.append_shard(_compute_view_keys(keys[mask], view), subset)
    for cache in caches.values():
        cache.reload()


def select_distinct(trial_keys: TrialKeys, mask: Bools) -> TrialKeys:
    """Return one trial in `mask` for each content key, sorted by id so that a recording's segments are adjacent."""
    rows = np.flatnonzero(mask)[np.unique(trial_keys.keys[mask], return_index=True)[1]]
    return trial_keys[rows[np.argsort(trial_keys.ids[rows])]]


def _compute_view_keys(keys: Keys, view: int) -> Keys:
    return to_key_array(compute_view_key(key.decode(), view) for key in keys) if view else keys


def _open_cache(context: Context, extractor: Extractor) -> ArrayCache:
    return ArrayCache(context.get_cache_directory(extractor.fingerprint))


def is_cached(context: Context, extractor: Extractor, trial_keys: TrialKeys) -> Bools:
    return _open_cache(context, extractor).locate_keys(trial_keys.keys) >= 0


def compute_missing_outputs(
    context: Context, extractor: Extractor, trial_keys: TrialKeys, view: int = 0
) -> CacheLookup:
    """Compute and cache the outputs that are not cached. A `view` above 0 applies a seeded random channel."""
    cache, keys = _open_cache(context, extractor), _compute_view_keys(trial_keys.keys, view)
    if isinstance(extractor, Precomputed):
        if not cache.list_array_names():
            store_results(context, {"": cache}, iter([extractor.get_outputs()]), 0, compact=False)
        return CacheLookup(cache, cache.locate_keys(keys), 0)
    positions = cache.locate_keys(keys)
    if not (is_missing := positions < 0).any():
        return CacheLookup(cache, positions, 0)
    missing = select_distinct(trial_keys, is_missing)
    if isinstance(extractor, Countermeasure) and extractor.has_frozen_features:
        results = _compute_from_features(context, extractor, missing)
    else:
        results = _compute_from_audio(context, extractor, missing, view)
    # The outputs of a user's model may exceed the range of half precision.
    store_results(context, {"": cache}, results, view, compact=not extractor.is_user_declared)
    positions = cache.locate_keys(keys)
    return CacheLookup(cache, positions, len(np.unique(positions[is_missing & (positions >= 0)])))


def _can_run_jointly(context: Context, source: Extractor) -> bool:
    """A user's CM is cached in full precision, and other engines pickle a composite, which a CM may not support."""
    if isinstance(source, Countermeasure):
        return source.takes_audio and not source.is_user_declared and context.config.compute.engine == "local"
    return True


def _compute_jointly(context: Context, extractors: Sequence[Extractor], trial_keys: TrialKeys, view: int) -> None:
    """Compute and cache the trials that two or more `extractors` are missing, decoding each trial once."""
    caches, keys = (
        [_open_cache(context, extractor) for extractor in extractors],
        _compute_view_keys(trial_keys.keys, view),
    )
    missing_bits = sum(((cache.locate_keys(keys) < 0) << index for index, cache in enumerate(caches)), np.array(0))
    for bits in np.unique(missing_bits).tolist():
        is_missing = [bits >> index & 1 for index in range(len(extractors))]
        if sum(is_missing) > 1:
            composite = CompositeExtractor(list(compress(extractors, is_missing)))
            results = _compute_from_audio(context, composite, select_distinct(trial_keys, missing_bits == bits), view)
            caches_by_prefix = dict(zip(composite.extractors_by_prefix, compress(caches, is_missing), strict=True))
            store_results(context, caches_by_prefix, results, view, compact=True)


class CachedFeatures:
    """The input features of a probe's head. `available` is False for a trial on which any of `sources` failed."""

    def __init__(self, context: Context, sources: Sequence[Extractor], trial_keys: TrialKeys, view: int = 0) -> None:
        if len(extractors := [source for source in sources if _can_run_jointly(context, source)]) > 1:
            _compute_jointly(context, extractors, trial_keys, view)
        self._lookups = [compute_missing_outputs(context, source, trial_keys, view) for source in sources]
        self.available: Bools = np.logical_and.reduce([lookup.positions >= 0 for lookup in self._lookups])
        array_names = [lookup.cache.list_array_names() for lookup in self._lookups]
        self._feature_names = [select_feature_names(names) if self.available.any() else [] for names in array_names]
        self._score_names = {"logits", "score"}.intersection(array_names[0])

    def read_groups(self, rows: Ints) -> list[tuple[str, torch.Tensor]]:
        return [
            (name, torch.from_numpy(lookup.cache.read_rows(name, lookup.positions[rows], as_stored=True)).float())
            for lookup, names in zip(self._lookups, self._feature_names, strict=True)
            for name in names
        ]

    def read_matrix(self, rows: Ints) -> torch.Tensor:
        return torch.cat([group for _, group in self.read_groups(rows)], 1)

    def read_base_scores(self, rows: Ints) -> torch.Tensor | None:
        """Return the scores of the first source, or None if it is not a CM."""
        cache, positions = self._lookups[0].cache, self._lookups[0].positions[rows]
        outputs = {name: torch.from_numpy(cache.read_rows(name, positions)) for name in self._score_names}
        return compute_score(outputs) if outputs else None

    def run_head(self, model: Countermeasure, rows: Ints) -> Outputs:
        with torch.inference_mode():
            return model.forward_features(self.read_matrix(rows), self.read_base_scores(rows))


def read_scores(lookup: CacheLookup, model: Countermeasure, trial_keys: TrialKeys) -> tuple[Scores, Bools]:
    """Return the scores of the trials that did not fail, and their mask."""
    mask, cache = lookup.positions >= 0, lookup.cache
    keys, no_embeddings = trial_keys.keys[mask], np.zeros((mask.sum(), 0), np.float32)
    if not mask.any():
        return Scores(keys, np.zeros((0, 2), np.float32), no_embeddings, model.output), mask
    arrays = {name: CachedRows(cache, name, lookup.positions[mask]) for name in cache.list_array_names()}
    logits, embeddings = arrays.pop("logits")[:], arrays.pop("embedding", no_embeddings)
    return Scores(keys, logits, embeddings, model.output, dict(arrays), model.threshold), mask


def score_trial_keys(context: Context, model: Countermeasure, trial_keys: TrialKeys) -> tuple[Scores, Bools]:
    return read_scores(compute_missing_outputs(context, model, trial_keys), model, trial_keys)


def score_trials(context: Context, model: Countermeasure, trials: Sequence[Trial]) -> tuple[Scores, list[Trial]]:
    scores, is_scored = score_trial_keys(context, model, TrialKeys.from_trials(trials))
    return scores, list(compress(trials, is_scored))


def score_unregistered_trials(context: Context, model: Countermeasure, trials: Sequence[Trial]) -> Scores:
    """Score audio that has no row in the workspace, such as an external file or a span. Nothing is cached."""
    if not model.takes_audio:
        raise CuratorError(f"This model holds precomputed scores, so it cannot score {trials[0].name}.")
    results = list(map_on_engine(context, partial(_extract_batch, 0), model, iter_chunks(trials, _CPU_BATCH_SIZE)))
    for _, _, failures in results:
        for trial, error in failures:
            raise CuratorError(f"Cannot score {trial.name} ({trial.span.location}): {error}.")
    arrays = {name: np.concatenate([batch[name] for _, batch, _ in results]) for name in results[0][1]}
    logits, embeddings = arrays.pop("logits"), arrays.pop("embedding", np.zeros((len(trials), 0), np.float32))
    return Scores(TrialKeys.from_trials(trials).keys, logits, embeddings, model.output, dict(arrays), model.threshold)


def score_by_content_key(context: Context, model: Countermeasure, trials: Sequence[Trial]) -> dict[str, float]:
    scores, scored = score_trials(context, model, trials)
    return dict(zip((trial.content_key for trial in scored), scores.values.tolist(), strict=True))


def require_scored_trials(count: int, description: str) -> None:
    if not count:
        raise CuratorError(f"None of {description} could be scored. `curator check` lists missing and changed files.")
