"""Paired EER comparisons of a candidate with baseline models, on labelled trials that neither trained on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from curator.metrics.intervals import EerChange, Interval, compute_weighted_eers, estimate_eer_change
from curator.types import Bools, Floats, Ints

_MIN_ATTENUATION = 0.5  # the factor by which labels that are 75 % correct shrink an EER difference
_SMOOTHING_RADIUS = 2  # heuristic: neighbours on each side over which an importance weight is smoothed
_MIN_IMPORTANCE_WEIGHT = 0.05  # heuristic, in pool trials: added to each weight so that no label is ignored


@dataclass(frozen=True)
class ValidationScores:
    """One validation set. Scores are margins, and are NaN where a model has no held-out score."""

    name: str
    classes: Ints
    groups: Ints
    """Each trial's recording index."""
    candidate: Floats
    baselines: Mapping[str, Floats]
    role: Literal["dev", "base", "pool"] = "dev"
    noisy: bool = False
    """Whether some labels may be wrong."""
    weights: Mapping[str, Floats] = field(default_factory=dict)
    """Importance weights by baseline name, if the trials are not a uniform sample."""
    new_mask: Bools | None = None
    """The labels that the active model has not trained on. None means all."""


@dataclass(frozen=True)
class EerComparison:
    """EERs, as fractions, on data that neither model trained on."""

    set: str
    trials: int
    before: float | None
    after: float
    change: Interval | None
    """The 95 % interval, from a paired bootstrap over recordings."""
    worse: bool
    role: str = "dev"
    noisy: bool = False
    """Whether both EERs include errors in the set's labels."""


def compute_importance_weights(labelled: Floats, pool: Floats) -> Floats:
    """Return weights under which the `labelled` scores have the distribution of the `pool` scores.

    A weight is the number of pool trials that score nearest to the trial (Loog, 2012). Picks concentrate at a model's
    threshold, where it errs most, so unweighted they would favour any other model (Kossen et al., 2021).
    """
    values, tie_indices, tie_counts = np.unique(labelled, return_inverse=True, return_counts=True)
    midpoints = np.concatenate([[-np.inf], (values[1:] + values[:-1]) / 2, [np.inf]])
    weights = np.histogram(pool, midpoints)[0] / tie_counts + _MIN_IMPORTANCE_WEIGHT
    kernel = np.bartlett(2 * _SMOOTHING_RADIUS + 1)
    return np.convolve(np.pad(weights, _SMOOTHING_RADIUS, "symmetric"), kernel / kernel.sum(), "valid")[tie_indices]


def compare_with_baseline(
    validation: ValidationScores, baseline: str | None, *, base_tolerance: float = 0.0
) -> tuple[EerComparison, EerChange] | None:
    """Return None unless both models scored both classes."""
    after, name, role, noisy = validation.candidate, validation.name, validation.role, validation.noisy
    before = after if baseline is None else validation.baselines[baseline]
    is_paired = ~np.isnan(before + after)
    before, after, classes = before[is_paired], after[is_paired], validation.classes[is_paired]
    if len(np.unique(classes)) < 2:
        return None
    weights = validation.weights.get(baseline or "", np.ones(len(is_paired)))[is_paired]
    old_eer, new_eer = (float(compute_weighted_eers(scores, classes, weights[None])[0]) for scores in (before, after))
    change = estimate_eer_change(before, after, classes, validation.groups[is_paired], weights)
    if baseline is None:
        return EerComparison(name, len(classes), None, new_eer, None, False, role, noisy), change
    is_worse = change.interval.low > (base_tolerance if role == "base" else 0.0)
    if noisy:  # a label error rate e shrinks a difference by 1 - 2e, and no measured EER is below e
        change = change._replace(attenuation=max(1 - 2 * min(old_eer, new_eer), _MIN_ATTENUATION))
    return EerComparison(name, len(classes), old_eer, new_eer, change.interval, is_worse, role, noisy), change


def pool_changes(changes: Sequence[EerChange]) -> EerChange:
    """Average `changes` by set size. Weighting by precision would let an easy set with no differences dominate."""
    estimates, errors, sizes, attenuations = np.array(changes).T
    weights = sizes * attenuations / (sizes @ attenuations)
    error = math.hypot(*weights * errors)
    return EerChange(float(weights @ estimates), error, float(sizes.sum()), float(weights @ attenuations))
