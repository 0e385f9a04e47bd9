"""Fitting a confidence estimator to a model and the workspace's training data."""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np

from curator.confidence import ESTIMATORS, TrainingScores, estimate_confidence
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import TrialKeys, score_trial_keys, score_trials
from curator.inference.stored_models import move_to_inference_device
from curator.labels.splits import get_class_indices, load_annotated_trials, sample_trials
from curator.labels.state import read_label_state
from curator.learners.network.recipes import train_domain_classifier
from curator.models.base import Countermeasure
from curator.models.hardware import select_device
from curator.models.serialization import load_model, save_model
from curator.progress import format_count, log_info
from curator.store import catalog, lineage
from curator.trials.audio_files import filter_available_trials
from curator.types import Floats, Scores, Trial

_MAX_FIT_TRIALS = 10_000  # known (or unknown) trials that an estimator is fitted to; limits time and memory
_MIN_FIT_TRIALS = 4  # below this, fitting an estimator is refused; a heuristic


def _split_known_and_unknown(context: Context, model_name: str) -> tuple[list[Trial], list[Trial]]:
    """Split the training data. Known trials are the base set and those that the model or an ancestor trained on."""
    with context.db.read() as tx:
        sets = [info for info in catalog.list_sets(tx) if info.role == "train"]
        base = context.catalog.list_in_sets(tx, (info for info in sets if info.known))
        supplements = context.catalog.list_in_sets(tx, (info for info in sets if not info.known))
        supplements += load_annotated_trials(context, tx, read_label_state(context, tx))
        history = (lineage.get_training_labels(tx, record.name) for record in lineage.get_ancestry(tx, model_name))
        known_keys = {key for labels in history for key, (label, _) in labels.items() if label}
        held_out = catalog.get_held_out_digests(tx)
    known_keys |= {trial.content_key for trial in base}
    usable = [trial for trial in (*base, *supplements) if trial.digest not in held_out]
    known = [trial for trial in usable if trial.content_key in known_keys and trial.label]
    return known, [trial for trial in usable if trial.content_key not in known_keys]


def create_abstention_estimator(context: Context, model_name: str, model: Countermeasure) -> "ModelConfidence":
    """Return the `abstention.estimator`. Without embeddings of training data, novelty falls back to max-prob."""
    name = context.config.abstention.estimator
    if name == "novelty":
        known = sample_trials(_split_known_and_unknown(context, model_name)[0], 10 * _MIN_FIT_TRIALS)
        scores = score_trials(context, model, known)[0]
        if len(scores) < _MIN_FIT_TRIALS or not scores.embeddings.shape[1]:
            log_info("Abstaining by max-prob, since novelty needs the model's embeddings of its training data.")
            name = "max-prob"
    return ModelConfidence(context, name, model_name, model)


class ModelConfidence:
    """The estimator `name`, bound to one model. `known` overrides the model's stored training trials."""

    def __init__(
        self, context: Context, name: str, model_name: str, model: Countermeasure, known: list[Trial] | None = None
    ) -> None:
        ESTIMATORS[name]  # an unknown name fails before any audio is scored
        self._context, self.name, self._model_name, self._model = context, name, model_name, model
        self._known_trials = known
        self._get_training_scores = cache(self._score_known_trials)

    def estimate_confidence(self, scores: Scores, trial_keys: TrialKeys) -> Floats:
        if self.name == "supervised":
            domain_scores, is_scored = score_trial_keys(self._context, self._load_domain_classifier(), trial_keys)
            values = np.full(len(trial_keys), domain_scores.values.max(initial=0))  # ranks unreadable audio last
            values[is_scored] = domain_scores.values
            scores = replace(scores, extras=scores.extras | {"supervised": values})
        return estimate_confidence(self.name, scores, self._get_training_scores)

    def _score_known_trials(self) -> TrainingScores:
        known = self._known_trials or _split_known_and_unknown(self._context, self._model_name)[0]
        scores, scored = score_trials(self._context, self._model, sample_trials(known, _MAX_FIT_TRIALS))
        if len(scored) < _MIN_FIT_TRIALS:
            raise CuratorError(
                f"The {self.name} estimator needs at least {_MIN_FIT_TRIALS} trials of the model's training data, and "
                f"has {len(scored)}. Add some with `curator add FILE --to train`, or use max-prob."
            )
        attacks = [trial.label if trial.label == "bonafide" else trial.attributes.get("attack", "") for trial in scored]
        return TrainingScores(scores, get_class_indices(scored), np.unique(np.array(attacks), return_inverse=True)[1])

    def _load_domain_classifier(self) -> Countermeasure:
        """Return the known/unknown classifier from the cache, training it first if it is missing."""
        context = self._context
        groups = _split_known_and_unknown(context, self._model_name)
        known, unknown = (sample_trials(trials, _MAX_FIT_TRIALS) for trials in groups)
        if min(len(known), len(unknown)) < _MIN_FIT_TRIALS:
            raise CuratorError(
                f"The supervised estimator needs at least {_MIN_FIT_TRIALS} known and {_MIN_FIT_TRIALS} unknown "
                f"trials, and has {len(known):,} and {len(unknown):,}. Known trials come from a train set; unknown "
                "ones from data that this model has not trained on: a set added with `--to train --unknown`, or an "
                "annotated round before `retrain`. Without them, use novelty."
            )
        recipe = "|".join("".join(trial.content_key for trial in trials) for trials in (known, unknown))
        path = context.root / "cache" / "estimators" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:24]}.safetensors"
        if not path.exists():
            unknown_count = format_count(len(unknown), "unknown trial")
            log_info(f"Training the supervised estimator on {len(known):,} known and {unknown_count}.")
            known, unknown = filter_available_trials(context, known), filter_available_trials(context, unknown)
            device = select_device(context.config.compute.device)
            save_model(train_domain_classifier(known, unknown, device, path.with_suffix(".pt")), path)
        return move_to_inference_device(context, load_model(path))
