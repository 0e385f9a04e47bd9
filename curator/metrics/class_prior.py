"""The pool's spoofed fraction, estimated from held-out scores and from labels that may be biased and wrong.

The model: a trial is spoofed with a probability that is logistic in its score, and an annotator reports each class
wrongly at a constant rate. Given its score, a label does not depend on why the trial was picked, so the likelihood is
valid for labels from any strategy. The class prior is the mean of that probability over the pool. The posterior is
computed on a grid.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import expit, logit, logsumexp

from curator.types import Bools, Floats

SCARCE_PRIOR = 0.15  # below this, spoofs are too few to place a boundary or to measure an EER; a heuristic

_PRIORS = expit(np.linspace(logit(0.002), logit(0.7), 100))  # equally likely before any label
_SLOPES = np.array([2.0, 4.0, 8.0])  # per standard deviation of the pool's scores; a lower one would explain any noise
_ERROR_RATES = (0.003, 0.03, 0.1, 0.2, 0.28, 0.34, 0.4, 0.45, 0.5)  # of a label; the first is that of a trusted one
_ERROR_ASYMMETRY = 0.08  # the prior standard deviation of the difference between the two classes' error rates
_MAX_LABELS = 1000  # in the likelihood; a time limit
_QUANTILE_COUNT = 400  # that represent the pool's scores; a time limit
_BOUNDARY_COUNT = 120  # candidates between which a boundary is interpolated
_SEPARATE_ESTIMATE_ERROR = 0.04  # the standard error of `other_estimate`, mostly bias; a heuristic


@dataclass(frozen=True)
class ClassPrior:
    spoof_fraction: float
    """The lower quartile of the posterior, so that without evidence the pool counts as bona fide."""
    max_spoof_fraction: float
    """The upper quartile."""
    boundary: float
    """The score at which both classes are equally probable."""
    slope: float
    """Of the log-odds of bona fide, per unit of score."""
    error_rate: float
    """Of a label that is not trusted, averaged over the classes."""

    def compute_bonafide_probabilities(self, scores: Floats, signs: Floats | float = 0.0) -> Floats:
        """`signs` is +1 or -1 for a trial with an untrusted label of bona fide or spoof, and otherwise 0."""
        return expit(self.slope * (scores - self.boundary) - signs * logit(self.error_rate))


def find_boundary(scores: Floats, slope: float, spoof_fraction: Floats | float) -> Floats:
    """Return the boundary at which the mean probability of spoof over `scores` is `spoof_fraction`."""
    quantiles = np.quantile(scores, (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)
    boundaries = np.linspace(quantiles[0] - 8 / slope, quantiles[-1] + 2 / slope, _BOUNDARY_COUNT)
    return np.asarray(np.interp(spoof_fraction, expit(slope * (boundaries[:, None] - quantiles)).mean(1), boundaries))


def estimate_class_prior(
    pool_scores: Floats,
    scores: Floats,
    is_spoof: Bools,
    is_trusted: Bools | None = None,
    *,
    other_estimate: float | None = None,
) -> ClassPrior:
    """Estimate the class prior, and the calibration of the scores.

    Args:
        pool_scores: Held-out scores of a uniform sample of the pool, labelled or not.
        scores: Held-out scores of the labelled trials. They may have been selected by score, but not by class.
        is_spoof: Their labels.
        is_trusted: Which labels are known to be correct. By default none is.
        other_estimate: An independent estimate of the spoofed fraction, if there is one.
    """
    rows = np.unique(np.linspace(0, len(scores) - 1, min(len(scores), _MAX_LABELS)).astype(int))
    is_trusted = np.zeros(len(rows), bool) if is_trusted is None else is_trusted[rows]
    slopes, (error_rates, log_error_prior) = _SLOPES / (float(pool_scores.std()) or 1.0), _build_error_grid()
    on_bonafide, on_spoof = np.where(is_trusted, _ERROR_RATES[0], error_rates.T[..., None]).astype(np.float32)
    log_posterior = np.empty((len(slopes), len(_PRIORS), len(error_rates)))
    for index, slope in enumerate(slopes):
        spoof = expit(slope * (find_boundary(pool_scores, slope, _PRIORS)[:, None, None] - scores[rows]))
        says_spoof = on_bonafide + (1 - on_bonafide - on_spoof) * spoof.astype(np.float32)
        log_posterior[index] = np.log(np.where(is_spoof[rows], says_spoof, 1 - says_spoof)).sum(2) + log_error_prior
    if other_estimate is not None:
        log_posterior -= np.square((_PRIORS[:, None] - other_estimate) / _SEPARATE_ESTIMATE_ERROR) / 2
    posterior = np.exp(log_posterior - logsumexp(log_posterior))
    marginal = posterior.sum((0, 2))
    low, high = np.interp([0.25, 0.75], marginal.cumsum() - marginal / 2, _PRIORS).tolist()
    slope = float(np.exp(posterior.sum((1, 2)) @ np.log(slopes)))
    error_rate = float(expit(posterior.sum((0, 1)) @ logit(error_rates.mean(1))))
    return ClassPrior(low, high, float(find_boundary(pool_scores, slope, low)), slope, error_rate)


def _build_error_grid() -> tuple[Floats, Floats]:
    """Return (n, 2) error rates on bona fide and on spoofed trials, and their log prior."""
    rates = np.array([pair for pair in product(_ERROR_RATES, repeat=2) if np.ptp(pair) < 2 * _ERROR_ASYMMETRY])
    log_prior = -np.square((rates[:, 0] - rates[:, 1]) / _ERROR_ASYMMETRY) / 2
    log_prior[0] = logsumexp(log_prior[1:])  # correct labels are as likely as all the alternatives together
    return rates, log_prior
