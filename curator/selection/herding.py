"""Uncertainty herding (Bae, Oliveira & Sutherland, ICLR 2025): greedily cover the uncertain part of the pool.

A pick x gains the sum over n of U(n) max(k(n, x) - coverage(n), 0), for a Gaussian kernel k. The paper tunes a softmax
temperature and a kernel bandwidth on labelled data; here both come from the pool, so no labels are needed.
"""

import numpy as np

from curator.selection import Labelled, Pick, Pool, Selection, geometry
from curator.types import Floats, Ints

_MIN_CANDIDATES = 5000  # time limit: size of the random sample of a large pool
_CANDIDATES_PER_PICK = 5  # heuristic: enlarges that sample for a large budget
_DIMENSION = 128  # time limit: principal axes in the kernel
_REFRESH_BATCH_SIZE = 64  # stale gains recomputed at once; a heuristic that affects only speed


def select_herding(pool: Pool, labelled: Labelled, budget: int, rng: np.random.Generator) -> Selection:
    sample_size = min(len(pool), max(_MIN_CANDIDATES, _CANDIDATES_PER_PICK * budget))
    rows = np.sort(rng.choice(len(pool), sample_size, replace=False))
    projection = geometry.FeatureProjection(pool.scores, rows, _DIMENSION, rng)
    points = projection.project_features(pool.scores, rows)
    labelled_points = projection.project_features(labelled.scores, np.arange(len(labelled.scores)))
    margins = np.abs(pool.scores.margins[rows])
    uncertainty = (1 - np.tanh(margins / (np.median(margins) + 1e-12))).astype(np.float32)
    bandwidth = float(np.mean(geometry.compute_squared_distances(points[:500], points[-500:]))) / 2 or 1.0
    reason = "stands for many uncertain trials that no label covers"

    def select_partition(partition: Ints, count: int) -> list[Pick]:
        order = _maximize_coverage(points[partition], uncertainty[partition], labelled_points, bandwidth, count)
        return [Pick(key, reason) for key in pool.scores.ids[rows[partition[order]]]]

    return Selection(geometry.select_in_partitions(sample_size, budget, rng, select_partition), sample_size)


def _maximize_coverage(
    points: Floats, uncertainty: Floats, labelled: Floats, bandwidth: float, count: int
) -> list[int]:
    """Return `count` rows by lazy greedy search: gains only decrease, so a stale gain is an upper bound."""
    coverage = np.exp(-geometry.compute_nearest_distances(points, labelled) / bandwidth)
    bounds, is_current, picks = np.full(len(points), np.inf), np.zeros(len(points), bool), list[int]()
    while len(picks) < count:
        best = int(bounds.argmax())
        if is_current[best]:
            picks.append(best)
            distances = geometry.compute_squared_distances(points[[best]], points)[0]
            coverage = np.maximum(coverage, np.exp(-distances / bandwidth))
            bounds[best], is_current[:] = -np.inf, False
            continue
        stale = np.flatnonzero(~is_current & (bounds > -np.inf))
        batch = stale[np.argsort(-bounds[stale], kind="stable")[:_REFRESH_BATCH_SIZE]]
        kernel = np.exp(geometry.compute_squared_distances(points[batch], points) / -bandwidth)
        bounds[batch], is_current[batch] = (kernel - coverage).clip(0) @ uncertainty, True
    return picks
