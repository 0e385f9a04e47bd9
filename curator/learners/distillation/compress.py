"""`model compress`: distil a model into a small one."""

import hashlib
import json
import time
from dataclasses import dataclass

from curator import limits
from curator.context import Context
from curator.inference.held_out import HeldOutScores, store_held_out_scores
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import load_stored_model, register_model, resolve_model_name
from curator.inference.thresholds import fit_threshold
from curator.labels.splits import HELD_OUT_BASE, load_training_data
from curator.learners.adoption import compute_decision_change_rate, validate_model
from curator.learners.base import TrainingJob
from curator.learners.baselines import ComparedModel
from curator.learners.distillation.learner import DistillationLearner
from curator.learners.gain import dump_comparisons
from curator.learners.training import TRAINING_LOCK, get_checkpoint_path
from curator.metrics.validation import EerComparison
from curator.store.lineage import ModelDetails


@dataclass(frozen=True)
class CompressionResult:
    model: str
    parent: str
    """The teacher."""
    description: str
    labels: int
    """The number of annotated pool trials in the training data."""
    comparisons: list[EerComparison]
    """The teacher is `before`, and the student `after`."""
    decisions_changed: float | None
    """The fraction of a pool sample on which their decisions differ."""
    seconds: float


def compress_model(context: Context, *, name: str | None, teacher: str | None, seed: int) -> CompressionResult:
    limits.check_seed(seed)
    with context.lock_job(TRAINING_LOCK):
        start_time = time.monotonic()
        parent, teacher_model = load_stored_model(context, teacher)
        name = resolve_model_name(context, name, f"{parent.name}-small")
        data, index = load_training_data(context), PoolIndex.read(context)
        # Without a dev set, only the random sample can evaluate and calibrate the student, so it is withheld.
        has_dev = any(set_name != HELD_OUT_BASE for set_name in data.validation)
        withheld = [] if has_dev else [trial for trial in data.annotated if trial.content_key in data.random_sample]
        data = data.withhold_trials([trial.content_key for trial in withheld])
        steps = context.config.training.compress_steps
        inputs = ["compress", parent.fingerprint, teacher_model.threshold, data.compute_digest(), steps, seed]
        recipe = hashlib.sha256(json.dumps(inputs).encode() + index.trial_keys.keys.tobytes()).hexdigest()[:24]
        job = TrainingJob(teacher_model, parent.name, data, index, seed, get_checkpoint_path(context.root, recipe))
        candidate = DistillationLearner().train_candidate(context, job)
        student, description, label_count = candidate.model, candidate.description, len(data.annotated)
        held_out_scores = ComparedModel(name, student).compute_held_out_scores(context, withheld)
        store_held_out_scores(context, student, HeldOutScores(held_out_scores))
        fit_threshold(context, student, is_pool_trained=True)
        comparisons = validate_model(context, student, [ComparedModel(parent.name, teacher_model)], data).comparisons
        change_rate = compute_decision_change_rate(context, teacher_model, student, index)
        seconds = round(time.monotonic() - start_time, 1)
        details: ModelDetails = {
            "description": description,
            "labels": label_count,
            "comparisons": dump_comparisons(comparisons),
            "decisions_changed": change_rate,
            "seconds": seconds,
            "seed": seed,
            "steps": steps,
        }
        register_model(
            context, student, name, details, activate=False, parent=parent.name, recipe=recipe, labels=candidate.labels
        )
        job.checkpoint.unlink()
        return CompressionResult(name, parent.name, description, label_count, comparisons, change_rate, seconds)
