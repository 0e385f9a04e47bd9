"""Detection of copies of dev and test audio by acoustic fingerprint.

Only the trials about to be selected or trained on are tested, so the cost does not grow with the pool, and the order
in which sets were added does not matter.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress

import numpy as np

from curator.audio.fingerprint import VERSION, Fingerprint, OnsetIndex, compute_fingerprint, is_same_recording
from curator.audio.trials import iter_waveforms
from curator.context import Context
from curator.errors import AudioError
from curator.progress import create_progress_bar
from curator.store.arrays import ArrayCache, to_key_array
from curator.store.database import iter_chunks
from curator.trials.audio_files import lock_registered_audio
from curator.trials.audio_map import map_over_audio
from curator.types import Bools, Floats, Ints, Keys, Trial

_CLIPS_PER_SHARD = 4096  # fingerprints held in memory before they are written; a memory limit
_QUERY_BLOCK_SIZE = 32  # trials matched at once; a memory limit
_REFERENCE_BLOCK_SIZE = 1024  # references matched at once; a memory limit
_MAX_CANDIDATES = 12  # waveform comparisons per trial; a test set may have many vocoded versions of one clip
_WAVEFORM_CACHE_SIZE = 256  # decoded references; a memory limit
_UNVERIFIED_MATCH_THRESHOLD = 1.0  # the match score that decides if audio is unreadable; about three close onsets
_MIN_COPY_FRACTION = 0.5  # of the shorter recording; a heuristic
_NO_MATCH = -1

MatchCandidates = dict[int, float]
"""Match scores by reference row, in descending order."""


def compute_leakage_mask(context: Context, trial_ids: Iterable[int]) -> Bools:
    """Return whether each of `trial_ids` acoustically matches a dev or test trial."""
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, [int(id_) for id_ in trial_ids])
        held_out = context.catalog.list_with_role(tx, "dev", "test") if trials else []
    matches = find_matching_references(context, trials, held_out)
    return np.array([trial.content_key in matches for trial in trials], bool)


def find_matching_references(
    context: Context, trials: Sequence[Trial], references: Sequence[Trial]
) -> dict[str, Trial]:
    """Return a matching reference by content key, for the `trials` that have one. Results are cached."""
    if not trials or not references:
        return {}
    trials, references = _deduplicate_trials(trials), _deduplicate_trials(references)
    references_hash = hashlib.sha256(_get_keys(references).tobytes()).hexdigest()[:16]
    cache = ArrayCache(context.get_cache_directory(f"leaks-{VERSION}-{references_hash}"))
    positions, rows = cache.locate_keys(_get_keys(trials)), np.full(len(trials), _NO_MATCH)
    if (is_cached := positions >= 0).any():
        rows[is_cached] = cache.read_rows("reference", positions[is_cached], as_stored=True)
    if uncached := list(compress(trials, ~is_cached)):
        rows[~is_cached], is_final = _search_references(context, uncached, references)
        _append_to_cache(context, cache, list(compress(uncached, is_final)), reference=rows[~is_cached][is_final])
    return {trial.content_key: references[row] for trial, row in zip(trials, rows, strict=True) if row != _NO_MATCH}


def find_recoded_copies(context: Context, originals: Sequence[Trial]) -> list[str] | None:
    """Return the locations of other recordings that acoustically match `originals`, or None if those are unreadable.

    A match covers most of either recording, so that calls which share only a recorded prompt are not copies.
    """
    originals = _deduplicate_trials(trial for trial in originals if trial.content_key and not trial.excerpt)
    digests = {trial.digest for trial in originals}
    with context.db.read() as tx:
        trials = context.catalog.list_with_digest(tx)
    others = _deduplicate_trials(trial for trial in trials if trial.digest not in digests)
    if not originals or not others:
        return []
    if (_compute_missing_fingerprints(context, originals).locate_keys(_get_keys(originals)) < 0).all():
        return None
    seconds, matched_seconds = defaultdict[str, float](float), defaultdict[tuple[str, str], float](float)
    for trial in (*originals, *others):
        seconds[trial.digest] += trial.seconds
    for trial, row in zip(others, _search_references(context, others, originals)[0], strict=True):
        if row != _NO_MATCH:
            matched_seconds[trial.digest, originals[row].digest] += trial.seconds
    copies = {
        copy
        for (copy, original), total in matched_seconds.items()
        if total >= _MIN_COPY_FRACTION * min(seconds[copy], seconds[original])
    }
    return sorted({trial.span.location for trial in trials if trial.digest in copies})


def _deduplicate_trials(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for _, trial in sorted({trial.content_key: trial for trial in trials}.items())]


def _get_keys(trials: Iterable[Trial]) -> Keys:
    return to_key_array(trial.content_key for trial in trials)


def _append_to_cache(context: Context, cache: ArrayCache, trials: Sequence[Trial], **arrays: Ints) -> None:
    with lock_registered_audio(context, [trial.content_key for trial in trials]) as mask:
        if mask.any():
            cache.append_shard(_get_keys(trials)[mask], {name: array[mask] for name, array in arrays.items()})


def _search_references(context: Context, trials: list[Trial], references: list[Trial]) -> tuple[Ints, Bools]:
    """Return each trial's matching row in `references`, and whether all audio needed for that result was readable."""
    cache = _compute_missing_fingerprints(context, trials + references)
    query_positions, reference_positions = (cache.locate_keys(_get_keys(group)) for group in (trials, references))
    rows, is_final = np.full(len(trials), _NO_MATCH), (query_positions >= 0) & (reference_positions >= 0).all()
    candidates = _find_candidates(cache, query_positions, reference_positions)

    @lru_cache(_WAVEFORM_CACHE_SIZE)
    def read_reference(row: int) -> Floats | AudioError:
        return next(iter_waveforms([references[row]]))

    with create_progress_bar("Comparing waveforms", len(candidates)) as progress:
        for row, waveform in zip(candidates, iter_waveforms([trials[row] for row in candidates]), strict=True):
            for reference_row, score in candidates[row].items():
                reference = read_reference(reference_row)
                if isinstance(waveform, AudioError) or isinstance(reference, AudioError):
                    is_final[row] = False  # assume a match on the fingerprint alone, until the audio is readable
                    is_match = score > _UNVERIFIED_MATCH_THRESHOLD
                else:
                    is_match = is_same_recording(waveform, reference)
                if is_match:
                    rows[row] = reference_row
                    break
            progress.update()
    return rows, is_final


def _compute_missing_fingerprints(context: Context, trials: list[Trial]) -> ArrayCache:
    """Return the fingerprint cache, after adding the readable `trials` that it lacks."""
    cache = ArrayCache(context.get_cache_directory(f"fingerprints-{VERSION}"))
    missing = _deduplicate_trials(compress(trials, cache.locate_keys(_get_keys(trials)) < 0))
    for shard in iter_chunks(map_over_audio(context, "Fingerprinting", compute_fingerprint, missing), _CLIPS_PER_SHARD):
        shard_trials, fingerprints = zip(*shard, strict=True)
        frames, patches = map(np.stack, zip(*fingerprints, strict=True))
        _append_to_cache(context, cache, shard_trials, frames=frames, patches=patches)
    cache.reload()
    return cache


def _iter_onset_blocks(cache: ArrayCache, positions: Ints, size: int) -> Iterator[tuple[list[int], OnsetIndex]]:
    for rows in iter_chunks(np.flatnonzero(positions >= 0).tolist(), size):
        stacked = (cache.read_rows(name, positions[rows], as_stored=True) for name in Fingerprint._fields)
        yield rows, OnsetIndex(Fingerprint(*stacked))


def _find_candidates(cache: ArrayCache, query_positions: Ints, reference_positions: Ints) -> dict[int, MatchCandidates]:
    """Return the candidates by row of `query_positions`, for the rows that have any."""
    by_row: dict[int, MatchCandidates] = defaultdict(dict)
    query_blocks = list(_iter_onset_blocks(cache, query_positions, _QUERY_BLOCK_SIZE))
    for reference_rows, reference_onsets in _iter_onset_blocks(cache, reference_positions, _REFERENCE_BLOCK_SIZE):
        for query_rows, query_onsets in query_blocks:
            for query_index, reference_index, score in query_onsets.find_matches(reference_onsets):
                candidates, reference_row = by_row[query_rows[query_index]], reference_rows[reference_index]
                candidates[reference_row] = max(score, candidates.get(reference_row, 0.0))
        for row, candidates in by_row.items():
            by_row[row] = dict(Counter(candidates).most_common(_MAX_CANDIDATES))
    return by_row
