"""Limits a round to a shortlist of a large pool, so that its cost depends on its budget and not on the pool's size.

A round scores a uniform sample with the CM. A probe's encoder costs far more, so it runs on a subset of those: half
are the trials that a regression on the CM's activations predicts to be near the probe's threshold, and half a uniform
sample, which keeps rare kinds of audio represented. This is selection via proxy (Coleman et al., ICLR 2020). Both
limits grow with the number of labels, and cached trials are always included.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from curator.context import Context
from curator.inference.outputs import TrialKeys, is_cached, score_trial_keys
from curator.metrics.scaling import compute_damped_std
from curator.models.base import Countermeasure, Extractor
from curator.ridge import fit_linear_ridge
from curator.types import Bools, Floats

_MIN_CANDIDATES_PER_PICK = 3  # heuristic: available trials in the shortlist for each pick
_MIN_PROXY_FIT_ROWS = 50  # heuristic: with fewer encoded trials, the proxy regression is skipped
_MAX_PROXY_FIT_ROWS = 2000  # time limit: encoded trials to which the regression is fitted
_PROXY_PENALTY_PER_FEATURE = 0.1  # heuristic: the regression's ridge penalty
_MAX_SCREENED_ROWS = 200_000  # time limit: trials that the regression ranks
_BLOCK_ROWS = 4096  # memory limit: trials predicted at once


@dataclass(frozen=True)
class _ComputeLimit:
    """The cumulative number of trials to process: `initial`, plus `per_pick` for each label requested so far."""

    initial: int
    per_pick: int

    def count_new_trials(self, cached: Bools, available: Bools, taken_count: int, budget: int) -> int:
        deficit = self.initial + self.per_pick * (taken_count + budget) - int(cached.sum())
        # The number of imported labels is unbounded, so cap the work of one round.
        deficit = min(deficit, self.initial + 2 * self.per_pick * budget)
        return max(0, deficit, _MIN_CANDIDATES_PER_PICK * budget - int((cached & available).sum()))


# Time limits. With release 0.2, the field corpus's EER was 2.3 % with them and 2.4 % on the whole pool.
_SCORING_LIMIT = _ComputeLimit(initial=20_000, per_pick=60)  # for the CM
_ENCODING_LIMIT = _ComputeLimit(initial=1500, per_pick=4)  # for a probe's other feature sources


def compute_shortlist_mask(
    context: Context,
    model: Countermeasure,
    keys: TrialKeys,
    available: Bools,
    taken_count: int,
    budget: int,
    design_extractors: Sequence[Extractor] = (),
) -> Bools:
    """Return the `available` trials to consider. `keys` is sorted by content key, so any prefix is a uniform sample.

    `design_extractors` is the feature sources of a future probe, if the round is selected on those.
    """
    network, scored = model.base_network, available
    if network is not None and network.takes_audio:
        cached = is_cached(context, network, keys)
        count = _SCORING_LIMIT.count_new_trials(cached, available, taken_count, budget)
        scored = available & cached
        scored[np.flatnonzero(available & ~cached)[:count]] = True
    sources = model.sources if model.has_frozen_features else design_extractors
    if not (encoders := [source for source in sources if source is not network]):
        return scored
    cached = np.logical_and.reduce([is_cached(context, encoder, keys) for encoder in encoders])
    count = _ENCODING_LIMIT.count_new_trials(cached, available, taken_count, budget)
    shortlist, candidates = available & cached, np.flatnonzero(scored & ~cached)
    can_screen = not design_extractors and cached.sum() >= _MIN_PROXY_FIT_ROWS
    if network is not None and can_screen and 0 < count < len(candidates):
        sample, screened = candidates[: count // 2], candidates[count // 2 :][:_MAX_SCREENED_ROWS]
        margins = _predict_margins(context, model, network, keys[cached][:_MAX_PROXY_FIT_ROWS], keys[screened])
        candidates = np.concatenate([sample, screened[np.argsort(np.abs(margins), kind="stable")]])
    shortlist[candidates[:count]] = True
    return shortlist


def _predict_margins(
    context: Context, probe: Countermeasure, network: Countermeasure, encoded_keys: TrialKeys, keys: TrialKeys
) -> Floats:
    """Predict the margins of `probe` on `keys` by ridge regression on the activations of `network`; inf if unscored."""
    targets, is_scored = score_trial_keys(context, probe, encoded_keys)
    features = score_trial_keys(context, network, encoded_keys[is_scored])[0].richest[:]
    mean, std = features.mean(0), compute_damped_std(features)
    weights = fit_linear_ridge(features / std, targets.margins, _PROXY_PENALTY_PER_FEATURE * len(std)) / std
    scores, is_scored = score_trial_keys(context, network, keys)
    rows, margins = np.flatnonzero(is_scored), np.full(len(keys), np.inf)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        margins[rows[block]] = (scores.richest[block] - mean) @ weights + targets.margins.mean()
    return margins
