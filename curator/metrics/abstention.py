"""How well a confidence separates known from unknown trials, and the error rate after abstention."""

import numpy as np

from curator.metrics.detection import compute_eer
from curator.types import BONAFIDE, Bools, Floats, Ints


def compute_retention_threshold(known: Floats, retained_fraction: float) -> float:
    """Return the highest confidence that at least `retained_fraction` of the `known` confidences reach."""
    return float(np.sort(known)[int(len(known) * (1 - retained_fraction) + 1e-9)])


def compute_aupr(known: Floats, unknown: Floats) -> float:
    """Return the average precision, with `known` as the positive class."""
    from sklearn.metrics import average_precision_score  # slow to import, and `score` does not need it

    is_known = np.repeat([1, 0], [len(known), len(unknown)])
    return float(average_precision_score(is_known, np.concatenate([known, unknown])))


def compute_fpr_at_95_tpr(known: Floats, unknown: Floats) -> float:
    return float(np.mean(unknown >= compute_retention_threshold(known, 0.95)))


def compute_retained_eer(scores: Floats, labels: Ints, is_retained: Bools) -> float | None:
    """Return the EER of the retained trials, or None if they lack a class."""
    bonafide, spoof = scores[is_retained & (labels == BONAFIDE)], scores[is_retained & (labels != BONAFIDE)]
    return compute_eer(bonafide, spoof) if len(bonafide) and len(spoof) else None


def compute_risk_coverage(confidence: Floats, is_error: Bools) -> tuple[Floats, Floats]:
    """Return the fraction of trials retained and their error rate, at each distinct confidence in descending order."""
    order, counts = np.argsort(-confidence, kind="stable"), np.arange(1, len(confidence) + 1)
    is_last_of_tie = np.append(np.diff(confidence[order]) < 0, True)
    return (counts / len(order))[is_last_of_tie], (np.cumsum(is_error[order]) / counts)[is_last_of_tie]
