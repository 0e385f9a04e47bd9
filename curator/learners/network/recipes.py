"""Training plans: from scratch, fine-tuning, distillation, and the known/unknown classifier."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from curator.audio.trials import read_trial
from curator.config import ModelConfig, TrainingConfig
from curator.errors import CuratorError
from curator.learners.network import batches
from curator.learners.network.batches import UNKNOWN_TARGET, AudioReader, BatchSource, Example
from curator.learners.network.loop import TrainingPlan, fit_network
from curator.models import NETWORKS
from curator.models.augmentation import crop_base_clip, crop_randomly, crop_with_random_channel
from curator.models.base import Countermeasure
from curator.types import Trial

_STEPS_PER_EPOCH = 50  # the checkpoint interval of one-cycle plans; a heuristic
_CROP_SECONDS = 2.0  # with 1 s at three times the learning rate, a fine-tuned LCNN forgot its training corpus
_WARM_UP_FRACTION = 0.1  # of a one-cycle plan, during which the learning rate rises; a heuristic
_REPLAY_COUNT = 6  # base examples in each fine-tuning batch; a heuristic
_MAX_DROPOUT = 0.1  # in fine-tuning; the LCNN's 0.7 suits a hundred epochs, not a few hundred steps
_USER_MODEL_RATE_FACTOR = 0.05  # scales the learning rate for users' networks, which are larger; a heuristic
STUDENT_BATCH_SIZE = 32  # a heuristic
_STUDENT_LEARNING_RATE = 5e-3  # the peak; a heuristic
_STUDENT_CROP_SECONDS = 0.5  # a few dozen pitch periods, at a quarter of the cost of `_CROP_SECONDS`

Network = TypeVar("Network", bound=Countermeasure)


def initialize_network(factory: Callable[[], Network], seed: int) -> Network:
    """Call `factory` with `seed`, leaving the global random state unchanged."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return factory()


def create_network(settings: ModelConfig, seed: int) -> Countermeasure:
    name, network_type = settings.network, NETWORKS[settings.network]
    if network_type.is_user_declared or not network_type.is_trainable:
        raise CuratorError(f"model.network='{name}' cannot be trained from scratch. Set model.network to lcnn.")
    if name != "lcnn" and (settings.branch or settings.head != "softmax"):
        raise CuratorError(f"model.head and model.branch need model.network='lcnn', not '{name}'. Remove them.")
    options = {"head": settings.head, "branch": settings.branch} if name == "lcnn" else {}
    return initialize_network(partial(network_type, **options), seed)


def copy_for_fine_tuning(network: Countermeasure) -> Countermeasure:
    model = network.make_trainable_copy()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = min(layer.p, _MAX_DROPOUT)
    return model


def _balance_class_weights(examples: Sequence[Example]) -> list[Example]:
    counts = Counter(example.target for example in examples)
    return [replace(row, weight=row.weight * len(examples) / len(counts) / counts[row.target]) for row in examples]


def plan_initial_training(
    examples: Sequence[Example], dev: Sequence[Example], read: AudioReader, settings: TrainingConfig, seed: int
) -> TrainingPlan:
    examples = _balance_class_weights(examples) if settings.balance else examples
    return TrainingPlan(
        batches.create_segment_sampler(examples, read, settings.batch_size),
        settings.epochs,
        lambda epoch: settings.learning_rate * settings.decay ** (epoch // settings.decay_epochs),
        seed,
        settings.weight_decay,
        settings.energy_margin,
        batches.create_segment_sampler(dev, read, settings.batch_size) if dev else None,
        settings.patience,
    )


def _plan_one_cycle(
    sources: list[BatchSource], read: AudioReader, *, steps: int, peak_rate: float, seed: int, crop_seconds: float
) -> TrainingPlan:
    epochs = math.ceil(steps / _STEPS_PER_EPOCH)

    def compute_rate(epoch: float) -> float:
        return peak_rate * min(1.0, epoch / epochs / _WARM_UP_FRACTION) * (1 + math.cos(math.pi * epoch / epochs)) / 2

    sampler = batches.create_mixture_sampler(sources, read, math.ceil(steps / epochs), crop_seconds)
    return TrainingPlan(sampler, epochs, compute_rate, seed)


def plan_fine_tuning(
    origin: Countermeasure,
    base: Sequence[Example],
    supplement: Sequence[Example],
    pseudo_labelled: Sequence[Example],
    read: AudioReader,
    settings: TrainingConfig,
    seed: int,
) -> TrainingPlan:
    """Return a plan that limits forgetting, by replaying `base` in every batch.

    Base labels alone would soon be memorised, so the network must also match the outputs of `origin`, its root
    ancestor. Matching its parent's would let drift accumulate over the rounds.
    """
    labelled = [example for example in supplement if example.target != UNKNOWN_TARGET]
    sources = [
        BatchSource(base, _REPLAY_COUNT, crop_base_clip),
        BatchSource(labelled, 8 if pseudo_labelled else 24, crop_with_random_channel),
        BatchSource(pseudo_labelled, 18, crop_with_random_channel),
        BatchSource([example for example in supplement if example.target == UNKNOWN_TARGET], 8, crop_randomly),
    ]
    # The step count grows with the number of labels, since more steps would overfit a few.
    steps = min(settings.retrain_steps, max(10, len(supplement) // 2 + len(pseudo_labelled) // 8))
    peak_rate = settings.retrain_learning_rate * (_USER_MODEL_RATE_FACTOR if origin.is_user_declared else 1.0)
    return replace(
        _plan_one_cycle(sources, read, steps=steps, peak_rate=peak_rate, seed=seed, crop_seconds=_CROP_SECONDS),
        energy_weight=settings.energy_margin,
        origin=origin.eval(),
        replay_count=_REPLAY_COUNT if base else 0,
        clips_per_pass=settings.retrain_batch_size,
    )


def plan_distillation(
    base: Sequence[Example], pool: Sequence[Example], read: AudioReader, *, steps: int, seed: int
) -> TrainingPlan:
    """Return a plan that predicts clean clips' soft targets from crops with random channels (Xie et al., 2020).

    Each batch draws from `base` in proportion to its size, up to a quarter of the batch.
    """
    base_count = min(STUDENT_BATCH_SIZE // 4, math.ceil(STUDENT_BATCH_SIZE * len(base) / (len(base) + len(pool))))
    sources = [
        BatchSource(base, base_count, crop_with_random_channel),
        BatchSource(pool, STUDENT_BATCH_SIZE - base_count, crop_with_random_channel),
    ]
    return _plan_one_cycle(
        sources, read, steps=steps, peak_rate=_STUDENT_LEARNING_RATE, seed=seed, crop_seconds=_STUDENT_CROP_SECONDS
    )


def train_domain_classifier(
    known: Sequence[Trial], unknown: Sequence[Trial], device: torch.device, checkpoint: Path
) -> Countermeasure:
    """Train the poster's independent estimator: a second LCNN, whose score is higher for known trials."""
    network = create_network(ModelConfig(), 0)
    examples = [Example(trial, 1.0) for trial in known] + [Example(trial, 0.0) for trial in unknown]
    sources, steps = [BatchSource(examples, 32, crop_randomly)], min(2000, max(30, len(examples) // 2))
    plan = _plan_one_cycle(sources, read_trial, steps=steps, peak_rate=1e-3, seed=0, crop_seconds=_CROP_SECONDS)
    fit_network(network, plan, device, checkpoint)
    checkpoint.unlink()
    return network
