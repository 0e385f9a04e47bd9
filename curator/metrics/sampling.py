"""Posterior sampling by sequential Monte Carlo with adaptive tempering (Del Moral, Doucet & Jasra, 2006)."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from curator.types import Floats

_PARTICLE_COUNT = 600  # 15 of them lie beyond each end of a 95 % interval
_MOVES_PER_STAGE = 8  # Metropolis steps after each resampling; a heuristic
_EFFECTIVE_FRACTION = 0.5  # each stage reduces the effective sample size to this; the conventional value


def sample_posterior(
    compute_log_likelihood: Callable[[Floats], Floats], *, dimension: int, rng: np.random.Generator
) -> Floats:
    """Return particles of shape (n, dimension) under a standard normal prior. The log-likelihood must be finite."""
    particles = rng.standard_normal((_PARTICLE_COUNT, dimension))
    log_likelihood, exponent = compute_log_likelihood(particles), 0.0
    while exponent < 1:
        step = _find_exponent_step(log_likelihood, 1 - exponent)
        exponent = 1.0 if step == 1 - exponent else exponent + step
        rows = rng.choice(_PARTICLE_COUNT, _PARTICLE_COUNT, p=softmax(step * log_likelihood))
        particles, log_likelihood = particles[rows], log_likelihood[rows]
        for _ in range(_MOVES_PER_STAGE):
            # Differential evolution (ter Braak, 2006) adapts the proposals to the posterior's shape.
            differences = rng.permutation(particles) - rng.permutation(particles)
            proposals = particles + differences * rng.random((_PARTICLE_COUNT, 1)) * 2.38 / np.sqrt(dimension)
            proposed = compute_log_likelihood(proposals)
            log_ratio = exponent * (proposed - log_likelihood) + (particles**2 - proposals**2).sum(1) / 2
            is_accepted = -rng.standard_exponential(_PARTICLE_COUNT) < log_ratio
            particles[is_accepted], log_likelihood[is_accepted] = proposals[is_accepted], proposed[is_accepted]
    return particles


def _find_exponent_step(log_likelihood: Floats, max_step: float) -> float:
    def compute_excess(step: float) -> float:
        return float(1 / np.square(softmax(step * log_likelihood)).sum() - _EFFECTIVE_FRACTION * len(log_likelihood))

    return max_step if compute_excess(max_step) >= 0 else float(brentq(compute_excess, 0, max_step))
