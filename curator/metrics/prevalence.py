"""The spoofed fraction of a set, from a model's ranking of all of it and labels on a part.

Design-based estimates (stratified, or prediction-powered: Angelopoulos et al., Science 2023) need a random sample with
known probabilities, and most labels here are picks. So this is model-based inference for a finite population (Little,
JASA 2004): it fits the probability of a spoof as a function of rank, and draws the classes that are not known.

The unit is one channel of one recording, since a caller's segments share a cause. A channel is bona fide, spoofed in
part or spoofed throughout. The posterior covers the curve, spoofs that the model cannot rank, the enrichment of picks
beyond what their rank explains, and the annotators' error rates.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit, log_ndtr, ndtr, ndtri, xlog1py, xlogy

from curator.metrics.sampling import sample_posterior
from curator.types import BONAFIDE, SPOOF, Bools, Floats, Ints

RANDOM, PICKED, BY_OUTCOME = 0, 1, 2
"""How a channel came to be labelled: at random or not at all; by its audio or score; because of its class."""

_BONAFIDE_STATE, _PARTIAL_STATE, _WHOLE_STATE = range(3)
_SPOOF_FRACTIONS = np.array([0.0, 0.3, 1.0])  # of a channel's segments, in each state; 0.3 is a heuristic
# Picks take a channel's most suspect segments, so the rest may hold fewer spoofs. A heuristic range, capped at 1.
_UNLABELLED_FACTOR_RANGE = (0.7, 1.3)
_MAX_ERROR_RATE = 0.55  # of annotators on bona fide speech; suspicious ones exceed 0.5
_UNRELIABLE_ERROR_RATE = 0.3  # from this rate, the answers alone cannot prove that any spoof exists; a heuristic
_PROBIT_TO_LOGIT = 1.7  # the scale at which the logistic function is closest to the normal CDF
_RANK_STEP = 0.125  # normal scores are rounded to this, so that equal rows are evaluated once; a time limit
_MAX_CHECKED_ANSWERS = 30  # the weight limit of a class's gold items, which are unlike the pool; a heuristic


@dataclass(frozen=True)
class ChannelLabels:
    """One row for each channel of each recording."""

    scores: Floats
    """Held-out scores."""
    recordings: Ints
    sizes: Ints
    """The number of segments."""
    trusted: Ints
    """(channels, 2), in class order: the number of segments with a trusted label."""
    answers: Floats
    """(channels, 2): the number of other segments with each majority vote. A tie counts half for each."""
    has_known_spoof: Bools
    """Whether a trusted label says that some segment is spoofed, without saying which."""
    design: Ints
    """`RANDOM`, `PICKED` or `BY_OUTCOME`."""


class PrevalenceEstimate(NamedTuple):
    estimate: float
    low: float
    high: float
    max_error_rate: float
    """The 95 % upper bound on the fraction of bona fide segments that annotators call spoofed."""


class _Parameters(NamedTuple):
    """Each has shape (particles, 1)."""

    prevalence: Floats
    slope: Floats
    unranked_fraction: Floats
    enrichment: Floats
    whole_fraction: Floats
    error_on_bonafide: Floats
    error_on_spoof: Floats
    misleading_fraction: Floats
    """Of the channels that answers and rank mark as spoofed: bona fide, but suspect to model and listeners alike."""

    @classmethod
    def from_normal(cls, particles: Floats) -> Self:
        """Map standard normal `particles`, of shape (n, 8), to the prior. All of its values are heuristics."""
        prevalence, slope, unranked, enrichment, whole, noise, bias, exact = particles.T[:, :, None]
        error = _MAX_ERROR_RATE * ndtr(noise) * (exact < 0) + 1e-6  # half of the prior is on labels without errors
        unreliability = (error / _UNRELIABLE_ERROR_RATE).clip(max=1) ** 2
        return cls(
            prevalence=expit(-2.5 + 2.2 * prevalence),  # 95 % between 0.1 and 86 %
            slope=-3.5 * log_ndtr(slope),  # log-odds per unit of normal score: exponential, from chance to 13
            unranked_fraction=expit(-3.0 + 1.5 * unranked),  # of the spoofs: 0.3 to 49 %
            enrichment=0.5 + 0.8 * enrichment,  # in log-odds: picks are rarely poorer in spoofs than their rank implies
            whole_fraction=expit(1.0 + 1.5 * whole),  # of the spoofed channels that have several segments
            error_on_bonafide=error,
            error_on_spoof=expit(np.log(error / (1 - error)) + 0.6 * bias),
            # Answers cannot measure this, so it reuses the free half of `exact`. It is 0 for half of that range.
            misleading_fraction=unreliability * (4.4 * ndtr(exact) - 1.1).clip(0, 1),
        )


class _ChannelModel:
    """The joint probability of each channel's labels and its three states: bona fide, partial and whole."""

    def __init__(self, rows: Floats) -> None:
        """`rows` is from `_build_rows`. The labels of most rows are equal, so each pattern is evaluated once."""
        self._ranks, self._is_picked = rows.T[:2]
        patterns, self._pattern_indices = np.unique(rows[:, 2:], axis=0, return_inverse=True)
        (self._is_segmented, has_spoof), trusted, self._answers = np.split(patterns.T, 3)
        fractions = _SPOOF_FRACTIONS[:, None, None]
        self._log_trusted = xlogy(trusted[SPOOF], fractions) + xlog1py(trusted[BONAFIDE], -fractions)
        self._log_trusted[_BONAFIDE_STATE, :, has_spoof > 0] = -np.inf
        self._log_trusted[_PARTIAL_STATE, :, self._is_segmented == 0] = -np.inf

    def compute_joint(self, parameters: _Parameters) -> tuple[Floats, Floats]:
        """Return scaled probabilities of shape (3, particles, rows), and the log of the scale for each row."""
        p = parameters
        flagged = p.error_on_bonafide + _SPOOF_FRACTIONS[:, None, None] * (1 - p.error_on_bonafide - p.error_on_spoof)
        log_labels = np.log(flagged) * self._answers[SPOOF] + np.log1p(-flagged) * self._answers[BONAFIDE]
        log_labels += self._log_trusted
        log_scale = log_labels.max(0)
        likelihood, partial_fraction = np.exp(log_labels - log_scale), (1 - p.whole_fraction) * self._is_segmented
        likelihood[_PARTIAL_STATE] *= partial_fraction
        likelihood[_WHOLE_STATE] *= 1 - partial_fraction
        # With this intercept, the curve's mean over a standard normal is close to `prevalence`.
        intercept = ndtri(p.prevalence) * np.hypot(p.slope, _PROBIT_TO_LOGIT)
        ranked = expit(intercept - p.slope * self._ranks + p.enrichment * self._is_picked)
        spoofed = (1 - p.unranked_fraction) * ranked + p.unranked_fraction * p.prevalence
        joint = likelihood.take(self._pattern_indices, 2)
        joint[_BONAFIDE_STATE] *= 1 - spoofed
        joint[_PARTIAL_STATE:] *= spoofed
        return joint, log_scale.take(self._pattern_indices, 1)


def estimate_prevalence(
    labels: ChannelLabels, *, by_recording: bool = False, checked_answers: Floats | None = None, seed: int = 0
) -> PrevalenceEstimate:
    """Return the posterior median and 95 % interval of the spoofed fraction of the segments, or of the recordings.

    `checked_answers[true class, answer]` counts the annotators' answers on audio of known class.
    """
    rng, rows = np.random.default_rng(seed), _build_rows(labels)
    checked = np.zeros((2, 2)) if checked_answers is None else checked_answers
    checked = checked * _MAX_CHECKED_ANSWERS / np.maximum(checked.sum(1, keepdims=True), _MAX_CHECKED_ANSWERS)
    fitted_rows, row_counts = np.unique(rows[_find_informative_channels(labels)], axis=0, return_counts=True)
    model = _ChannelModel(fitted_rows)

    def compute_log_likelihood(particles: Floats) -> Floats:
        parameters = _Parameters.from_normal(particles)
        joint, log_scale = model.compute_joint(parameters)
        total = (np.log(joint.sum(0)) + log_scale) @ row_counts
        for label, error in ((SPOOF, parameters.error_on_spoof), (BONAFIDE, parameters.error_on_bonafide)):
            total += checked[label, label] * np.log1p(-error[:, 0]) + checked[label, 1 - label] * np.log(error[:, 0])
        return total

    particles = sample_posterior(compute_log_likelihood, dimension=8, rng=rng)
    parameters = _Parameters.from_normal(particles)
    fractions = _draw_fractions(labels, rows, parameters, by_recording, rng)
    low, high = np.quantile(fractions, 0.025, method="lower"), np.quantile(fractions, 0.975, method="higher")
    max_error_rate = np.quantile(parameters.error_on_bonafide, 0.95)
    return PrevalenceEstimate(float(np.median(fractions)), float(low), float(high), float(max_error_rate))


def _find_informative_channels(labels: ChannelLabels) -> Bools:
    """Return a mask of the channels whose labels say something about the unlabelled ones."""
    is_labelled = (labels.trusted.sum(1) + labels.answers.sum(1) > 0) | labels.has_known_spoof
    return is_labelled & (labels.design != BY_OUTCOME)


def _build_rows(labels: ChannelLabels) -> Floats:
    """Return the columns of `_ChannelModel`. Scores count by rank alone, so they need no calibration."""
    ordered = np.sort(labels.scores)
    ranks = np.searchsorted(ordered, labels.scores) + np.searchsorted(ordered, labels.scores, side="right")
    normal_scores = np.round(ndtri(ranks / (2 * len(ranks))) / _RANK_STEP) * _RANK_STEP
    has_spoof = labels.has_known_spoof | (labels.trusted[:, SPOOF] > 0)
    has_bonafide = labels.trusted[:, BONAFIDE] > 0
    is_segmented = (labels.sizes > 1) | (has_spoof & has_bonafide)
    # A channel whose segments are all known to be bona fide cannot be spoofed in part.
    is_segmented &= has_spoof | (labels.trusted[:, BONAFIDE] < labels.sizes)
    flags = labels.design == PICKED, is_segmented, has_spoof
    return np.column_stack([normal_scores, *flags, labels.trusted, labels.answers])


def _draw_fractions(
    labels: ChannelLabels, rows: Floats, parameters: _Parameters, by_recording: bool, rng: np.random.Generator
) -> list[float]:
    """Draw every channel's state once for each particle, and return the resulting spoofed fractions."""
    distinct_rows, row_indices = np.unique(rows, axis=0, return_inverse=True)
    joint = _ChannelModel(distinct_rows).compute_joint(parameters)[0]
    is_informative, fractions = _find_informative_channels(labels), []
    untrusted_count, trusted_count = (
        counts[is_informative, SPOOF].sum() for counts in (labels.answers, labels.trusted)
    )
    misleading_fraction = parameters.misleading_fraction * untrusted_count / max(1, untrusted_count + trusted_count)
    misleading = joint[_PARTIAL_STATE:] * misleading_fraction * (joint[_BONAFIDE_STATE] > 0)
    joint[_BONAFIDE_STATE] += misleading.sum(0)
    joint[_PARTIAL_STATE:] -= misleading
    cumulative = joint.cumsum(0)
    for index in range(len(misleading_fraction)):
        bounds = (cumulative[:_WHOLE_STATE, index] / cumulative[_WHOLE_STATE, index]).take(row_indices, 1)
        states = (rng.random(len(rows)) > bounds).sum(0)
        if by_recording:
            fractions.append(float(np.mean(np.bincount(labels.recordings, states) > 0)))
        else:
            errors = parameters.error_on_bonafide[index, 0], parameters.error_on_spoof[index, 0]
            fractions.append(_draw_spoof_count(labels, states, *errors, rng) / labels.sizes.sum())
    return fractions


def _draw_spoof_count(
    labels: ChannelLabels, states: Ints, on_bonafide: float, on_spoof: float, rng: np.random.Generator
) -> int:
    """Return the number of spoofed segments, given each channel's state. A spoofed channel has at least one.

    `on_bonafide` and `on_spoof` are the annotators' error rates.
    """
    is_segmented = (states == _PARTIAL_STATE) | ((states == _WHOLE_STATE) & (labels.sizes > 1))
    clip_count = int(np.count_nonzero(states[~is_segmented]))
    if not is_segmented.any():
        return clip_count
    fractions = _SPOOF_FRACTIONS[states[is_segmented], None]
    spoof_joint = fractions * np.array([1 - on_spoof, on_spoof])
    given_answer = spoof_joint / (spoof_joint + (1 - fractions) * np.array([on_bonafide, 1 - on_bonafide]))
    trusted, answers = labels.trusted[is_segmented], labels.answers[is_segmented].astype(int)
    unlabelled_counts = labels.sizes[is_segmented] - trusted.sum(1) - answers.sum(1)
    unlabelled = rng.binomial(unlabelled_counts, fractions[:, 0] * min(1.0, rng.uniform(*_UNLABELLED_FACTOR_RANGE)))
    return clip_count + int((trusted[:, SPOOF] + rng.binomial(answers, given_answer).sum(1) + unlabelled).clip(1).sum())
