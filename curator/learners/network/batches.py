"""Sampling training batches. A batch depends only on the seed, the epoch and its index."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curator.models.augmentation import slice_with_repetition
from curator.types import SAMPLE_RATE, Floats, Trial

UNKNOWN_TARGET = -1.0
_SEGMENT_SAMPLES = 4 * SAMPLE_RATE  # the maximum training segment, from Wang & Yamagishi's recipe
_MIN_SEGMENT_SAMPLES = SAMPLE_RATE // 2  # a shorter remainder of a clip is dropped; a heuristic
_LENGTH_STEP = SAMPLE_RATE // 2  # batch lengths are multiples of this, since CPU kernels are compiled for each shape

AudioReader = Callable[[Trial], Floats]


@dataclass(frozen=True, slots=True)
class Example:
    trial: Trial
    target: float
    """The probability of bona fide, or `UNKNOWN_TARGET` for data that only the energy margin uses."""
    weight: float = 1.0


class Batch(NamedTuple):
    waves: Tensor
    targets: Tensor
    weights: Tensor


EpochSampler = Callable[[np.random.Generator], Iterator[Callable[[], Batch]]]
"""Yields a loader for each step of an epoch, so that batches can be prefetched."""


def _collate_batch(examples: Sequence[Example], waves: list[Floats]) -> Batch:
    targets, weights = [example.target for example in examples], [example.weight for example in examples]
    return Batch(torch.from_numpy(np.stack(waves)), torch.tensor(targets), torch.tensor(weights))


def create_segment_sampler(examples: Sequence[Example], read: AudioReader, batch_size: int) -> EpochSampler:
    """Sample by Wang & Yamagishi's recipe: consecutive segments of up to 4 s, batched by similar length."""
    segments = [
        (min(_SEGMENT_SAMPLES, sample_count - start), start, example)
        for example in examples
        for sample_count in [int(example.trial.seconds * SAMPLE_RATE)]
        for start in range(0, sample_count, _SEGMENT_SAMPLES)
        if not start or sample_count - start >= _MIN_SEGMENT_SAMPLES
    ]
    segments.sort(key=lambda segment: segment[0])

    def load_batch(rows: Sequence[int]) -> Batch:
        lengths, starts, batch_examples = zip(*(segments[row] for row in rows), strict=True)
        length = math.ceil(max(lengths) / _LENGTH_STEP) * _LENGTH_STEP
        waves = [
            slice_with_repetition(read(example.trial)[: start + _SEGMENT_SAMPLES], start, length)
            for start, example in zip(starts, batch_examples, strict=True)
        ]
        return _collate_batch(batch_examples, waves)

    def sample_epoch(rng: np.random.Generator) -> Iterator[Callable[[], Batch]]:
        buckets = np.array_split(np.arange(len(segments)), math.ceil(len(segments) / (4 * batch_size)))
        order = np.concatenate([rng.permutation(buckets[bucket]) for bucket in rng.permutation(len(buckets))])
        # Equal sizes: a last batch of one or two rows would distort the batch normalisation statistics.
        batches = np.array_split(order, math.ceil(len(order) / batch_size))
        return (partial(load_batch, rows.tolist()) for rows in batches)

    return sample_epoch


@dataclass(frozen=True)
class BatchSource:
    """Examples of which every batch draws `per_batch`, with both classes equally likely."""

    examples: Sequence[Example]
    per_batch: int
    augment: Callable[[Floats, int, np.random.Generator], Floats]
    """Returns a random crop of a waveform, with the given number of samples."""


def create_mixture_sampler(sources: list[BatchSource], read: AudioReader, steps: int, seconds: float) -> EpochSampler:
    """Sample random crops in fixed proportions, so that a large base set cannot outweigh a few hundred new labels."""
    length = int(seconds * SAMPLE_RATE)
    distributions = [(source, _compute_class_balanced_distribution(source)) for source in sources if source.examples]

    def load_batch(seed: int) -> Batch:
        rng, examples, waves = np.random.default_rng(seed), [], []
        for source, probabilities in distributions:
            for row in rng.choice(len(probabilities), source.per_batch, p=probabilities):
                waves.append(source.augment(read(source.examples[row].trial), length, rng))
                examples.append(source.examples[row])
        return _collate_batch(examples, waves)

    return lambda rng: (partial(load_batch, int(seed)) for seed in rng.integers(2**63, size=steps))


def _compute_class_balanced_distribution(source: BatchSource) -> Floats:
    is_bonafide = np.array([example.target > 0.5 for example in source.examples])
    weights = 1 / np.where(is_bonafide, is_bonafide.sum(), (~is_bonafide).sum())
    return weights / weights.sum()
