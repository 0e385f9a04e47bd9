"""Estimators that use only the logits."""

import numpy as np

from curator.confidence import TrainingScorer
from curator.errors import CuratorError
from curator.types import Floats, Scores


def estimate_max_probability(scores: Scores, score_training_data: TrainingScorer) -> Floats:
    """Return the distance from the threshold, which ranks like the top softmax probability (Hendrycks & Gimpel, 2017).

    At a threshold of zero it is the log-odds, |l1 - l0|. The probability itself rounds to 1 for most trials.
    """
    return np.abs(scores.margins)


def estimate_energy(scores: Scores, score_training_data: TrainingScorer) -> Floats:
    """Return the negative energy, +logsumexp(logits) (Liu et al., 2020)."""
    if scores.output == "score":  # a scalar score has no logits, so split its margin into two
        return np.logaddexp(-scores.margins / 2, scores.margins / 2)
    confidence = np.logaddexp(*scores.logits.astype(np.float64).T)
    is_normalized = len(scores) > 1 and np.abs(confidence).max() < 1e-4
    if is_normalized or scores.output in ("log-probabilities", "probabilities"):
        raise CuratorError(
            "Energy needs raw logits. This model's outputs are probabilities or log-probabilities, "
            "whose energy is 0 for every trial. Use the max-prob estimator."
        )
    return confidence
