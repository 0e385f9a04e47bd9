"""Minus the distance of a trial's hidden activations from the training data's. It needs no unknown data.

The last embedding encodes little but the decision, so in it unknown bona fide speech overlaps known spoofs. Hidden
layers still encode the speaker, channel and level. They are standardized, the few directions in which the training
data has high variance are damped (a heavily shrunk Mahalanobis whitening), and the residual is averaged in absolute
value, so that no single feature dominates.
"""

import numpy as np

from curator.confidence import TrainingScorer, iter_row_blocks
from curator.errors import CuratorError
from curator.metrics.scaling import compute_damped_std
from curator.types import Floats, Scores

_DAMPED_VARIANCE_FRACTION = 0.01  # heuristic: a direction with this fraction of the total variance has it halved
_MAX_FIT_ROWS = 2000  # time limit: training trials in the SVD
_MAX_DIRECTIONS = 100  # time limit: principal directions that are damped


def estimate_novelty(scores: Scores, score_training_data: TrainingScorer) -> Floats:
    if not scores.embeddings.shape[1]:
        raise CuratorError("The novelty estimator needs embeddings, and this model returns none. Use max-prob.")
    reference = score_training_data().scores.richest[:_MAX_FIT_ROWS]
    mean, std = reference.mean(0), compute_damped_std(reference)
    _, singular_values, directions = np.linalg.svd((reference - mean) / std, full_matrices=False)
    variances, directions = singular_values[:_MAX_DIRECTIONS] ** 2 / len(reference), directions[:_MAX_DIRECTIONS]
    damping = 1 - (1 + variances / (_DAMPED_VARIANCE_FRACTION * reference.shape[1])) ** -0.5
    blocks = ((block - mean) / std for block in iter_row_blocks(scores.richest))
    return -np.concatenate([np.abs(block - (block @ directions.T * damping) @ directions).mean(1) for block in blocks])
