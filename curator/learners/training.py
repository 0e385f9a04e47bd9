"""`train` and `retrain`: train a candidate, store it, and activate it if it passes validation."""

import hashlib
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path

from curator import limits
from curator.context import Context
from curator.errors import CuratorError
from curator.inference.held_out import store_held_out_scores
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import load_stored_model, register_model, resolve_model_name
from curator.labels.splits import load_training_data
from curator.labels.state import read_label_state
from curator.learners.adoption import compute_decision_change_rate, train_and_validate_candidate, validate_model
from curator.learners.base import CandidateModel
from curator.learners.baselines import read_baseline_models
from curator.learners.gain import dump_comparisons, read_comparisons
from curator.learners.network.learner import train_from_scratch
from curator.learners.probe.learner import build_candidate, fit_probe
from curator.metrics.adoption import AdoptionDecision
from curator.metrics.validation import EerComparison
from curator.models.base import Countermeasure
from curator.progress import log_info
from curator.store import erasure, lineage
from curator.store.lineage import ModelDetails, ModelRecord
from curator.trials.audio_files import verify_files

TRAINING_LOCK = "training"


@dataclass(frozen=True)
class TrainingResult:
    model: str
    parent: str | None
    description: str
    adopted: bool
    reason: str
    """The result of validation, even if `adopt` overrode it."""
    trained: bool
    """False if a stored model with the same data, settings and seed was reused."""
    labels: int
    """The number of labelled pool trials in the training data."""
    comparisons: list[EerComparison]
    """With the previously active model."""
    seconds: float


def train_model(context: Context, *, seed: int = 0, name: str | None = None, adopt: bool = False) -> TrainingResult:
    limits.check_seed(seed)
    with context.lock_job(TRAINING_LOCK):
        run = _TrainingRun(context, "train", seed, adopt)
        if existing := run.reuse_stored_model(any_parent=True):
            return existing
        name = resolve_model_name(context, name, context.config.model.network)
        with context.db.read() as tx:
            has_active_model = lineage.get_active_name(tx) is not None
        baselines = read_baseline_models(context).baselines if has_active_model else []
        checkpoint = get_checkpoint_path(context.root, run.recipe)
        # The trials that choose the epoch favour the candidate, so others compare it with the baselines.
        training_data, validation_data = run.data.split_validation() if baselines else (run.data, run.data)
        candidate = train_from_scratch(context, training_data, seed, checkpoint)
        decision = validate_model(context, candidate.model, baselines, validation_data)
        return run.store_candidate(candidate, name, run.build_details(candidate, decision), checkpoint)


def retrain_model(context: Context, *, seed: int = 0, name: str | None = None, adopt: bool = False) -> TrainingResult:
    limits.check_seed(seed)
    with context.lock_job(TRAINING_LOCK):
        run = _TrainingRun(context, "retrain", seed, adopt)
        if existing := run.reuse_stored_model(any_parent=False):
            return existing
        if not run.data.pool_trials and not run.data.unknown:
            raise CuratorError(
                "There are no new labels to train on. Run `curator select`, "
                "then label in Label Studio or with `curator label FILE`."
            )
        resolve_model_name(context, name or None, "")  # reject an invalid name before training
        _fit_initial_model(context)
        models = read_baseline_models(context)
        parent, index = models.active, PoolIndex.read(context)
        checkpoint = get_checkpoint_path(context.root, run.recipe + parent.model.fingerprint)
        validated = train_and_validate_candidate(
            context, models, run.data, index, seed=seed, checkpoint=checkpoint, ancestor_name=parent.name
        )
        candidate, decision, best = validated.candidate, validated.decision, validated.baseline_models.best
        details = run.build_details(candidate, decision)
        name = resolve_model_name(context, name, f"{candidate.model.kind}-{details['labels']}")
        details["decisions_changed"] = compute_decision_change_rate(context, parent.model, candidate.model, index)
        if validated.spoof_prior is not None:
            details["spoof_prior"] = validated.spoof_prior
        details["change"] = decision.changes.get(parent.name)
        details["doubt"] = {"kind": issue.kind, "reason": issue.reason} if (issue := decision.label_issue) else None
        # A forced adoption resets the best model. Otherwise the next candidate would be rejected for the same reason.
        details["best"] = name if best is validated.compared_model or (adopt and not decision.adopted) else best.name
        return run.store_candidate(candidate, name, details, checkpoint, parent.name)


def load_or_fit_model(context: Context) -> tuple[ModelRecord, Countermeasure]:
    """Load the active model. In a workspace without models, first fit a probe that uses no pool label."""
    if not _has_models(context):
        with context.lock_job(TRAINING_LOCK):
            _fit_initial_model(context)
    return load_stored_model(context)


def _has_models(context: Context) -> bool:
    with context.db.read() as tx:
        return bool(lineage.list_models(tx))


def _fit_initial_model(context: Context) -> None:
    if _has_models(context):
        return
    data, index = replace(load_training_data(context), annotated=[], bags=[]), PoolIndex.read(context)
    if not len(index.trial_keys):
        raise CuratorError("There is no model yet, and no pool to fit one to. Add audio with `curator add`.")
    log_info("There is no model yet, so a probe is fitted to the unlabelled pool. `curator model import` adds a CM.")
    fit = fit_probe(context, None, data, index)
    candidate = build_candidate(fit, data)
    store_held_out_scores(context, fit.probe, fit.estimates.held_out)
    details: ModelDetails = {"description": candidate.description, "labels": 0}
    name = resolve_model_name(context, None, "probe-0")
    register_model(context, fit.probe, name, details, activate=True, labels=candidate.labels)


def get_checkpoint_path(workspace_root: Path, recipe: str) -> Path:
    return workspace_root / "cache" / "training" / f"{recipe}.pt"


class _TrainingRun:
    """The inputs of one `train` or `retrain` command. `recipe` is a hash of `command`, data, settings and `seed`."""

    def __init__(self, context: Context, command: str, seed: int, adopt: bool) -> None:
        self._context, self._seed, self._adopt, self._start_time = context, seed, adopt, time.monotonic()
        state = read_label_state(context)
        self._annotation_count = len(state.history)
        self._round = max((item.round for item in state.items if state.get_votes(item.content_key)), default=None)
        self.data = data = load_training_data(context)
        # An empty `probe.extractors` is omitted, so that the recipes of models stored without that key still match.
        excluded = None if context.config.probe.extractors else {"probe": {"extractors"}}
        self._settings = context.config.model_dump(include={"model", "probe", "training"}, exclude=excluded)
        # Missing audio is hashed too, so that restoring it causes retraining.
        failures = verify_files(context, [*data.base, *data.pool_trials, *data.unknown, *data.dev])[1]
        inputs: list[object] = [command, data.compute_digest(), sorted(trial.content_key for trial, _ in failures)]
        with context.db.read() as tx:  # an erased clip may be one of a probe's landmarks
            inputs += [count] if (count := erasure.get_erasure_count(tx)) else []
        self.recipe = hashlib.sha256(json.dumps([*inputs, self._settings, seed]).encode()).hexdigest()[:24]

    def reuse_stored_model(self, *, any_parent: bool) -> TrainingResult | None:
        """Return the latest model with this recipe. Unless `any_parent`, it must be the active model or its child."""
        with self._context.db.write() as tx:
            active = lineage.get_active_name(tx)
            for record in reversed(lineage.list_models(tx)):
                if record.recipe == self.recipe and (any_parent or active in (record.name, record.parent)):
                    lineage.set_details(tx, record.name, record.details | {"history": self._annotation_count})
                    if self._adopt:
                        lineage.set_active_model(tx, record.name)
                    return _build_result(record, adopted=self._adopt or record.name == active, trained=False)
        return None

    def build_details(self, candidate: CandidateModel, decision: AdoptionDecision) -> ModelDetails:
        training_keys = {key for key, _, _ in candidate.labels}
        return {
            "history": self._annotation_count,
            "round": self._round,
            "description": candidate.description,
            "config": self._settings,
            "seed": self._seed,
            "labels": len(training_keys.intersection(trial.content_key for trial in self.data.pool_trials)),
            "comparisons": dump_comparisons(decision.comparisons),
            "adopted": decision.adopted,
            "reason": decision.reason,
            "seconds": round(time.monotonic() - self._start_time, 1),
        }

    def store_candidate(
        self, candidate: CandidateModel, name: str, details: ModelDetails, checkpoint: Path, parent: str | None = None
    ) -> TrainingResult:
        context, model, adopted = self._context, candidate.model, details["adopted"] or self._adopt
        record = register_model(
            context, model, name, details, activate=adopted, parent=parent, recipe=self.recipe, labels=candidate.labels
        )
        checkpoint.unlink(missing_ok=True)
        return _build_result(record, adopted=adopted, trained=True)


def _build_result(record: ModelRecord, *, adopted: bool, trained: bool) -> TrainingResult:
    return TrainingResult(
        model=record.name,
        parent=record.parent,
        description=record.details["description"],
        adopted=adopted,
        reason=record.details["reason"],
        trained=trained,
        labels=record.details["labels"],
        comparisons=read_comparisons(record),
        seconds=record.details["seconds"],
    )
