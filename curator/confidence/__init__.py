"""Confidence estimators: functions from a model's outputs to one number per trial. Higher is more confident."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from curator.errors import CuratorError
from curator.registry import Registry
from curator.types import Floats, Ints, RowArray, Scores

_MAX_BLOCK_VALUES = 4_000_000  # memory limit: array elements read at once


@dataclass(frozen=True)
class TrainingScores:
    """The same model's outputs on its training data."""

    scores: Scores
    classes: Ints
    attacks: Ints
    """A finer grouping than the class: bona fide, and each attack where the protocol names them."""


TrainingScorer = Callable[[], TrainingScores]
"""Scores the training data, so only the estimators that need it call it."""
Estimator = Callable[[Scores, TrainingScorer], Floats]

ESTIMATORS: Registry[Estimator] = Registry(
    "estimator",
    "curator.estimators",
    {
        "max-prob": "curator.confidence.logits:estimate_max_probability",
        "energy": "curator.confidence.logits:estimate_energy",
        "mahalanobis": "curator.confidence.mahalanobis:estimate_mahalanobis",
        "novelty": "curator.confidence.novelty:estimate_novelty",
        "branch": "curator.confidence.learned:get_branch_output",
        "supervised": "curator.confidence.learned:get_supervised_output",
    },
)


def estimate_confidence(name: str, scores: Scores, score_training_data: TrainingScorer) -> Floats:
    confidence = np.asarray(ESTIMATORS[name](scores, score_training_data), np.float64)
    if confidence.shape != (len(scores),) or not np.isfinite(confidence).all():
        raise CuratorError(f"The estimator '{name}' did not return {len(scores):,} finite numbers, one per trial.")
    return confidence


def iter_row_blocks(rows: RowArray) -> Iterator[Floats]:
    step = max(1, _MAX_BLOCK_VALUES // max(1, rows.shape[1]))
    return (rows[start : start + step] for start in range(0, len(rows), step))
