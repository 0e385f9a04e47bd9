"""A model's window head and its outputs for trials, cached beside the model's other outputs."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from curator.audio.trials import read_batch
from curator.audio.windows import select_windows
from curator.context import Context
from curator.detection.windows import MAX_WINDOW_COUNT, WindowHead
from curator.errors import AudioError
from curator.evaluation.window_heads import WindowTrainingData, fit_window_head
from curator.files import write_file
from curator.inference.outputs import (
    Arrays,
    TrialKeys,
    map_on_engine,
    map_trial_batches,
    select_distinct,
    store_results,
)
from curator.models.base import Countermeasure
from curator.models.windows import compute_window_features
from curator.progress import create_progress_bar, log_info
from curator.store.arrays import ArrayCache
from curator.types import Floats, Keys, Trial

_LOCK = "scoring windows"
_ARRAY_NAME = "outputs"


def _get_directory(context: Context, model: Countermeasure) -> Path:
    return context.get_cache_directory(model.fingerprint).with_name(f"{model.fingerprint}-windows")


def load_window_head(context: Context, model: Countermeasure) -> WindowHead | None:
    """Return the head of `model`, which is fitted again whenever its labels or its threshold have changed."""
    if not model.takes_audio:
        return None
    data, path = WindowTrainingData.read(context), _get_directory(context, model) / "head.json"
    inputs = [data.compute_digest(), model.threshold]
    with context.lock_job(_LOCK):
        if not path.exists() or (stored := json.loads(path.read_bytes()))["inputs"] != inputs:
            head = fit_window_head(context, model, data)
            stored = {"inputs": inputs, "head": head and asdict(head)}
            write_file(path, json.dumps(stored))
    if not stored["head"]:
        log_info(
            "Scoring whole segments only: windows need at least 10 labelled bona fide trials that the model accepts."
        )
    return stored["head"] and WindowHead(**stored["head"])


def _compute_batch(head: WindowHead, model: Countermeasure, trials: Sequence[Trial]) -> tuple[Keys, Arrays]:
    """A trial without speech has no windows. One whose audio fails is left out."""
    decoded = [(trial, wave) for trial, wave in read_batch(trials) if not isinstance(wave, AudioError)]
    outputs = np.full((len(decoded), MAX_WINDOW_COUNT), np.inf, np.float32)
    for row, (trial, wave) in enumerate(decoded):
        if trial.speech:
            indices = select_windows(wave)
            outputs[row] = head.compute_outputs(compute_window_features(model, wave, indices), indices)
    return TrialKeys.from_trials([trial for trial, _ in decoded]).keys, {_ARRAY_NAME: outputs}


def compute_unregistered_outputs(
    context: Context, model: Countermeasure, head: WindowHead, trials: Sequence[Trial]
) -> Floats:
    """Return one row of window outputs for each of `trials`, which need no row in the workspace."""
    results = map_on_engine(context, partial(_compute_batch, head), model, ([trial] for trial in trials))
    return np.concatenate([arrays[_ARRAY_NAME] for _, arrays in results])


def compute_window_outputs(context: Context, model: Countermeasure, head: WindowHead, trial_keys: TrialKeys) -> Floats:
    """Return one row of window outputs for each trial, and cache them. Outputs of other weights are discarded."""
    directory = _get_directory(context, model)
    weights_path, weights = directory / "weights.json", json.dumps(head.weights)

    def iter_results(missing: TrialKeys) -> Iterator[tuple[Keys, Arrays]]:
        with create_progress_bar("Scoring windows (--no-windows skips this)", len(missing)) as progress:
            for keys, arrays in map_trial_batches(context, partial(_compute_batch, head), model, missing):
                progress.update(len(keys))
                if len(keys):
                    yield keys, arrays

    with context.lock_job(_LOCK):
        if not weights_path.exists() or weights_path.read_text() != weights:
            for shard in directory.glob("*/"):
                shutil.rmtree(shard)
            write_file(weights_path, weights)
        cache = ArrayCache(directory)
        if len(missing := select_distinct(trial_keys, cache.locate_keys(trial_keys.keys) < 0)):
            store_results(context, {"": cache}, iter_results(missing), 0, compact=False)
        positions = cache.locate_keys(trial_keys.keys)
        outputs = np.full((len(positions), MAX_WINDOW_COUNT), np.inf, np.float32)
        if (is_cached := positions >= 0).any():
            outputs[is_cached] = cache.read_rows(_ARRAY_NAME, positions[is_cached])
    return outputs
