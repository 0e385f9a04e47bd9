"""95 % confidence intervals for an EER, a paired EER difference, a mean and a rate.

Errors are correlated within a recording or a speaker, so whole groups are resampled. The bootstrap is Bayesian
(Rubin, 1981): a resample gives each group a random positive weight, so it always contains both classes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from curator.metrics.detection import compute_eer, validate_scores
from curator.types import BONAFIDE, Bools, Floats, Ints

Z_95 = 1.96
_MAX_DRAWS = 5_000_000  # time limit on trials x resamples; large sets have narrow intervals and need fewer resamples
_RESAMPLE_COUNT_RANGE = (100, 400)  # heuristic bounds on the resulting number of resamples
_DRAWS_PER_BATCH = 100_000  # memory limit on trials x resamples
# The error rate assumed for an unsampled recording. Set so that benchmarks/adoption.py finds 90 % coverage at 3 % EER.
_UNSEEN_GROUP_ERROR_RATE = 0.15


class Interval(NamedTuple):
    low: float
    high: float


class EerChange(NamedTuple):
    """EER after minus EER before, on the same trials. A positive value is worse."""

    estimate: float
    standard_error: float
    """Inflated when there are few groups, so that normal quantiles apply."""
    effective_size: float
    """The equivalent number of independent trials, half of each class."""
    attenuation: float = 1.0
    """The fraction of a true change that is measurable under label noise."""

    @property
    def interval(self) -> Interval:
        half_width = Z_95 * self.standard_error
        return Interval(max(-1.0, self.estimate - half_width), min(1.0, self.estimate + half_width))

    def format_interval(self) -> str:
        low, high = self.interval
        return f"EER changed by between {100 * low:+.1f} and {100 * high:+.1f} points (95 %)"


def compute_weighted_eers(scores: Floats, labels: Ints, weights: Floats) -> Floats:
    """Return the EER under each row of `weights`, which has shape (rows, trials)."""
    order = np.argsort(scores, kind="stable")
    is_bonafide, weights = labels[order] == BONAFIDE, weights[:, order]
    is_last_of_tie = np.append(np.diff(scores[order]) > 0, True)
    bonafide, spoof = ((weights * mask).cumsum(1)[:, is_last_of_tie] for mask in (is_bonafide, ~is_bonafide))
    miss, false_alarm = bonafide / bonafide[:, -1:], (spoof[:, -1:] - spoof) / spoof[:, -1:]
    rows, eer_indices = np.arange(len(weights)), np.abs(miss - false_alarm).argmin(1)
    return (miss[rows, eer_indices] + false_alarm[rows, eer_indices]) / 2


def _bootstrap_eers(systems: Sequence[Floats], labels: Ints, groups: Ints, weights: Floats) -> Floats:
    """Return EERs of shape (systems, resamples). All systems share the same resamples."""
    for scores in systems:
        validate_scores(scores[labels == BONAFIDE], scores[labels != BONAFIDE])
    rng, batches = np.random.default_rng(0), []
    resample_count = np.clip(_MAX_DRAWS // len(labels), *_RESAMPLE_COUNT_RANGE)
    step = max(1, _DRAWS_PER_BATCH // len(labels))
    for start in range(0, resample_count, step):
        resamples = rng.standard_exponential((min(step, resample_count - start), groups.max() + 1))[:, groups] * weights
        batches.append([compute_weighted_eers(scores, labels, resamples) for scores in systems])
    return np.concatenate(batches, axis=1)


def _count_effective_groups(labels: Ints, groups: Ints, weights: Floats) -> Floats:
    """Return the effective number of groups in each class (Kish, 1965)."""
    masses = [np.bincount(groups, weights * mask) for mask in (labels == BONAFIDE, labels != BONAFIDE)]
    return np.array([mass.sum() ** 2 / np.square(mass).sum() for mass in masses])


def _compute_balanced_size(class_counts: Floats | Ints) -> float:
    return float(4 / (1 / class_counts).sum())


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and `status` does not need it

    return float(stdtrit(degrees_of_freedom, 0.975))


def _compute_variance_inflation(group_counts: Floats) -> float:
    """Return the factor that corrects a bootstrap variance for its bias, and for Student's t instead of the normal."""
    count = max(float(group_counts.min()), 2.0)
    return (count + 1) / (count - 1) * (_compute_t_quantile(2 * (count - 1)) / Z_95) ** 2


def compute_eer_interval(scores: Floats, labels: Ints, groups: Ints | None = None) -> Interval:
    """`groups` is each trial's recording or speaker index. If it is None, trials are independent.

    The bootstrap variance sets the sample size of a Wilson interval (after Korn & Graubard, 1998), which keeps its
    coverage when few or no errors are observed.
    """
    groups, weights = np.arange(len(labels)) if groups is None else groups, np.ones(len(labels))
    variance = float(_bootstrap_eers([scores], labels, groups, weights).var())
    eer = compute_eer(scores[labels == BONAFIDE], scores[labels != BONAFIDE])
    group_counts = _count_effective_groups(labels, groups, weights)
    size = _compute_balanced_size(group_counts)
    if variance > 0 and 0 < eer < 1 and group_counts.min() >= 2:
        # Rare errors are clustered, and the sample may have missed a recording that has many.
        unseen_error = _UNSEEN_GROUP_ERROR_RATE * max(0.0, 1 / size - 1 / _compute_balanced_size(np.bincount(labels)))
        variance = variance * _compute_variance_inflation(group_counts) + unseen_error**2
        size = min(eer * (1 - eer) / variance, len(labels))
    return compute_wilson_interval(eer * size, size)


def estimate_eer_change(
    before: Floats, after: Floats, labels: Ints, groups: Ints | None = None, weights: Floats | None = None
) -> EerChange:
    """The estimate is the mean over resamples, which varies less than the difference of two step functions."""
    groups = np.arange(len(labels)) if groups is None else groups
    weights = np.ones(len(labels)) if weights is None else weights
    differences = np.diff(_bootstrap_eers([before, after], labels, groups, weights), axis=0)
    group_counts = _count_effective_groups(labels, groups, weights)
    size = _compute_balanced_size(group_counts)
    # The last term: two models that agree on a few trials may still differ on the next (Agresti & Min, 2005).
    variance = differences.var() * _compute_variance_inflation(group_counts) + 1 / size**2
    return EerChange(float(differences.mean()), math.sqrt(variance), size)


def compute_mean_interval(values: Floats) -> Interval:
    """Return Student's t interval for the mean of `values`."""
    if len(values) < 2:
        return Interval(math.nan, math.nan)
    half_width = _compute_t_quantile(len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    return Interval(float(np.mean(values) - half_width), float(np.mean(values) + half_width))


def compute_wilson_interval(count: float, total: float) -> Interval:
    center, scale = count + Z_95**2 / 2, total + Z_95**2
    half_width = Z_95 * math.sqrt(max(0.0, count * (total - count)) / total + Z_95**2 / 4)
    return Interval(max(0.0, (center - half_width) / scale), min(1.0, (center + half_width) / scale))


def compute_rate_interval(is_error: Bools, groups: Ints) -> Interval:
    """Return a Wilson interval at the effective number of `groups`, as if each group's trials erred together."""
    size = len(groups) ** 2 / float(np.square(np.bincount(groups)).sum())
    return compute_wilson_interval(float(is_error.mean()) * size, size)


def compute_balanced_accuracy_interval(recalls: Sequence[float], counts: Sequence[float]) -> Interval:
    """Return the interval of the mean of `recalls`, each measured on its count (Newcombe's square-and-add, 1998)."""
    bounds = [
        compute_wilson_interval(recall * count, count) if count else Interval(0.0, 1.0)
        for recall, count in zip(recalls, counts, strict=True)
    ]
    below, above = np.linalg.norm(np.array(bounds) - np.array(recalls)[:, None], axis=0) / len(recalls)
    return Interval(float(np.mean(recalls) - below), float(np.mean(recalls) + above))


def compute_group_eer_interval(eer: float, bonafide_count: int, spoof_count: int) -> Interval:
    """Return a Wilson interval without resampling, for one group of a breakdown. The counts are of recordings."""
    size = _compute_balanced_size(np.array([bonafide_count, spoof_count]))
    return compute_wilson_interval(eer * size, size)
