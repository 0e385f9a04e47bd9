"""Thresholds that hold the fraction of bona fide recordings that is rejected."""

import numpy as np

from curator.types import Floats, Ints

# New speakers and channels are rejected up to ten times as often as held-out recordings. Splits of the pools by speaker
# allow 0.2 to 0.5 %, and 0.5 % exceeded `MAX_REJECTION_RATE` on the benchmarks' test sets.
TARGET_REJECTION_RATE = 0.002
MAX_REJECTION_RATE = 0.04  # the limit for new speakers, by design


def sample_bonafide_rows(scores: Floats, probabilities: Floats) -> Ints:
    """Return the rows of a sample that represents the bona fide recordings, given each one's probability of that.

    The sample is systematic in order of score, so it is deterministic and each quantile is right to one recording.
    """
    order = np.argsort(scores, kind="stable")
    return order[np.diff(np.round(probabilities[order].cumsum()), prepend=0) > 0]


def find_rejection_threshold(bonafide_scores: Floats, rate: float = TARGET_REJECTION_RATE) -> float:
    """Return the k-th lowest of n scores, which on average rejects k / (n + 1) of new recordings (split conformal).

    That fraction is the nearest to `rate` for which k is at least 1.
    """
    rank = max(1, round(rate * (len(bonafide_scores) + 1)))
    return float(np.sort(bonafide_scores)[rank - 1])
