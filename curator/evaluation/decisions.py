"""The thresholds behind a decision: on the score, for a bona fide rejection rate, and on the confidence."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from curator.context import Context
from curator.errors import CuratorError
from curator.evaluation.measures import aggregate_recordings, to_score_arrays, validate_fraction
from curator.evaluation.operating_points import LabelledScores, score_labelled_pool, score_labelled_sets
from curator.inference.held_out import read_held_out_bonafide_scores
from curator.inference.outputs import TrialKeys, score_trials
from curator.learners.baselines import read_compared_model
from curator.learners.estimator_fitting import ModelConfidence
from curator.metrics.abstention import compute_retention_threshold
from curator.metrics.detection import compute_rejection_threshold
from curator.models.base import Countermeasure
from curator.progress import format_count, log_info
from curator.store import catalog
from curator.types import BONAFIDE, Bools, Floats

ABSTAIN = "abstain"
_POOL_SAMPLE_SIZE = 500  # pool trials that set the confidence threshold if there is no dev set; a resource limit
_CLEAR_SPOOF_QUANTILE = 0.02  # of the bona fide scores: a rejected score below it is a clear spoof; a heuristic


@dataclass(frozen=True)
class BonafideReference:
    """Held-out scores of bona fide speech."""

    source: str
    scores: Floats
    has_untrusted_labels: bool = False


@dataclass(frozen=True)
class DecisionThresholds:
    score: float
    confidence: float
    estimator: str
    source: str
    """The name of the labelled trials that the thresholds were fitted on."""
    clear_spoof: float
    """A score at or below this is `spoof` at any confidence."""

    def decide(self, scores: Floats, confidences: Floats, is_known: Bools) -> NDArray[np.str_]:
        """Abstain at a low confidence, unless the score is a clear spoof's or the model trained on the audio."""
        is_decided = (confidences >= self.confidence) | (scores <= self.clear_spoof) | is_known
        return np.where(is_decided, np.where(scores > self.score, "bonafide", "spoof"), ABSTAIN)


def _score_known_dev_sets(context: Context, model: Countermeasure) -> LabelledScores:
    with context.db.read() as tx:
        sets = [info for info in catalog.list_sets(tx) if info.role == "dev" and info.known]
    return score_labelled_sets(context, model, sets)


def _find_bonafide_reference(
    context: Context, model_name: str, model: Countermeasure, by_recording: bool
) -> BonafideReference:
    """Return the first of: dev, the pool recordings that the learner held out, the random sample or trusted labels."""
    labelled = _score_known_dev_sets(context, model)
    if BONAFIDE not in labelled.classes:
        if len(held_out := read_held_out_bonafide_scores(context, model)):
            return BonafideReference("held-out pool recordings", held_out)
        compared = read_compared_model(context, model_name, model)
        options = (score_labelled_pool(context, compared, trusted=trusted) for trusted in (False, True))
        labelled = max(options, key=lambda pool: (BONAFIDE in pool.classes, len(pool.rows) - pool.untrusted_count))
    if BONAFIDE not in labelled.classes:
        raise CuratorError(
            "Decisions need labelled bona fide trials to set their thresholds. Add some with "
            "`curator add FILE --to dev`, or label a random sample: `curator select --audit 0.2`."
        )
    scores, classes = to_score_arrays(aggregate_recordings(labelled.rows) if by_recording else labelled.rows)
    if BONAFIDE not in classes:
        raise CuratorError(f"No recording in {labelled.set} is entirely bona fide. Add some to dev.")
    return BonafideReference(labelled.set, scores[classes == BONAFIDE], bool(labelled.untrusted_count))


def _fit_conformal_threshold(reference: BonafideReference, reject_real: float) -> float:
    """Return a threshold that on average rejects at most `reject_real` of new bona fide trials (Vovk et al. 2005)."""
    validate_fraction(reject_real, "--reject-real")
    count = len(reference.scores)
    rejected_count = int(reject_real * (count + 1) + 1e-9) - 1
    if rejected_count < 0:
        log_info(
            f"With only {format_count(count, 'bona fide trial')} in {reference.source}, expect about "
            f"{1 / (count + 1):.1%} of bona fide speech to be rejected. More trials would allow a lower rate."
        )
    if reference.has_untrusted_labels:
        log_info("Annotators' labels set this threshold. Spoofs labelled bona fide make it more lenient than intended.")
    return compute_rejection_threshold(reference.scores, max(rejected_count, 0))


def fit_recording_threshold(context: Context, model_name: str, model: Countermeasure, reject_real: float) -> float:
    """Return the threshold of `score --by-recording --reject-real`."""
    return _fit_conformal_threshold(_find_bonafide_reference(context, model_name, model, True), reject_real)


def _fit_confidence_threshold(
    context: Context, model_name: str, model: Countermeasure, estimator: ModelConfidence
) -> float:
    dev = _score_known_dev_sets(context, model)
    known_trials = dev.trials
    if BONAFIDE not in dev.classes:
        training_labels = read_compared_model(context, model_name, model).training_labels
        with context.db.read() as tx:
            pool = context.catalog.get_by_id(tx, catalog.sample_pool_ids(tx, _POOL_SAMPLE_SIZE))
        # A model is overconfident on its training data, and the confidence threshold needs no labels.
        known_trials = [trial for trial in pool if trial.content_key not in training_labels] or pool
    scores, trials = score_trials(context, model, known_trials)
    confidences = estimator.estimate_confidence(scores, TrialKeys.from_trials(trials))
    return compute_retention_threshold(confidences, context.config.abstention.keep)


def compute_decision_thresholds(
    context: Context,
    model_name: str,
    model: Countermeasure,
    estimator: ModelConfidence,
    *,
    reject_real: float | None = None,
    by_recording: bool = False,
) -> DecisionThresholds:
    """The score threshold is `model.threshold`, unless `reject_real` gives a bona fide rejection rate."""
    reference = _find_bonafide_reference(context, model_name, model, by_recording)
    score = model.threshold if reject_real is None else _fit_conformal_threshold(reference, reject_real)
    confidence = _fit_confidence_threshold(context, model_name, model, estimator)
    clear_spoof = min(score, float(np.quantile(reference.scores, _CLEAR_SPOOF_QUANTILE)))
    return DecisionThresholds(score, confidence, estimator.name, reference.source, clear_spoof)
