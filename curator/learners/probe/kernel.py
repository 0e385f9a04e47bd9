"""The probe's kernel: linear plus Gaussian, made nearly invariant to channels.

A pool clip and its copy through a random channel should get the same score. The kernel is the posterior covariance
of a Gaussian process that has observed a difference of 0 for such pairs, so it needs no labels.
"""

import torch
from torch import Tensor

from curator.models.networks.probe import compute_rbf_kernel

_AXIS_COUNT = 128  # principal axes on which the Gaussian kernel is computed; a heuristic
_MAX_AXIS_ROWS = 1000  # pool rows that the axes are estimated from; limits the cost of the eigendecomposition
_INVARIANCE_NOISE = 0.7  # the noise variance of each pair's difference; a heuristic


class KernelTable:
    """The kernel matrix of all rows added so far. It does not depend on labels, so refits share it."""

    def __init__(self, pool: Tensor, *, clean: Tensor, augmented: Tensor) -> None:
        """All are standardised features. `pool` gives the first rows; `clean` and `augmented` are paired by row."""
        self.axes = _compute_principal_axes(pool[:_MAX_AXIS_ROWS])
        self._differences, self._pairs = augmented - clean, torch.cat([augmented, clean]) @ self.axes
        to_augmented, to_clean = self._compute_pair_kernel(self._pairs).tensor_split(2)
        gram = self._differences @ self._differences.T + to_augmented - to_clean
        self._factor = torch.linalg.cholesky(gram + _INVARIANCE_NOISE * torch.eye(len(gram)))
        self._features, self._points, self._nuisance = pool[:0], pool[:0] @ self.axes, torch.zeros(0, len(gram))
        self.matrix = torch.zeros(0, 0)
        self.add_rows(pool)

    def __len__(self) -> int:
        return len(self.matrix)

    def _compute_pair_kernel(self, points: Tensor) -> Tensor:
        """Return (n, pairs): the Gaussian kernel to each augmented clip, minus that to its clean original."""
        kernel, pair_count = compute_rbf_kernel(points, self._pairs), len(self._differences)
        return kernel[:, :pair_count] - kernel[:, pair_count:]

    def add_rows(self, features: Tensor) -> None:
        points, old_count = features @ self.axes, len(self)
        pair_kernel = features @ self._differences.T + self._compute_pair_kernel(points)
        nuisance = torch.linalg.solve_triangular(self._factor.T, pair_kernel, upper=True, left=False)
        self._features, self._points = torch.cat([self._features, features]), torch.cat([self._points, points])
        self._nuisance = torch.cat([self._nuisance, nuisance])
        prior = features @ self._features.T + compute_rbf_kernel(points, self._points)
        rows = prior - nuisance @ self._nuisance.T + 1  # the constant gives the regression a bias term
        self.matrix = torch.cat([torch.cat([self.matrix, rows[:, :old_count].T], 1), rows])

    def truncate(self, row_count: int) -> None:
        self._features, self._points = self._features[:row_count], self._points[:row_count]
        self._nuisance, self.matrix = self._nuisance[:row_count], self.matrix[:row_count, :row_count]

    def get_submatrix(self, rows: Tensor) -> Tensor:
        return self.matrix.index_select(0, rows).index_select(1, rows)

    def compute_head_tensors(self, rows: Tensor, duals: Tensor) -> dict[str, Tensor]:
        """Return a `KernelHead`'s tensors. `duals` is (rows, 2): the dual weights of the score and the familiarity."""
        all_duals = torch.zeros(2, len(self)).index_add_(1, rows, duals.T)
        pair_duals = torch.linalg.solve_triangular(self._factor, all_duals @ self._nuisance, upper=False, left=False)
        weights, biases = all_duals @ self._features - pair_duals @ self._differences, duals.sum(0)
        return {
            "weight": weights[0],
            "bias": biases[0],
            "familiar_weight": weights[1],
            "familiar_bias": biases[1],
            "axes": self.axes,
            "landmarks": torch.cat([self._points[rows], self._pairs]),
            "landmark_weight": torch.cat([duals, -pair_duals.T, pair_duals.T]),
        }


def _compute_principal_axes(sample: Tensor) -> Tensor:
    """Return (d, k) orthonormal axes, from the Gram matrix, since `sample` has fewer rows than columns."""
    _, vectors = torch.linalg.eigh(sample @ sample.T)
    return torch.linalg.qr(sample.T @ vectors.flip(1)[:, :_AXIS_COUNT])[0]
