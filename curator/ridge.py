"""Ridge regression, solved in its dual form by Cholesky factorisation. Results have the precision of the inputs."""

from functools import cached_property

import numpy as np
import scipy  # its submodules load on first use, and `score` needs none

from curator.types import Floats, Ints


class KernelRidge:
    """Kernel ridge regression on an (n, n) `kernel`, factorised once for any number of target vectors.

    `noise` is the penalty: one variance for all rows, or one for each. The fit is the mean of a Gaussian process.
    """

    def __init__(self, kernel: Floats, noise: Floats | float, groups: Ints | None = None) -> None:
        """`groups` numbers the rows that are held out together, such as a recording's. By default each is alone."""
        system = kernel.copy()
        system[np.diag_indices(len(system))] += noise
        # The matrix is symmetric, and LAPACK factorises its column-major transpose without a copy.
        self._factor = scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)
        self._groups = np.arange(len(kernel)) if groups is None else groups

    def solve(self, targets: Floats) -> Floats:
        """Return the dual weights. Predictions are `kernel @ weights`."""
        return scipy.linalg.cho_solve((self._factor, True), targets.astype(self._factor.dtype), check_finite=False)

    def predict_leave_one_out(self, targets: Floats) -> Floats:
        """Return each row's prediction from a fit to the other groups, without refitting.

        A group's residuals are its dual weights times the inverse of its block of the inverse system. This is the block
        form of Rasmussen & Williams, 2006, section 5.4.2.
        """
        weights, predictions = self.solve(targets), targets.astype(self._factor.dtype)
        for rows, inverse_blocks in self._inverse_blocks:
            predictions[rows] -= np.einsum("gij,gj->gi", inverse_blocks, weights[rows])
        return predictions

    @cached_property
    def _inverse_blocks(self) -> list[tuple[Ints, Floats]]:
        """For each group size: the (groups, size) rows, and the (groups, size, size) inverted blocks."""
        columns = scipy.linalg.get_lapack_funcs("trtri", [self._factor])(self._factor, lower=True)[0].T
        order = np.argsort(self._groups, kind="stable")
        _, starts, sizes = np.unique(self._groups[order], return_index=True, return_counts=True)
        batches = (order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes))
        return [(rows, np.linalg.inv(columns[rows] @ columns[rows].transpose(0, 2, 1))) for rows in batches]


def fit_linear_ridge(features: Floats, targets: Floats, penalty: float) -> Floats:
    """Return the (d,) weights for (n, d) `features`, with an intercept that is neither penalised nor returned."""
    centred = features - features.mean(0)
    return KernelRidge(centred @ centred.T, penalty).solve(targets - targets.mean()) @ centred
