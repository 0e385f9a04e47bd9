"""Minus the smallest squared Mahalanobis distance from an embedding to a training class (Lee et al., 2018)."""

import numpy as np
from sklearn.covariance import oas

from curator.confidence import TrainingScorer, iter_row_blocks
from curator.errors import CuratorError
from curator.types import Floats, Scores

_MIN_GROUP_SIZE = 5  # heuristic: if an attack has fewer trials, group by class instead
_MIN_SAMPLES_PER_DIMENSION = 3  # heuristic: below this a group's covariance is mostly noise, so the groups share one


def _fit_whitening(residuals: Floats) -> Floats:
    """Return a whitening matrix. Shrinkage towards a scaled identity keeps it finite for few samples, at any scale."""
    eigenvalues, eigenvectors = np.linalg.eigh(oas(residuals, assume_centered=True)[0])
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues.mean() or 1.0))


def estimate_mahalanobis(scores: Scores, score_training_data: TrainingScorer) -> Floats:
    """The groups are bona fide and each attack, as on the poster, or the two classes if an attack has few trials."""
    if not scores.embeddings.shape[1]:
        raise CuratorError("Mahalanobis distance needs embeddings, and this model returns none. Use max-prob.")
    training = score_training_data()
    groups = training.attacks if np.bincount(training.attacks).min() >= _MIN_GROUP_SIZE else training.classes
    embeddings = training.scores.embeddings[:].astype(np.float64)
    members = [embeddings[groups == group] for group in np.unique(groups)]
    means = [rows.mean(0) for rows in members]
    residuals = [rows - mean for rows, mean in zip(members, means, strict=True)]
    is_tied = min(map(len, members)) < _MIN_SAMPLES_PER_DIMENSION * embeddings.shape[1]
    whitenings = [_fit_whitening(np.concatenate(residuals))] if is_tied else list(map(_fit_whitening, residuals))
    indices = [0] * len(means) if is_tied else range(len(means))
    centers = [(index, (mean - means[0]) @ whitenings[index]) for index, mean in zip(indices, means, strict=True)]

    def compute_min_distances(block: Floats) -> Floats:
        whitened = [(block - means[0]) @ whitening for whitening in whitenings]
        return np.min([np.square(whitened[index] - center).sum(1) for index, center in centers], axis=0)

    return -np.concatenate([compute_min_distances(block) for block in iter_row_blocks(scores.embeddings)])
