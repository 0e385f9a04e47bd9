"""Score fusion: on audio that resembles the base set and not the pool, the base CM's own score is blended in."""

import numpy as np
import torch
from torch import Tensor

from curator.ridge import KernelRidge
from curator.types import Bools, Floats

BONAFIDE_SCORE = 4.0  # of a typical bona fide recording; as a logit it reads as 98 %
_POOL_ROWS = 500  # pool clips in the base-against-pool regression; a time limit
_NOISE = 0.1  # the noise variance of that regression's targets; a heuristic
_FAMILIAR_BASE_WEIGHT = 0.9  # of the base CM's score, on audio like the base set; a heuristic


def fit_familiarity(kernel: Floats, is_base: Bools, is_pool: Bools) -> Floats:
    """Return the dual weights of a regression that is +1 on the base set and -1 on the pool."""
    duals, mask = np.zeros(len(kernel), np.float32), is_base | (is_pool & (is_pool.cumsum() <= _POOL_ROWS))
    duals[mask] = KernelRidge(kernel[np.ix_(mask, mask)], _NOISE).solve(2.0 * is_base[mask] - 1)
    return duals


def fit_base_scale(base_scores: Tensor, signs: Tensor) -> dict[str, Tensor]:
    """Return the head's tensors that scale and weight the base CM's score, from its scores on both classes.

    The map is the class-balanced least-squares line, so an inaccurate CM gets a small slope.
    """
    weights = 1 / torch.where(signs > 0, (signs > 0).sum(), (signs < 0).sum()).double()
    variables = torch.stack([base_scores.double(), BONAFIDE_SCORE * signs.double()])
    covariance, means = torch.cov(variables, aweights=weights), variables @ weights / weights.sum()
    slope = covariance[0, 1] / covariance[0, 0].clamp(min=1e-12)
    return {
        "base_scale": slope.float(),
        "base_bias": (means[1] - slope * means[0]).float(),
        "base_share": torch.tensor([0.0, _FAMILIAR_BASE_WEIGHT]),
    }
