"""Training a candidate and deciding on its adoption, for `retrain`, `watch` and `simulate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.held_out import store_held_out_scores
from curator.inference.outputs import CachedFeatures, TrialKeys, score_by_content_key
from curator.inference.pool import PoolIndex
from curator.inference.thresholds import fit_threshold
from curator.labels.splits import (
    TrainingData,
    compute_recording_groups,
    compute_unit_scores,
    get_class_indices,
    group_by_recording,
    sample_per_class,
)
from curator.learners import validation_sets
from curator.learners.base import CandidateModel, PoolEstimates, TrainingJob, create_learner
from curator.learners.baselines import BaselineModels, ComparedModel
from curator.learners.probe.learner import ProbeLearner, fit_probe
from curator.learners.validation_sets import score_validation_set
from curator.metrics.adoption import AdoptionDecision, PoolSummary, decide_adoption
from curator.metrics.class_prior import SCARCE_PRIOR
from curator.metrics.label_checks import AurocEstimate, LabelQualityIssue, estimate_auroc, find_label_issue
from curator.metrics.validation import ValidationScores
from curator.models.base import Countermeasure, compute_score
from curator.progress import log_info
from curator.types import Trial

_POOL_SAMPLE_SIZE = 1000  # trials that represent the pool in validation; limits scoring time
_MAX_WITHHELD_TRIALS = 400  # of that sample, reserved to validate a learner that is not cross-fitted; a heuristic
_WITHHELD_FRACTION = 0.2  # the same for a pool that is smaller than the sample
_BASE_SAMPLE_PER_CLASS = 100  # base trials that pool labels are checked against; limits encoding time


@dataclass(frozen=True)
class ValidatedCandidate:
    candidate: CandidateModel
    compared_model: ComparedModel
    """The candidate as a baseline for later ones. Until it is stored, its name is its fingerprint."""
    decision: AdoptionDecision
    baseline_models: BaselineModels
    """Updated with `decision`."""
    spoof_prior: float | None
    """A probe's estimate of the pool's spoofed fraction."""


def train_and_validate_candidate(
    context: Context,
    models: BaselineModels,
    data: TrainingData,
    index: PoolIndex,
    *,
    seed: int,
    checkpoint: Path,
    ancestor_name: str,
) -> ValidatedCandidate:
    """Train a candidate from `models.active` with the configured learner. See `TrainingJob` for the parameters."""
    parent, baselines, pool = models.active.model, models.baselines, _sample_pool(context, index)
    learner = create_learner(context.config)
    if not learner.can_train(parent):
        log_info(f"model.learner='{context.config.model.learner}' cannot train this model, so a probe is fitted.")
        learner = ProbeLearner()
    labelled_keys = {trial.content_key for trial in data.pool_trials}
    unlabelled = [trial for trial in pool if trial.content_key not in labelled_keys]
    withheld = [] if learner.is_cross_fitted else _select_withheld_trials(pool, labelled_keys)
    training_data = data.withhold_trials([trial.content_key for trial in withheld])
    job = TrainingJob(parent, ancestor_name, training_data, index, seed, checkpoint)
    candidate = learner.train_candidate(context, job)
    if context.temporary_cache_directory:
        context.temporary_fingerprints.add(candidate.model.fingerprint)
    if candidate.estimates:
        store_held_out_scores(context, candidate.model, candidate.estimates.held_out)
    fit_threshold(context, candidate.model, is_pool_trained=True)

    # A network has no held-out scores for its labels, so those of a probe on the same labels validate them.
    estimates = candidate.estimates or (_estimate_with_probe(context, parent, data, index) if labelled_keys else None)
    cross_fitted = estimates.held_out.trials if estimates else {}
    subset = validation_sets.limit_validation_labels(data)
    label_sets = [
        score_validation_set(context, label_set, cross_fitted, baselines, pool=pool)
        for label_set in validation_sets.build_pool_label_sets(subset, unlabelled)
    ]
    is_first_retraining = labelled_keys.isdisjoint(models.active.training_labels)
    is_scarce = estimates is not None and estimates.prior.max_spoof_fraction < SCARCE_PRIOR
    can_be_reversed = estimates is not None and not is_scarce
    base_auroc = _estimate_base_auroc(context, parent, data, index) if is_first_retraining and can_be_reversed else None
    issue = find_label_issue(
        label_sets, gold_answers=data.gold_answers, base_auroc=base_auroc, has_scarce_spoofs=is_scarce
    )

    training_labels = {**models.active.training_labels, **{key: label for key, label, _ in candidate.labels}}
    compared = ComparedModel(candidate.model.fingerprint, candidate.model, training_labels)
    sets = _score_held_out_sets(context, compared, baselines, data)
    if learner.is_cross_fitted:
        sets += label_sets
    elif (teacher_decision := decide_adoption(label_sets, _list_comparable_baselines(labelled_keys, models))).adopted:
        scores = compared.compute_held_out_scores(context, withheld)
        pseudo_labelled = validation_sets.build_pseudo_labelled_set(withheld, cross_fitted)
        sets.append(score_validation_set(context, pseudo_labelled, scores, baselines))
    elif not any(scored_set.role == "dev" for scored_set in sets):
        reason = "Cannot validate the network: there is no dev set, and its teacher probe failed validation."
        issue = issue or LabelQualityIssue("too few", f"{reason} {teacher_decision.reason}")
    names, tolerance = [baseline.name for baseline in baselines], context.config.training.base_tolerance
    summary = _summarize_pool(context, models.active, compared, estimates, pool) if estimates else None
    decision = decide_adoption(sets, names, label_issue=issue, base_tolerance=tolerance, pool=summary)
    spoof_prior = estimates.prior.spoof_fraction if estimates else None
    return ValidatedCandidate(
        candidate, compared, decision, _update_baseline_models(models, compared, decision), spoof_prior
    )


def validate_model(
    context: Context, model: Countermeasure, baselines: Sequence[ComparedModel], data: TrainingData
) -> AdoptionDecision:
    """Validate `model` on dev and held-out base data. Without dev or pool labels, the base data counts as dev."""
    sets = _score_held_out_sets(context, ComparedModel(model.fingerprint, model), baselines, data)
    if not data.pool_trials and all(scored_set.role == "base" for scored_set in sets):
        sets = [replace(scored_set, role="dev") for scored_set in sets]
    names = [baseline.name for baseline in baselines]
    return decide_adoption(sets, names, base_tolerance=context.config.training.base_tolerance)


def compute_decision_change_rate(
    context: Context, before: Countermeasure, after: Countermeasure, index: PoolIndex
) -> float | None:
    """Return the fraction of a fixed pool sample on which two models' decisions differ. It needs no labels."""
    pool = _sample_pool(context, index)
    old, new = (score_by_content_key(context, model, pool) for model in (before, after))
    changes = [(old[key] > before.threshold) != (new[key] > after.threshold) for key in old.keys() & new.keys()]
    return float(np.mean(changes)) if changes else None


def _estimate_with_probe(
    context: Context, parent: Countermeasure, data: TrainingData, index: PoolIndex
) -> PoolEstimates | None:
    try:
        return fit_probe(context, parent, data, index).estimates
    except CuratorError:  # `parent` has no features for a probe, so only dev can validate the candidate
        return None


def _estimate_base_auroc(
    context: Context, parent: Countermeasure, data: TrainingData, index: PoolIndex
) -> AurocEstimate | None:
    """Return the AUROC on base trials of a probe fitted to pool labels alone, or None without a base set."""
    base = sample_per_class(data.base, _BASE_SAMPLE_PER_CLASS)
    if not base or not data.pool_trials:
        return None
    probe = fit_probe(context, parent, replace(data, base=[], unknown=[]), index).probe
    features, scores = CachedFeatures(context, probe.sources, TrialKeys.from_trials(base)), np.full(len(base), np.nan)
    if len(rows := np.flatnonzero(features.available)):
        scores[rows] = compute_score(features.run_head(probe, rows)).tolist()
    return estimate_auroc(scores, get_class_indices(base), compute_recording_groups(base))


def _summarize_pool(
    context: Context, active: ComparedModel, candidate: ComparedModel, estimates: PoolEstimates, pool: Sequence[Trial]
) -> PoolSummary:
    recordings = group_by_recording(pool)

    def measure_rejection(compared: ComparedModel) -> tuple[int, int]:
        scores = compute_unit_scores(recordings, compared.compute_held_out_scores(context, pool))
        return int((scores <= compared.model.threshold).sum()), int(np.isfinite(scores).sum())

    is_probe = candidate.model.has_frozen_features
    return PoolSummary(
        active_rejections=measure_rejection(active),
        candidate_rejections=measure_rejection(candidate),
        prior=estimates.prior,
        detection_rate=estimates.detection_rate if is_probe else None,
        is_refit=is_probe and active.model.has_frozen_features,
    )


def _update_baseline_models(models: BaselineModels, new: ComparedModel, decision: AdoptionDecision) -> BaselineModels:
    if not decision.adopted:
        return models
    change = decision.changes.get(models.best.name)
    is_best = change is None or change.estimate <= 0
    return replace(models, active=new, best=new if is_best else models.best)


def _sample_pool(context: Context, index: PoolIndex) -> list[Trial]:
    """Return a uniform sample without labels, which is part of the sample that a probe trains on."""
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, index.sample_recordings(_POOL_SAMPLE_SIZE).ids.tolist())
    return [replace(trial, label=None) for trial in trials]


def _list_comparable_baselines(labelled_keys: set[str], models: BaselineModels) -> list[str]:
    """Return the baselines that have held-out scores for all `labelled_keys`, or else the imported model."""
    return [
        baseline.name
        for baseline in models.baselines
        if baseline.model.has_frozen_features or labelled_keys.isdisjoint(baseline.training_labels)
    ] or [models.imported.name]


def _select_withheld_trials(pool: Sequence[Trial], labelled_keys: set[str]) -> list[Trial]:
    count = _MAX_WITHHELD_TRIALS if len(pool) == _POOL_SAMPLE_SIZE else int(len(pool) * _WITHHELD_FRACTION)
    return [trial for trial in pool[:count] if trial.content_key not in labelled_keys]


def _score_held_out_sets(
    context: Context, candidate: ComparedModel, baselines: Sequence[ComparedModel], data: TrainingData
) -> list[ValidationScores]:
    sets = [
        score_validation_set(context, held_out, candidate.compute_held_out_scores(context, held_out.trials), baselines)
        for held_out in validation_sets.build_held_out_sets(data)
    ]
    for scored_set in sets:
        for name, scores in scored_set.baselines.items():
            if scored_set.role == "dev" and (missing_count := int(np.isnan(scores).sum())):
                log_info(
                    f"'{name}' has no score for {missing_count:,} of the {len(scores):,} trials in {scored_set.name}, "
                    "or trained on them, so validation excludes them. A table of precomputed outputs must list them."
                )
    return sets
