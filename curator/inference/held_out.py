"""A model's held-out scores on the pool trials that it trained on. They are cached beside its plain scores."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from curator.context import Context
from curator.files import write_file
from curator.models.base import Countermeasure
from curator.store.arrays import ArrayCache, to_key_array
from curator.trials.audio_files import lock_registered_audio
from curator.types import Floats, Keys

_BONAFIDE_FILE = "bonafide-recordings.json"


@dataclass(frozen=True)
class HeldOutScores:
    trials: Mapping[str, float]
    """By content key."""
    bonafide_recordings: Sequence[float] = ()
    """The scores of a uniform sample of the pool's presumed bona fide recordings."""


def store_held_out_scores(context: Context, model: Countermeasure, scores: HeldOutScores) -> None:
    cache, keys = ArrayCache(_get_directory(context, model)), to_key_array(scores.trials)
    with lock_registered_audio(context, list(scores.trials)) as is_registered:
        if (mask := is_registered & (cache.locate_keys(keys) < 0)).any():
            cache.append_shard(keys[mask], {"score": np.array(list(scores.trials.values()), np.float32)[mask]})
    if scores.bonafide_recordings:
        write_file(cache.directory / _BONAFIDE_FILE, json.dumps(sorted(scores.bonafide_recordings)))


def read_held_out_scores(context: Context, model: Countermeasure, keys: Keys) -> Floats:
    """Return the held-out score for each of `keys`, or NaN if there is none."""
    cache, scores = ArrayCache(_get_directory(context, model)), np.full(len(keys), np.nan)
    positions = cache.locate_keys(keys)
    if (mask := positions >= 0).any():
        scores[mask] = cache.read_rows("score", positions[mask])
    return scores


def read_held_out_bonafide_scores(context: Context, model: Countermeasure) -> Floats:
    """Return one score for each sampled, presumed bona fide pool recording. Not every model has any."""
    path = _get_directory(context, model) / _BONAFIDE_FILE
    return np.array(json.loads(path.read_text()) if path.exists() else [])


def _get_directory(context: Context, model: Countermeasure) -> Path:
    return context.get_cache_directory(model.fingerprint).with_name(f"{model.fingerprint}-cross-fitted")
