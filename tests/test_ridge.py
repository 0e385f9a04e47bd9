import numpy as np
import pytest
from sklearn.linear_model import Ridge

from curator.ridge import KernelRidge, fit_linear_ridge


@pytest.mark.parametrize("width", [5, 80])
def test_linear_ridge_matches_scikit_learn(width):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(3, 1, (30, width)), rng.normal(2, 1, 30)
    np.testing.assert_allclose(fit_linear_ridge(features, targets, 0.7), Ridge(0.7).fit(features, targets).coef_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_leave_one_out_predictions_match_refitting(dtype):
    rng = np.random.default_rng(0)
    features, targets, noise = (rng.uniform(0.1, 1, shape).astype(dtype) for shape in ((12, 4), 12, 12))
    kernel = features @ features.T
    predictions = KernelRidge(kernel, noise).predict_leave_one_out(targets)
    expected = [
        kernel[row, mask] @ np.linalg.solve(kernel[mask][:, mask] + np.diag(noise[mask]), targets[mask])
        for row, mask in enumerate(~np.eye(12, dtype=bool))
    ]
    assert predictions.dtype == dtype
    np.testing.assert_allclose(predictions, expected, atol=1e-4)


def test_held_out_group_predictions_equal_refits_without_each_group():
    rng = np.random.default_rng(0)
    points, targets, noise, groups = rng.random((30, 4)), rng.random(30), 0.1 + rng.random(30), rng.integers(9, size=30)
    kernel = points @ points.T
    predictions = KernelRidge(kernel, noise, groups).predict_leave_one_out(targets)
    for group in set(groups):
        rest = groups != group
        weights = KernelRidge(kernel[np.ix_(rest, rest)], noise[rest]).solve(targets[rest])
        np.testing.assert_allclose(predictions[~rest], kernel[np.ix_(~rest, rest)] @ weights)
