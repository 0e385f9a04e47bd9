"""Similarity of clips: the cosine of their features after partial whitening.

Speaker and channel dominate the features' variance, and would determine a plain cosine. Whitening gives weight to rare
directions, such as a generator's artefacts (Jégou and Chum, ECCV 2012).
"""

from collections.abc import Sequence

import numpy as np
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from curator.metrics.scaling import compute_damped_std
from curator.types import Floats

_DAMPED_AXIS_COUNT = 128  # Principal axes that are whitened. Resource limit.
_MIN_VARIANCE_FLOOR = 0.0025  # An axis with a smaller fraction of the variance is hardly damped. Heuristic.
_RELATIVE_VARIANCE_FLOOR = 4  # That floor in multiples of the mean fraction, which applies to few features. Heuristic.
_MAX_Z_SCORE = 5.0  # Standardised features are clipped here, to limit outliers. Heuristic.

FeatureGroups = Sequence[Floats]
"""Several feature matrices of the same clips, each (clips, width). All groups have equal weight."""


class SimilaritySpace:
    """The standardisation and whitening transform, fitted on `sample`."""

    def __init__(self, sample: FeatureGroups) -> None:
        self._means = [group.mean(0) for group in sample]
        self._stds = [compute_damped_std(group) for group in sample]
        points = self._standardise_features(sample)
        _, singular_values, self._axes = randomized_svd(points, _DAMPED_AXIS_COUNT, n_iter=2, random_state=0)
        variance_fractions = singular_values**2 / len(points)
        floor = max(_MIN_VARIANCE_FLOOR, _RELATIVE_VARIANCE_FLOOR / points.shape[1])
        self._damping = 1 - np.sqrt(floor / (variance_fractions + floor))

    def _standardise_features(self, groups: FeatureGroups) -> Floats:
        scaled = [
            ((group - mean) / std).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE) / len(mean) ** 0.5
            for group, mean, std in zip(groups, self._means, self._stds, strict=True)
        ]
        return normalize(np.concatenate(scaled, axis=1, dtype=np.float32), copy=False)

    def project_features(self, groups: FeatureGroups) -> Floats:
        """Return unit vectors, so that a dot product is a similarity from -1 to 1."""
        points = self._standardise_features(groups)
        return normalize(points - (points @ self._axes.T * self._damping) @ self._axes, copy=False)
