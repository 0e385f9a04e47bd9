"""Clusters of a batch that have no counterpart in the reference.

A candidate grows from one seed trial by repeatedly taking the batch trials that are most similar to its members. It is
novel if they are far more similar to each other than to any reference trials. The best candidate is compared with the
best one under random assignment of recordings to the two sides, as in a scan statistic (Kulldorff 1997), so the
false-alarm rate holds for the whole search.
"""

import numpy as np
from scipy.sparse import csr_array

from curator.types import Bools, Floats, Ints

_PERMUTATION_COUNT = 99  # Gives a false-alarm rate of 1 in 100.
_SEED_COUNT = 60  # Candidates per size. Resource limit.
_NEIGHBOUR_COUNT = 12  # Nearest neighbours by which seeds are ranked. Heuristic.
_CANDIDATE_SIZES = 4, 6, 9, 14, 20, 30  # A candidate's successive sizes, in steps of about 1.5. Heuristic.
_MAX_CLUSTERS = 8  # Display limit.
_GROWTH_STEP_COUNT = 10  # Iterations that expand a significant candidate to its full membership. Heuristic.
_MAX_REFERENCE_INLIERS = 2  # Reference trials that may lie inside a cluster. Heuristic.
_MIN_SIMILARITY = 0.01  # Floor that keeps the log ratio of similarities finite. Heuristic.
# A candidate is contrasted with this fraction of the reference trials expected in a cluster of its size. Heuristic.
_REFERENCE_NEIGHBOUR_FRACTION = 0.2


def find_novel_clusters(points: Floats, in_batch: Bools, recordings: Ints, is_sampled: Bools) -> list[Ints]:
    """Return the row indices of each novel cluster, the most typical member first.

    `points` have unit length. `is_sampled` marks the batch and the reference trials that were sampled in the same way.
    The other rows, such as labelled selections, stay in the reference under every permutation.
    """
    if not (sizes := [size for size in _CANDIDATE_SIZES if 2 * size <= in_batch.sum()]):
        return []
    search, rng = _ClusterSearch(points, recordings, is_sampled), np.random.default_rng(0)
    units, count = np.unique(recordings[is_sampled]), len(np.unique(recordings[in_batch]))
    permuted = [np.isin(recordings, rng.permutation(units)[:count]) & is_sampled for _ in range(_PERMUTATION_COUNT)]
    # Standardise each size. The observed assignment is included like any permutation, or the test would favour it.
    maxima = np.array([search.score_candidates(mask, ~mask, sizes)[0].max(1) for mask in (in_batch, *permuted)])
    mean, std = maxima.mean(0), maxima.std(0) + 1e-6
    critical_value = ((maxima[1:] - mean) / std).max()

    clusters: list[Ints] = []
    unassigned = in_batch.copy()
    while len(clusters) < _MAX_CLUSTERS and unassigned.sum() > sizes[-1]:
        contrasts, members = search.score_candidates(unassigned, ~in_batch, sizes)
        z_scores = (contrasts - mean[:, None]) / std[:, None]
        size_index, seed_index = np.unravel_index(z_scores.argmax(), z_scores.shape)
        if z_scores[size_index, seed_index] <= critical_value:
            break
        clusters.append(search.grow_cluster(members[size_index][seed_index], unassigned, ~in_batch))
        unassigned[clusters[-1]] = False
    return clusters


def _find_top_indices(values: Floats, count: int) -> Ints:
    """Return the indices of the `count` largest values in each row, unordered."""
    return np.argpartition(values, -count, axis=-1)[..., -count:]


class _ClusterSearch:
    def __init__(self, points: Floats, recordings: Ints, is_sampled: Bools) -> None:
        self._similarity = points @ points.T
        self._similarity[recordings[:, None] == recordings] = 0  # Segments of one recording are always similar.
        self._is_sampled = is_sampled
        self._neighbours = _find_top_indices(self._similarity, min(_NEIGHBOUR_COUNT, len(points)))

    def _compute_mean_similarity(self, members: Ints) -> Floats:
        """Map (candidates, size) to (candidates, trials): each trial's mean similarity to the other members."""
        count, size = members.shape
        membership = csr_array(
            (np.ones(members.size, np.float32), members.ravel(), size * np.arange(count + 1)),
            shape=(count, len(self._similarity)),
        )
        similarity = membership @ self._similarity / size
        similarity[np.arange(count)[:, None], members] *= size / (size - 1)
        return similarity

    def score_candidates(self, in_batch: Bools, in_reference: Bools, sizes: list[int]) -> tuple[Floats, list[Ints]]:
        """Return, for each size and seed, the log ratio of internal to reference similarity, and the members."""
        batch, reference = np.flatnonzero(in_batch), np.flatnonzero(in_reference)
        # Trials with many neighbours in the batch make the best seeds; ties go to the closer neighbours.
        neighbours = self._neighbours[batch]
        density = (in_batch[neighbours] * (1 + self._similarity[batch[:, None], neighbours])).sum(1)
        seeds = batch[np.resize(np.argsort(-density), _SEED_COUNT)]
        similarity: Floats = self._similarity[seeds]
        similarity[np.arange(_SEED_COUNT), seeds] = 1
        references_per_member = _REFERENCE_NEIGHBOUR_FRACTION * (in_reference & self._is_sampled).sum() / len(batch)
        contrasts, members = list[Floats](), list[Ints]()
        for size in sizes:
            members.append(batch[_find_top_indices(similarity[:, batch], min(size, len(batch)))])
            similarity = self._compute_mean_similarity(members[-1])
            internal = np.take_along_axis(similarity, members[-1], 1).mean(1)
            count = np.clip(round(size * references_per_member), 1, len(reference))
            external = np.partition(similarity[:, reference], -count, axis=1)[:, -count:].mean(1)
            contrasts.append(np.log(internal.clip(_MIN_SIMILARITY) / external.clip(_MIN_SIMILARITY)))
        return np.array(contrasts), members

    def grow_cluster(self, core: Ints, in_batch: Bools, in_reference: Bools) -> Ints:
        """Return `core` plus every batch trial that is more similar to the cluster than the reference trials are."""
        members = core
        for _ in range(_GROWTH_STEP_COUNT):
            (similarity,) = self._compute_mean_similarity(members[None])
            boundary = np.sort(similarity[in_reference])[-_MAX_REFERENCE_INLIERS - 1 :][0]
            members = np.union1d(core, np.flatnonzero(in_batch & (similarity > max(boundary, _MIN_SIMILARITY))))
        return members[np.argsort(-similarity[members], kind="stable")]
