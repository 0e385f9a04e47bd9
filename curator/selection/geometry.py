"""The feature space in which strategies measure distance, and the partitioning that bounds their cost."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np
from scipy.linalg import eigh

from curator.metrics.scaling import compute_damped_std
from curator.selection import Pick
from curator.types import Floats, Ints, Scores

_MAX_FIT_ROWS = 2000  # time limit: trials from which the principal axes are computed
_BLOCK_ROWS = 2048  # memory limit: trials projected at once
_MAX_PICKS_PER_PARTITION = 1000  # time limit: greedy selection costs picks x trials within a partition


class FeatureProjection:
    """Standardizes features and projects them on their leading principal axes. A typical trial has norm 1."""

    def __init__(self, scores: Scores, rows: Ints, dimension: int, rng: np.random.Generator) -> None:
        sample = scores.richest[np.sort(rng.permutation(rows)[:_MAX_FIT_ROWS])]
        self._mean, self._std = sample.mean(0), compute_damped_std(sample)
        sample = self._standardize(sample)
        self._axes = _compute_principal_axes(sample, dimension) if sample.shape[1] > dimension else None

    def _standardize(self, features: Floats) -> Floats:
        return ((features - self._mean) / self._std).clip(-5, 5).astype(np.float32) / features.shape[1] ** 0.5

    def project_features(self, scores: Scores, rows: Ints) -> Floats:
        features = scores.richest
        points = np.empty((len(rows), len(self._mean) if self._axes is None else self._axes.shape[1]), np.float32)
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = self._standardize(features[rows[start : start + _BLOCK_ROWS]])
            points[start : start + _BLOCK_ROWS] = block if self._axes is None else block @ self._axes
        return points


def _compute_principal_axes(sample: Floats, count: int) -> Floats:
    is_wide = sample.shape[1] > len(sample)
    gram = sample @ sample.T if is_wide else sample.T @ sample
    _, vectors = eigh(gram, subset_by_index=(max(0, len(gram) - count), len(gram) - 1))
    return np.linalg.qr(sample.T @ vectors)[0] if is_wide else vectors


def compute_squared_distances(first: Floats, second: Floats) -> Floats:
    distances = first @ (-2 * second.T)
    distances += np.einsum("ij,ij->i", first, first)[:, None]
    distances += np.einsum("ij,ij->i", second, second)
    return np.maximum(distances, 0, out=distances)


def compute_nearest_distances(points: Floats, others: Floats) -> Floats:
    """Return each point's squared distance to the nearest of `others`, or infinity if `others` is empty."""
    step = max(1, 2_000_000 // max(1, len(others)))
    blocks = (points[start : start + step] for start in range(0, len(points), step))
    return np.concatenate([compute_squared_distances(block, others).min(1, initial=np.inf) for block in blocks])


def select_in_partitions(
    row_count: int, budget: int, rng: np.random.Generator, select: Callable[[Ints, int], list[Pick]]
) -> list[Pick]:
    """Split `budget` over random partitions of the rows, and interleave the results of `select(rows, count)`."""
    count, order = -(-budget // _MAX_PICKS_PER_PARTITION), rng.permutation(row_count)
    results = [select(np.sort(order[index::count]), len(range(index, budget, count))) for index in range(count)]
    return [pick for picks in zip_longest(*results) for pick in picks if pick]
