"""BADGE (Ash et al., ICLR 2020): k-means++ seeding on each trial's last-layer loss gradient.

With two classes that gradient is (p - y_hat) times the embedding, so it has the embedding's dimension.
"""

import numpy as np

from curator.selection import Labelled, Pick, Pool, Selection
from curator.selection.geometry import compute_nearest_distances
from curator.types import Floats, Ints

_MAX_GRADIENT_VALUES = 100_000_000  # memory limit (400 MB): a larger pool is subsampled
_PROPOSALS_PER_PASS = 256  # seeds proposed for each pass over the pool; a heuristic that affects only speed


def select_badge(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    embeddings, dimension = pool.scores.embeddings, pool.scores.embeddings.shape[1]
    max_rows = max(budget, _MAX_GRADIENT_VALUES // max(1, dimension))
    rows = np.arange(len(pool)) if len(pool) <= max_rows else np.sort(rng.choice(len(pool), max_rows, replace=False))
    margins = pool.scores.margins[rows].astype(np.float64)
    # Only relative norms matter, so rescale in the log domain: an over-confident model's gradients would underflow.
    log_residuals = -np.logaddexp(0, np.abs(margins))
    residuals = np.where(margins > 0, -1, 1) * np.exp(log_residuals - log_residuals.max())
    gradients = embeddings[rows].astype(np.float32, copy=False) if dimension else np.ones((len(rows), 1), np.float32)
    gradients *= np.where(np.abs(residuals) < 1e-12, 0, residuals).astype(np.float32)[:, None]
    keys = pool.scores.ids[rows[_sample_seeds(gradients, budget, rng)]]
    reason = "its label would move the model far, and in a new direction"
    return Selection([Pick(key, reason) for key in keys], len(rows))


def _sample_seeds(points: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Return `count` k-means++ seeds, by exact rejection sampling from stale distances, which are upper bounds.

    `points` is then read once per batch of seeds, not once per seed.
    """
    seeds = [int(np.einsum("ij,ij->i", points, points).argmax())]
    distances, applied_count = np.full(len(points), np.inf), 0
    while len(seeds) < count:
        distances = np.minimum(distances, compute_nearest_distances(points, points[seeds[applied_count:]]))
        distances[seeds], applied_count = 0, len(seeds)
        if not distances.any():  # only duplicates remain
            duplicates = np.setdiff1d(np.arange(len(points)), seeds)
            return np.concatenate([seeds, rng.choice(duplicates, count - len(seeds), replace=False)])
        for row in rng.choice(len(points), _PROPOSALS_PER_PASS, p=distances / distances.sum()):
            batch_distance = np.square(points[seeds[applied_count:]] - points[row]).sum(1).min(initial=np.inf)
            if len(seeds) < count and rng.random() * distances[row] < batch_distance:
                seeds.append(int(row))
    return np.array(seeds)
