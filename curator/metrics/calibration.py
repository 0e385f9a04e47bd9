"""Calibration of scores into log-likelihood ratios, which actDCF and Cllr assume."""

from dataclasses import dataclass

import numpy as np

from curator.metrics.detection import validate_scores
from curator.types import Floats


@dataclass(frozen=True)
class Calibration:
    scale: float
    offset: float

    def __call__(self, scores: Floats) -> Floats:
        return self.scale * scores + self.offset


def fit_calibration(bonafide: Floats, spoof: Floats) -> Calibration:
    """Fit a logistic regression at a prior of 0.5. Platt's soft targets keep it finite if the classes are separable."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and `score` and `select` do not need it

    validate_scores(bonafide, spoof)
    scores, counts = np.concatenate([bonafide, spoof]).astype(np.float64), [len(bonafide), len(spoof)]
    targets = np.repeat([(counts[0] + 1) / (counts[0] + 2), 1 / (counts[1] + 2)], counts)
    weights = np.repeat([len(scores) / count for count in counts], counts)
    mean, std = scores.mean(), scores.std() or 1.0
    regression = LogisticRegression(C=1e6).fit(
        np.tile((scores - mean) / std, 2)[:, None],
        np.repeat([1, 0], len(scores)),
        sample_weight=np.concatenate([weights * targets, weights * (1 - targets)]),
    )
    scale = max(float(regression.coef_[0, 0]), 1e-6) / std  # a negative slope would silently reverse the model
    return Calibration(float(scale), float(regression.intercept_[0] - scale * mean))
