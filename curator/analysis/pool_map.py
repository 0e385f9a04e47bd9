"""A 2-D similarity map of a pool sample, with audio excerpts. Its cost and size do not grow with the pool."""

import base64
from functools import partial
from typing import Any

import numpy as np
from sklearn.manifold import TSNE

from curator.analysis.similarity import SimilaritySpace
from curator.audio.encode import encode_excerpt
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import TrialKeys, score_trials
from curator.labels.splits import deduplicate_trials
from curator.labels.state import LabelState
from curator.learners.estimator_fitting import ModelConfidence
from curator.models.base import Countermeasure
from curator.store import catalog
from curator.store.samples import sample_trial_ids
from curator.trials.audio_map import map_over_audio
from curator.types import Floats, Trial

_RANDOM_SAMPLE_SIZE = 700  # Resource limit on the randomly sampled trials.
_MAX_SELECTED_TRIALS = 300  # Resource limit on the queued or annotated trials that are added to them.
_MIN_TRIALS_PER_SET = 40  # Keeps a small pool visible beside a large one. Heuristic.
_MIN_POINTS = 5  # No map is built from fewer trials. Heuristic.
_TSNE_PERPLEXITY = 30  # scikit-learn's default.
_TSNE_ITERATIONS = 400  # Resource limit; scikit-learn's default is 1,000.
_EXCERPT_SECONDS = 8  # Resource limit on the audio of one trial.
_MAX_TOTAL_SECONDS = 3600  # Resource limit on the audio of all trials.
_EXCERPT_BIT_RATE = 16_000  # At this rate, one hour of audio adds 10 MB to the page.


def build_pool_map(
    context: Context, model_name: str, model: Countermeasure, label_state: LabelState
) -> tuple[dict[str, Any] | None, list[Trial]]:
    """Return the JSON data that report.js draws, or None for too few trials, and the trials on the map."""
    consensus = label_state.consensus
    first_rounds = {item.content_key: str(item.round) for item in reversed(label_state.items) if item.kind != "known"}
    scores, trials = score_trials(context, model, _sample_map_trials(context, first_rounds.keys() | consensus.keys()))
    if len(trials) < _MIN_POINTS:
        return None, []
    try:
        estimator = ModelConfidence(context, context.config.abstention.estimator, model_name, model)
        estimator_name = estimator.name
        confidences = estimator.estimate_confidence(scores, TrialKeys.from_trials(trials))
    except CuratorError:  # For example, there is no training data to fit the estimator on.
        estimator_name, confidences = "distance from the threshold", np.abs(scores.margins)
    columns: dict[str, list[Any]] = {
        "score": [float(f"{score:.4g}") for score in scores.values],
        "label": [label.outcome if (label := consensus.get(trial.content_key)) else "" for trial in trials],
        "round": [first_rounds.get(trial.content_key, "") for trial in trials],
        "confidence": [float(f"{confidence:.4g}") for confidence in confidences],
        "set": [trial.set for trial in trials],
        "seconds": [round(trial.seconds, 1) for trial in trials],
    }
    for name in dict.fromkeys(name for trial in trials for name in trial.attributes):
        columns[f"{name} (column)" if name in columns else name] = [trial.attributes.get(name, "") for trial in trials]
    encode_mp3 = partial(encode_excerpt, seconds=_EXCERPT_SECONDS, container="mp3", bit_rate=_EXCERPT_BIT_RATE)
    excerpts = {trial.id: mp3 for trial, mp3 in map_over_audio(context, "Compressing audio", encode_mp3, trials)}
    x, y = _compute_layout(scores.richest[:]).astype(float).round(2).T.tolist()
    return {
        "names": [trial.name for trial in trials],
        "x": x,
        "y": y,
        "threshold": float(scores.threshold),
        "estimator": estimator_name,
        "columns": list(columns.items()),
        "seconds": _EXCERPT_SECONDS,
        "excerpts": [base64.b64encode(excerpts.get(trial.id, b"")).decode() for trial in trials],
    }, trials


def _sample_map_trials(context: Context, selected_keys: set[str]) -> list[Trial]:
    """Return a uniform sample of the pools, a minimum from each pool, and a sample of `selected_keys`."""
    with context.db.read() as tx:
        pools = [info for info in catalog.list_sets(tx) if info.role == "pool"]
        ids = sample_trial_ids(tx, pools, _RANDOM_SAMPLE_SIZE)
        for info in pools:
            ids += sample_trial_ids(tx, [info], min(_MIN_TRIALS_PER_SET, _RANDOM_SAMPLE_SIZE // len(pools)))
        trials = context.catalog.find_by_column(tx, "id", ids)
        trials += context.catalog.find_by_column(tx, "content", sorted(selected_keys)[:_MAX_SELECTED_TRIALS])
    pool_names = {info.name for info in pools}
    trials = deduplicate_trials(trial for trial in trials if trial.set in pool_names and not trial.problem)
    total_seconds = sum(min(trial.seconds, _EXCERPT_SECONDS) for trial in trials)
    return trials[:: 1 + int(total_seconds // _MAX_TOTAL_SECONDS)]


def _compute_layout(features: Floats) -> Floats:
    """Return (trials, 2) t-SNE coordinates (van der Maaten and Hinton 2008) in the space that `similar` uses."""
    perplexity = min(_TSNE_PERPLEXITY, (len(features) - 1) / 3)
    points = SimilaritySpace([features]).project_features([features])
    return TSNE(perplexity=perplexity, max_iter=_TSNE_ITERATIONS, init="random", random_state=0).fit_transform(points)
