"""A paired test of two models' decisions."""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr

from curator.types import Ints


def compute_sign_test_p_value(gains: Ints, groups: Sequence[str]) -> float | None:
    """Return the two-sided p-value of the sign test on each group's summed `gains`, or None if there are none.

    Errors within a recording are correlated, so it counts once. With one trial in each group, this is McNemar's (1947)
    exact test.
    """
    if not len(gains):
        return None
    totals = np.bincount(np.unique(groups, return_inverse=True)[1], gains)
    better_count, worse_count = int((totals > 0).sum()), int((totals < 0).sum())
    return min(1.0, 2 * float(bdtr(min(better_count, worse_count), better_count + worse_count, 0.5)))
