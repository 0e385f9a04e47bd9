"""Fitting a probe's head: kernel ridge regression on +-1 targets, from labels of any reliability and the pool.

1. Each label gets a noise variance. That of annotators' labels is estimated by marginal likelihood, and that of a
   train set's grows with the set's size and its distance from the pool.
2. The pool's class prior is estimated from the labels and their held-out scores.
3. Self-training gives each pool clip a soft target, from its held-out score, such that the targets keep that prior.
   With a small prior this is positive-unlabelled learning (PU): nearly all of the pool counts as bona fide.

A held-out score leaves out the clip's whole recording, in closed form, so no clip reinforces its own target.
"""

from dataclasses import dataclass

import numpy as np

from curator.metrics.class_prior import ClassPrior, estimate_class_prior, find_boundary
from curator.ridge import KernelRidge
from curator.types import Bools, Floats, Ints

NO_BAG, POOL_DOMAIN = -1, 0

# These are heuristics unless a reason is given. Noise variances are relative to a kernel diagonal of about 1.
_TRUSTED_NOISE = 0.02  # of a trusted label
_TRAIN_SET_NOISE = 0.3  # of a label from a train set that resembles the pool
_DOMAIN_SHIFT_NOISE = 0.02  # added for each clip of that set and unit of squared distance; chosen on development calls
_MIN_POOL_VARIANCE = 0.02  # guards the division by the pool's variance
_DEFAULT_NOISE = 0.1  # of annotators' labels, if they are too few for an estimate
_PSEUDO_LABEL_NOISE = 0.5  # of a self-training target
_SUSPECT_NOISE = 0.1  # of that target for a suspect clip: one in a bag, or on the same side as a labelled spoof
_SUSPECT_PRIOR_RANGE = (0.1, 0.9)  # of the estimated spoofed fraction of the suspect clips
_PU_NOISE = 3.0  # of the targets that separate reference clips from unlabelled ones
_NOISE_GRID = np.logspace(-1.8, 1.0, 22)  # candidates for the annotators' noise
_MIN_NOISE_ROWS = 20  # labels needed to estimate it
_MAX_NOISE_ROWS = 1000  # labels used for it; limits the cost of the eigendecomposition
_SELF_TRAINING_ITERATIONS = 8  # updates of the targets
_PSEUDO_LABEL_SLOPE = 2.2  # of a target's log-odds, per standard deviation of the pool's scores
_MIN_PU_CLIPS = 10  # reference clips, and unlabelled clips, for a PU estimate of the prior
_MAX_PU_ESTIMATE = 2 / 3  # a larger one more likely means that the reference clips miss most speakers


@dataclass(frozen=True)
class ProbeTrainingData:
    """The inputs of one fit. Each array has one value for each clip."""

    signs: Floats
    """+1 for bona fide, -1 for spoof, 0 for unlabelled."""
    reliabilities: Floats
    """2p - 1, where p is the consensus probability of the label."""
    is_trusted: Bools
    is_picked: Bools
    """Whether a round queued the clip. Other trusted labels may have been chosen for their class."""
    domains: Ints
    """`POOL_DOMAIN`, or a number for each kind of train data, such as the copies adapted to the pool's channel."""
    is_sampled: Bools
    """Whether the clip is in the uniform sample of the pool, with or without a label."""
    recordings: Ints
    """Numbers the groups that are held out together."""
    channels: Ints
    bags: Ints
    """The index of the recording labelled spoofed that contains the clip, or `NO_BAG`."""

    @property
    def is_pool(self) -> Bools:
        return self.domains == POOL_DOMAIN

    @property
    def sides(self) -> Ints:
        return np.unique(np.stack([self.recordings, self.channels]), axis=1, return_inverse=True)[1].ravel()

    @property
    def is_annotated(self) -> Bools:
        return self.is_pool & (self.signs != 0) & ~self.is_trusted


@dataclass(frozen=True)
class HeadFit:
    duals: Floats
    held_out_scores: Floats
    label_noise: float
    """The noise variance of a typical annotator's label."""
    prior: ClassPrior
    bonafide_probabilities: Floats
    """For each pool clip: the mean over its side, given the held-out scores and the labels."""


def fit_head(kernel: Floats, data: ProbeTrainingData, *, self_training: bool = True) -> HeadFit:
    """Fit to the (clips, clips) `kernel`. Without `self_training`, unlabelled clips outside bags have no effect."""
    label_noise = _estimate_label_noise(kernel, data)
    noise = _assign_label_noise(kernel, data, label_noise)
    # A noisy label's mean lies nearer 0 than its class does; this factor undoes that.
    labels = data.signs * np.sqrt(1 + np.where(data.is_annotated, noise, 0))
    # Train labels are correct, but until the pool has targets they say no more about it than its own labels do.
    scores = _predict_from_labels(kernel, data, labels, np.where(data.is_pool, noise, np.maximum(noise, label_noise)))
    pu_estimate = _estimate_pu_spoof_fraction(kernel, data)
    # Too low a prior teaches the head that a whole generator is bona fide, so the PU estimate is not discounted here.
    spoof_fraction = max(_estimate_prior(data, scores, pu_estimate).spoof_fraction, pu_estimate or 0.0)

    sides = data.sides
    side_labels = _average_by_group(data.signs / (1 + noise), sides, data.signs != 0)
    is_suspect = (data.signs == 0) & ((data.bags != NO_BAG) | (side_labels < -0.5))
    guess_precision = np.where(is_suspect, 1 / _SUSPECT_NOISE, (data.is_pool & self_training) / _PSEUDO_LABEL_NOISE)
    precision = np.maximum(1 / noise + guess_precision, 1e-6)
    ridge = KernelRidge(kernel, 1 / precision, data.recordings)
    guesses = np.where(is_suspect, -1, 1 - 2 * spoof_fraction)
    targets = (labels / noise + guess_precision * guesses) / precision
    scores = _standardize_scores(scores, data) + _standardize_scores(ridge.predict_leave_one_out(targets), data)
    for _ in range(_SELF_TRAINING_ITERATIONS):
        guesses = _guess_signs(data, _standardize_scores(scores, data), sides, is_suspect, spoof_fraction)
        targets = (labels / noise + guess_precision * guesses) / precision
        scores = ridge.predict_leave_one_out(targets)

    prior = _estimate_prior(data, scores, pu_estimate)
    probabilities = prior.compute_bonafide_probabilities(scores, data.signs)
    probabilities = np.where(data.is_trusted, data.signs > 0, probabilities)
    side_probabilities = _average_by_group(probabilities * ~is_suspect, sides, data.is_pool)
    return HeadFit(ridge.solve(targets), scores, label_noise, prior, side_probabilities)


def _estimate_label_noise(kernel: Floats, data: ProbeTrainingData) -> float:
    """Maximize the marginal likelihood. Unlike cross-validation, it is not misled by picks that are hard."""
    rows = np.flatnonzero(data.is_annotated)[:_MAX_NOISE_ROWS]
    if len(rows) < _MIN_NOISE_ROWS:
        return _DEFAULT_NOISE
    eigenvalues, eigenvectors = np.linalg.eigh(kernel[np.ix_(rows, rows)])
    variances = eigenvalues.clip(0) + _NOISE_GRID[:, None]
    scales = (np.square(eigenvectors.T @ data.signs[rows]) / variances).mean(1)
    return float(_NOISE_GRID[(len(rows) * np.log(scales) + np.log(variances).sum(1)).argmin()])


def _assign_label_noise(kernel: Floats, data: ProbeTrainingData, label_noise: float) -> Floats:
    """Return each label's noise variance, which is infinite for an unlabelled clip."""
    train_noise = _TRAIN_SET_NOISE + _DOMAIN_SHIFT_NOISE * _measure_domain_shifts(kernel, data)
    noise = np.select([data.signs == 0, data.is_trusted], [np.inf, _TRUSTED_NOISE], train_noise)
    if len(reliabilities := data.reliabilities[data.is_annotated]):
        relative = reliabilities / np.median(reliabilities)
        noise[data.is_annotated] = ((1 + label_noise) / relative**2 - 1).clip(min(label_noise, _DEFAULT_NOISE))
    return noise


def _measure_domain_shifts(kernel: Floats, data: ProbeTrainingData) -> Floats:
    """Return for each clip its domain's size times that domain's squared distance from the pool.

    The distance is the maximum mean discrepancy (Gretton et al., JMLR 2012), relative to the pool's variance. What
    misleads in another domain is shared by its clips and does not average out, so a large set must not outweigh
    the pool's few labelled spoofs.
    """
    members = np.eye(data.domains.max() + 1, dtype=kernel.dtype)[data.domains]
    sizes = members.sum(0)
    means = members.T @ kernel @ members / np.outer(sizes, sizes).clip(1)
    variance = kernel.diagonal()[data.is_pool].mean() - means[POOL_DOMAIN, POOL_DOMAIN]
    distances = means.diagonal() - 2 * means[POOL_DOMAIN] + means[POOL_DOMAIN, POOL_DOMAIN]
    return (sizes * distances.clip(0) / max(variance, _MIN_POOL_VARIANCE))[data.domains]


def _predict_from_labels(kernel: Floats, data: ProbeTrainingData, labels: Floats, noise: Floats) -> Floats:
    """Return held-out scores from a fit to the labelled clips alone."""
    if not (mask := data.signs != 0).any():
        return np.zeros(len(kernel))
    ridge = KernelRidge(kernel[np.ix_(mask, mask)], noise[mask], data.recordings[mask])
    scores = ridge.solve(labels[mask]) @ kernel[mask]
    scores[mask] = ridge.predict_leave_one_out(labels[mask])
    return scores


def _find_reference_clips(data: ProbeTrainingData) -> Bools:
    """Return the clips that were added because they are bona fide, and so are no sample of the pool's labels."""
    is_imported = data.is_trusted & ~data.is_picked
    return is_imported & ~(is_imported & (data.signs < 0)).any()


def _estimate_pu_spoof_fraction(kernel: Floats, data: ProbeTrainingData) -> float | None:
    """Estimate the prior by separating reference clips from unlabelled ones (Elkan & Noto, KDD 2008).

    Only clips on the reference clips' channels are compared: agents do not represent callers.
    """
    is_reference = _find_reference_clips(data)
    is_unlabelled = data.is_sampled & ~data.is_trusted & np.isin(data.channels, data.channels[is_reference])
    if min(is_reference.sum(), is_unlabelled.sum()) < _MIN_PU_CLIPS:
        return None
    mask = is_reference | is_unlabelled
    ridge = KernelRidge(kernel[np.ix_(mask, mask)], _PU_NOISE, data.recordings[mask])
    scores = ridge.predict_leave_one_out(1.0 * is_reference[mask])
    # Half of all bona fide clips score above the reference clips' median, and almost no spoof does (Storey, 2002).
    estimate = 1 - 2 * float(np.mean(scores[is_unlabelled[mask]] > np.median(scores[is_reference[mask]])))
    return estimate if estimate <= _MAX_PU_ESTIMATE else None


def _estimate_prior(data: ProbeTrainingData, scores: Floats, pu_estimate: float | None) -> ClassPrior:
    mask = data.is_pool & (data.signs != 0) & ~_find_reference_clips(data)
    return estimate_class_prior(
        scores[data.is_sampled], scores[mask], data.signs[mask] < 0, data.is_trusted[mask], other_estimate=pu_estimate
    )


def _guess_signs(
    data: ProbeTrainingData, scores: Floats, sides: Ints, is_suspect: Bools, spoof_fraction: float
) -> Floats:
    """Return each clip's expected sign. The segments of one side tend to share a label, so they share half a score."""
    scores = (scores + _average_by_group(scores, sides, np.ones(len(scores), bool))) / 2
    boundaries = np.full(len(scores), find_boundary(scores[data.is_sampled], _PSEUDO_LABEL_SLOPE, spoof_fraction))
    if is_suspect.any():
        # Storey's estimate again. It is high if whole sides are synthetic, and low if single sentences are.
        bonafide_median = np.quantile(scores[data.is_sampled], (1 + spoof_fraction) / 2)
        fraction = np.clip(1 - 2 * np.mean(scores[is_suspect] > bonafide_median), *_SUSPECT_PRIOR_RANGE)
        boundaries[is_suspect] = find_boundary(scores[is_suspect], _PSEUDO_LABEL_SLOPE, fraction)
    guesses = np.tanh(_PSEUDO_LABEL_SLOPE * (scores - boundaries) / 2)
    # Every bag holds a spoof, which is taken to be its lowest segment (mi-SVM; Andrews et al., NIPS 2002).
    order = np.argsort(scores, kind="stable")
    bags, first_positions = np.unique(data.bags[order], return_index=True)
    guesses[order[first_positions[bags != NO_BAG]]] = -1
    return guesses


def _average_by_group(values: Floats, groups: Ints, mask: Bools) -> Floats:
    """Return for each row the mean of its group's `values` in `mask`, or 0 if there are none."""
    return (np.bincount(groups, values * mask) / np.bincount(groups, mask).clip(1))[groups]


def _standardize_scores(scores: Floats, data: ProbeTrainingData) -> Floats:
    sample = scores[data.is_sampled]
    return (scores - sample.mean()) / (sample.std() + 1e-6)
