"""Consensus probabilities from votes, with two estimated error rates for each annotator and an estimated class prior.

The model is Dawid & Skene's (1979) for two classes, the "two-coin" model of Raykar et al. (JMLR 2010), fitted by EM.
Gold items and trusted labels measure the rates directly; agreement with others on ordinary trials refines them.
No countermeasure takes part, since its errors would become its own training labels.
"""

from dataclasses import dataclass

import numpy as np

from curator.types import BONAFIDE, SPOOF, Bools, Floats, Ints

_PRIOR_RECALL = 0.75  # an unmeasured annotator's recall on each class, near what listening studies report
_PRIOR_TRIALS = 4.0  # the weight in trials of that prior, and of even classes; a heuristic
_STRATUM_PRIOR_TRIALS = 10.0  # the weight in trials of the overall class prior in a stratum's; a heuristic
_TIE_CERTAINTY = 0.95  # the posterior at which tied votes get a label; the conventional confidence level
_MAX_ITERATIONS = 200  # of EM; a bound on run time
_TOLERANCE = 1e-4  # EM stops once no recall changes by more; a heuristic


@dataclass(frozen=True)
class ConsensusEstimate:
    bonafide_probability: Floats
    """(trials,). It is 0.5 for an unresolved tie, and where the more probable class has no vote."""
    log_likelihood_ratio: Floats
    """(trials,): the untrusted votes' evidence for bona fide, without a class prior."""
    recall: Floats
    """(annotators, 2), in class order: the estimated fraction of each class that an annotator labels correctly."""
    evidence: Floats
    """(annotators, 2): the number of trials of known class that would measure each recall as precisely."""
    spoof_prior: float | None
    """The spoofed fraction of the trials with several votes, excluding gold items. None if there are none."""


def estimate_consensus(
    trial: Ints,
    annotator: Ints,
    vote: Ints,
    truth: Ints,
    trusted: Bools | None = None,
    *,
    strata: Ints | None = None,
) -> ConsensusEstimate:
    """Fit the model. `trial`, `annotator`, `vote` and `trusted` are per vote; `truth` is each trial's class, or -1.

    `strata` groups the trials by how they were selected. Each stratum has its own class prior, since picks hold more
    spoofs than a random sample. A trial with a single vote gets an even prior: single votes cannot distinguish an
    accurate annotator from a noisy one, and a low prior would overturn every correct `spoof`.
    """
    trusted = np.zeros(len(vote), bool) if trusted is None else trusted
    strata = np.zeros(len(truth), int) if strata is None else strata
    annotator_count = int(annotator.max(initial=-1)) + 1
    trusted_balance = np.bincount(trial[trusted], 2.0 * vote[trusted] - 1, len(truth))
    known = np.where(truth >= 0, truth, np.where(trusted_balance, trusted_balance > 0, -1))
    is_compared = (truth >= 0) | (np.bincount(trial, minlength=len(truth)) > 1)
    trial, annotator, vote = trial[~trusted], annotator[~trusted], vote[~trusted]
    vote_counts = np.bincount(2 * trial + vote, minlength=2 * len(truth)).reshape(-1, 2)
    has_prior = (truth < 0) & (vote_counts.sum(1) > 1)

    def sum_by_annotator(bonafide_probability: Floats, weights: Floats | Bools) -> Floats:
        by_class = (1 - bonafide_probability, bonafide_probability)
        return np.stack(
            [np.bincount(annotator, p * weights * is_compared[trial], annotator_count) for p in by_class], 1
        )

    recall, prior_log_odds = np.full((annotator_count, 2), _PRIOR_RECALL), np.zeros(len(truth))
    for _ in range(_MAX_ITERATIONS):
        vote_log_odds = _compute_log_likelihood_ratios(recall)[annotator, vote]
        ratios = np.bincount(trial, vote_log_odds, len(truth)).astype(float)
        log_odds = prior_log_odds + ratios
        probability = np.where(known >= 0, known, _compute_sigmoid(log_odds))
        prior_log_odds[has_prior] = _estimate_prior_log_odds(probability[has_prior], strata[has_prior])
        said_spoof, said_bonafide = (sum_by_annotator(probability[trial], vote == label) for label in (SPOOF, BONAFIDE))
        correct = np.stack([said_spoof[:, SPOOF], said_bonafide[:, BONAFIDE]], 1)
        previous = recall
        recall = (correct + _PRIOR_TRIALS * _PRIOR_RECALL) / (said_spoof + said_bonafide + _PRIOR_TRIALS)
        if np.allclose(previous, recall, atol=_TOLERANCE):
            break

    # A vote measures its annotator in proportion to how certain the class is without that vote.
    from_others = np.where(known[trial] >= 0, known[trial], _compute_sigmoid(log_odds[trial] - vote_log_odds))
    evidence = sum_by_annotator(from_others, (2 * from_others - 1) ** 2)
    spoof_prior = float(1 - probability[has_prior].mean()) if has_prior.any() else None
    is_undecided = (known < 0) & _find_undecided(probability, vote_counts)
    return ConsensusEstimate(np.where(is_undecided, 0.5, probability), ratios, recall, evidence, spoof_prior)


def _compute_sigmoid(log_odds: Floats) -> Floats:
    return (1 + np.tanh(log_odds / 2)) / 2


def _estimate_prior_log_odds(bonafide_probability: Floats, strata: Ints) -> Floats:
    """Return each trial's prior log-odds of bona fide: its stratum's mean, shrunk towards the overall mean."""
    overall = (bonafide_probability.sum() + _PRIOR_TRIALS / 2) / (len(strata) + _PRIOR_TRIALS)
    totals = np.bincount(strata, bonafide_probability) + _STRATUM_PRIOR_TRIALS * overall
    priors = totals / (np.bincount(strata) + _STRATUM_PRIOR_TRIALS)
    return np.log(priors / (1 - priors))[strata]


def _find_undecided(bonafide_probability: Floats, vote_counts: Ints) -> Bools:
    is_tied = vote_counts[:, SPOOF] == vote_counts[:, BONAFIDE]
    is_uncertain = np.maximum(bonafide_probability, 1 - bonafide_probability) < _TIE_CERTAINTY
    has_no_vote = np.where(bonafide_probability > 0.5, vote_counts[:, BONAFIDE], vote_counts[:, SPOOF]) == 0
    return (is_tied & is_uncertain) | has_no_vote


def _compute_log_likelihood_ratios(recall: Floats) -> Floats:
    """Return (annotators, 2): each vote's evidence for bona fide. At or below chance it is 0, not inverted."""
    on_spoof, on_bonafide = recall[:, SPOOF], recall[:, BONAFIDE]
    ratios = np.log(np.stack([(1 - on_bonafide) / on_spoof, on_bonafide / (1 - on_spoof)], 1))
    return ratios * (recall.sum(1, keepdims=True) > 1)
