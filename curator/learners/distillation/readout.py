"""A ridge regression that replaces the student's own classifier in a pool of calls.

That classifier learned from half-second crops of a few spoofed calls, and memorises their voices. A regression on the
pooled layers of whole segments generalises better to new voices, and its leave-one-call-out scores set the threshold.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import nn

from curator.labels.splits import take_whole_units
from curator.learners.network.batches import Example
from curator.learners.probe.fusion import BONAFIDE_SCORE
from curator.metrics.rejection import find_rejection_threshold
from curator.metrics.scaling import compute_damped_std
from curator.ridge import KernelRidge
from curator.trials.recordings import aggregate_by_recording
from curator.types import Floats, Trial

_MAX_SEGMENTS = 3000  # in whole calls, of which spoofed ones take at most half; limits scoring time
_MIN_BONAFIDE_CALLS = 20  # with fewer, their lowest score is no usable threshold; a heuristic
_PENALTY = 0.01  # for features of unit length on average; chosen on calls assembled from the call corpus's pool
_MIN_SCORE_RANGE = 0.05  # from the threshold to the median bona fide call, for targets of -1 and 1; guards a division


def sample_call_trials(pool: Sequence[Example]) -> list[Trial]:
    """Return the trials to fit the readout on, or none if `pool` is mostly single clips or has too few calls."""
    if 2 * sum(example.trial.name != example.trial.parent for example in pool) <= len(pool):
        return []
    calls = defaultdict(list)
    for example in sorted(pool, key=lambda example: example.trial.digest):
        calls[example.trial.digest].append(example.trial)
    spoofed_digests = {example.trial.digest for example in pool if example.target <= 0.5}
    spoofed = [call for digest, call in calls.items() if digest in spoofed_digests]
    bonafide = [call for digest, call in calls.items() if digest not in spoofed_digests]
    if not spoofed or len(bonafide) < _MIN_BONAFIDE_CALLS:
        return []
    trials = list(chain(*take_whole_units(spoofed, _MAX_SEGMENTS // 2)))
    return [*trials, *chain(*take_whole_units(bonafide, _MAX_SEGMENTS - len(trials)))]


def fit_readout(examples: Sequence[Example], layers: Floats) -> tuple[nn.Linear, list[float]]:
    """Return the readout, whose threshold is 0, and a held-out score for each bona fide call."""
    mean, deviation = layers.mean(0), compute_damped_std(layers) * np.sqrt(layers.shape[1])
    features = ((layers - mean) / deviation).astype(np.float64)
    targets = np.array([2 * example.target - 1 for example in examples])
    calls = np.unique([example.trial.digest for example in examples], return_inverse=True)[1]
    ridge = KernelRidge(features @ features.T + 1, _PENALTY, calls)  # the constant is the intercept
    is_bonafide = ~np.isin(calls, calls[targets <= 0])
    channels = np.array([example.trial.span.channel or 0 for example in examples])
    held_out = ridge.predict_leave_one_out(targets)
    call_scores = aggregate_by_recording(calls[is_bonafide], held_out[is_bonafide], channels[is_bonafide])[1]
    threshold, median = find_rejection_threshold(call_scores), float(np.median(call_scores))
    scale, duals = BONAFIDE_SCORE / max(median - threshold, _MIN_SCORE_RANGE), ridge.solve(targets)
    weight = duals @ features / deviation
    bias = duals.sum() - mean @ weight - threshold
    readout = nn.Linear(len(weight), 1)
    readout.load_state_dict({"weight": torch.tensor(scale * weight[None]), "bias": torch.tensor([scale * bias])})
    return readout, (scale * (call_scores - threshold)).tolist()
