"""Gradient training on the workspace's data: from scratch, or by fine-tuning the parent model."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.special import expit

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import score_trial_keys
from curator.inference.pool import PoolIndex
from curator.inference.stored_models import load_root_ancestor, move_to_inference_device
from curator.labels.splits import TrainingData, has_both_classes
from curator.learners.base import CandidateModel, Learner, TrainingJob
from curator.learners.network import recipes
from curator.learners.network.audio_store import open_caching_reader
from curator.learners.network.batches import UNKNOWN_TARGET, AudioReader, Example
from curator.learners.network.loop import TrainingPlan, fit_network
from curator.learners.probe.learner import fit_probe
from curator.models.base import Countermeasure
from curator.models.hardware import select_device
from curator.progress import log_info
from curator.store.arrays import to_key_array
from curator.trials.audio_files import filter_available_trials
from curator.trials.leakage import compute_leakage_mask
from curator.types import Trial

_MAX_PSEUDO_LABELS = 6000  # pool trials that the teacher probe labels for fine-tuning; limits encoding time
_MIN_TEACHER_LABELS_PER_CLASS = 10  # with fewer pool labels, there is no teacher probe; a heuristic
_MEDIAN_LOG_ODDS = 4.0  # the teacher's median absolute margin is scaled to this, a probability of 98 %
_MIN_SPEECH_FRACTION = 0.1  # a clip with less speech gets no pseudo-label; a heuristic


class NetworkLearner(Learner):
    """Fine-tunes a copy of the parent's network."""

    def can_train(self, parent: Countermeasure) -> bool:
        return parent.base_network is not None and parent.base_network.is_trainable

    def train_candidate(self, context: Context, job: TrainingJob) -> CandidateModel:
        network, origin = job.parent.base_network, load_root_ancestor(context, job.ancestor_name).base_network
        assert network is not None and origin is not None
        settings, data = context.config.training, job.data
        base, supplement = (build_labelled_examples(context, data, trials) for trials in (data.base, data.annotated))
        if settings.energy_margin:
            supplement += _build_unknown_examples(context, data.unknown)
        else:
            supplement += build_labelled_examples(context, data, data.unknown)
        pseudo_labelled = _pseudo_label_pool(context, network, data, job.index) if settings.self_training else []
        suffix = f", with a probe's pseudo-labels for {len(pseudo_labelled):,} more" if pseudo_labelled else ""
        return train_network(
            context,
            recipes.copy_for_fine_tuning(network),
            lambda read: recipes.plan_fine_tuning(origin, base, supplement, pseudo_labelled, read, settings, job.seed),
            examples=base + supplement,
            description=f"the {network.kind} model, fine-tuned on {len(base):,} base trials and "
            f"{len(data.annotated):,} pool labels{suffix}.",
            checkpoint=job.checkpoint,
        )


def train_from_scratch(context: Context, data: TrainingData, seed: int, checkpoint: Path) -> CandidateModel:
    """Train a new network. Labels of `data.unknown` are not used, as with the poster's T2 and T3 supplements."""
    settings = context.config.training
    if settings.energy_margin:
        unknown = _build_unknown_examples(context, data.unknown + data.annotated)
        if not unknown:
            raise CuratorError(
                f"training.energy_margin={settings.energy_margin} needs unknown data, and there is none. "
                "Add some with `curator add FILE --to train --name NAME --unknown`."
            )
        examples = build_labelled_examples(context, data, data.base) + unknown
    else:
        examples = build_labelled_examples(context, data, data.base + data.annotated)
    model, dev = recipes.create_network(context.config.model, seed), build_labelled_examples(context, data, data.dev)
    return train_network(
        context,
        model,
        lambda read: recipes.plan_initial_training(examples, dev, read, settings, seed),
        examples=examples,
        description=f"a new {model.kind} on {len(examples):,} trials.",
        checkpoint=checkpoint,
    )


def train_network(
    context: Context,
    model: Countermeasure,
    create_plan: Callable[[AudioReader], TrainingPlan],
    *,
    examples: Sequence[Example],
    description: str,
    checkpoint: Path,
) -> CandidateModel:
    """Train `model` in place, and return it with `examples` as its training labels."""
    classes = [example.target > 0.5 for example in examples if example.target != UNKNOWN_TARGET]
    if len(set(classes)) < 2:
        raise CuratorError(
            f"Training needs both bona fide and spoofed trials, and has {classes.count(True):,} and "
            f"{classes.count(False):,}. Add some with `curator add FILE --to train`."
        )
    log_info(f"Training {description}")
    with open_caching_reader(checkpoint.parent) as read:
        fit_network(model, create_plan(read), select_device(context.config.compute.device), checkpoint)
    labels = [
        (example.trial.content_key, None if example.target == UNKNOWN_TARGET else example.trial.label, example.weight)
        for example in examples
    ]
    return CandidateModel(move_to_inference_device(context, model), description, labels)


def build_labelled_examples(context: Context, data: TrainingData, trials: Sequence[Trial]) -> list[Example]:
    available = filter_available_trials(context, [trial for trial in trials if trial.label])
    return [Example(trial, float(trial.label == "bonafide"), data.get_weight(trial)) for trial in available]


def _build_unknown_examples(context: Context, trials: Sequence[Trial]) -> list[Example]:
    return [Example(trial, UNKNOWN_TARGET) for trial in filter_available_trials(context, trials)]


def build_pseudo_labelled_examples(
    context: Context, teacher: Countermeasure, data: TrainingData, index: PoolIndex, max_count: int
) -> list[Example]:
    """Return a uniform sample of the unlabelled pool, with soft targets from `teacher` (Hinton et al., 2015).

    Score scales differ between teachers, so the temperature is set by the median distance from the threshold.
    """
    excluded = to_key_array(data.excluded_keys | {trial.content_key for trial in data.annotated})
    is_eligible = ~np.isin(index.trial_keys.keys, excluded) & (index.speech >= _MIN_SPEECH_FRACTION)
    sample = index.trial_keys[is_eligible][:max_count]
    sample = sample[~compute_leakage_mask(context, sample.ids)]
    scores, is_scored = score_trial_keys(context, teacher, sample)
    if not is_scored.any():
        return []
    targets = expit(_MEDIAN_LOG_ODDS * scores.margins / (np.median(np.abs(scores.margins)) or 1.0))
    targets_by_id = dict(zip(sample[is_scored].ids.tolist(), targets.tolist(), strict=True))
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, list(targets_by_id))
    return [Example(trial, targets_by_id[trial.id]) for trial in filter_available_trials(context, trials)]


def _pseudo_label_pool(context: Context, model: Countermeasure, data: TrainingData, index: PoolIndex) -> list[Example]:
    """Return pool examples labelled by a probe on `model`. A probe needs fewer labels than a network does."""
    settings = context.config.probe
    has_extractors = settings.encoder or settings.excitation or settings.extractors
    has_features = has_extractors or score_trial_keys(context, model, index.trial_keys[:20])[0].embeddings.shape[1]
    if not has_features or not has_both_classes(data.annotated, _MIN_TEACHER_LABELS_PER_CLASS):
        return []
    teacher = fit_probe(context, model, data, index).probe
    with context.use_temporary_cache(teacher.fingerprint) as temporary_context:
        return build_pseudo_labelled_examples(temporary_context, teacher, data, index, _MAX_PSEUDO_LABELS)
