"""Detection of systematically wrong labels. A model fitted to them agrees with them, so EER comparisons miss it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from curator.metrics.intervals import compute_wilson_interval
from curator.metrics.validation import ValidationScores
from curator.types import BONAFIDE, Floats, Ints

_MIN_SIGNAL_Z = 2.33  # z-score that labels must reach; 1 % of random label sets do
# Heuristics. benchmarks/adoption.py measures their joint effect.
_REVERSED_Z = -1.0  # z-score below which labels count as reversed; reversing labels negates it
_MODEL_AUROC_BIAS = 0.05  # how far from 0.5 an uninformative model's AUROC may be, at any sample size
_BASE_AUROC_BIAS = 0.15  # the same for a model of the pool's labels, on the base set
_MAX_RANDOM_AUROC = 0.55  # labels below this AUROC are reported as random rather than too few,
_MIN_RANDOM_LABELS = 50  # if there are at least this many
_MAX_SCARCE_LABEL_FRACTION = 0.3  # random or reversed answers would give more spoof labels than this
_MIN_CLASS_LABELS = 10  # earlier spoof labels from which their median score is estimated
_MIN_AGREEMENT_DROP = 0.15  # by which new labels must agree less than earlier ones, since later picks are harder


class AurocEstimate(NamedTuple):
    auroc: float
    standard_error: float

    def compute_z_score(self, bias: float = 0.0) -> float:
        return (self.auroc - 0.5) / math.hypot(self.standard_error, bias)


@dataclass(frozen=True)
class LabelQualityIssue:
    kind: Literal["reversed", "random", "too few"]
    reason: str


def estimate_auroc(scores: Floats, classes: Ints, groups: Ints, weights: Floats | None = None) -> AurocEstimate | None:
    """Return the Mann-Whitney statistic, or None if a class is missing. Its variance is by group if that is larger."""
    is_scored = ~np.isnan(scores)
    is_bonafide, groups = classes[is_scored] == BONAFIDE, groups[is_scored]
    if is_bonafide.all() or not is_bonafide.any():
        return None
    weights = np.ones(len(is_bonafide)) if weights is None else weights[is_scored]
    weights = weights / weights.sum()
    tie_indices = np.unique(scores[is_scored], return_inverse=True)[1]
    mass, prior = np.bincount(tie_indices, weights), weights @ is_bonafide
    ranks = (mass.cumsum() - mass / 2)[tie_indices] - 0.5
    terms = weights * (is_bonafide - prior) * ranks / (prior * (1 - prior))
    group_variance = np.square(np.bincount(groups, terms - weights * terms.sum())).sum()
    null_variance = (weights @ weights) / (12 * prior * (1 - prior))
    return AurocEstimate(0.5 + float(terms.sum()), math.sqrt(max(group_variance, null_variance)))


def find_label_issue(
    sets: Sequence[ValidationScores],
    *,
    gold_answers: Sequence[bool] = (),
    base_auroc: AurocEstimate | None = None,
    has_scarce_spoofs: bool = False,
) -> LabelQualityIssue | None:
    """Return the first issue with the pool's labels, or None.

    Args:
        sets: The labels, with the cross-fitted scores of a model trained on them.
        gold_answers: Whether each answer to a gold item was correct.
        base_auroc: The AUROC on the base set of a model trained on the pool's labels alone.
        has_scarce_spoofs: Whether the pool has so few spoofs that even correct labels barely follow any score.
    """
    testable = [] if has_scarce_spoofs or any(map(_has_scarce_spoof_labels, sets)) else sets
    reversals = [_check_reversed(scores, gold_answers, base_auroc) for scores in testable]
    return next(filter(None, [_check_random(testable), *reversals, *map(_check_new_labels, sets)]), None)


def _has_scarce_spoof_labels(validation: ValidationScores) -> bool:
    """Such labels are evidently neither random nor reversed, though they may be too few to give a significant AUROC."""
    spoof_count = int((validation.classes != BONAFIDE).sum())
    return compute_wilson_interval(spoof_count, len(validation.classes)).high < _MAX_SCARCE_LABEL_FRACTION


def _check_reversed(
    validation: ValidationScores, gold_answers: Sequence[bool], base_auroc: AurocEstimate | None
) -> LabelQualityIssue | None:
    """Combine the labels' z-scores against independent references by Stouffer's method, since each may be weak."""
    z_scores = {}
    for name, scores in validation.baselines.items():
        new_scores = scores if validation.new_mask is None else np.where(validation.new_mask, scores, np.nan)
        if estimate := estimate_auroc(new_scores, validation.classes, validation.groups, validation.weights.get(name)):
            z_scores[f"the model '{name}'"] = estimate.compute_z_score(_MODEL_AUROC_BIAS)
    # Successive models are nearly the same, so together they count as one reference.
    z_scores = {name: z_score / len(z_scores) for name, z_score in z_scores.items()}
    reference_count = bool(z_scores) + bool(base_auroc) + bool(gold_answers)
    if base_auroc:
        z_scores["the base set"] = base_auroc.compute_z_score(_BASE_AUROC_BIAS)
    if gold_answers:
        z_scores["the gold items"] = (2 * sum(gold_answers) - len(gold_answers)) / math.sqrt(len(gold_answers))
    if not z_scores or sum(z_scores.values()) / math.sqrt(reference_count) >= _REVERSED_Z:
        return None
    names = " and ".join(name for name, z_score in z_scores.items() if z_score < 0)
    return LabelQualityIssue(
        "reversed", f"The new labels contradict {names} systematically. Are their classes swapped?"
    )


def _check_random(sets: Sequence[ValidationScores]) -> LabelQualityIssue | None:
    estimates = [(estimate, s) for s in sets if (estimate := estimate_auroc(s.candidate, s.classes, s.groups))]
    if not estimates:
        return None
    best, validation = max(estimates, key=lambda pair: pair[0].compute_z_score())
    if best.compute_z_score() >= _MIN_SIGNAL_Z:
        return None
    summary = f"AUROC {best.auroc:.2f} on {len(validation.classes):,} {validation.name}, where chance is 0.5"
    if best.auroc < _MAX_RANDOM_AUROC and len(validation.classes) >= _MIN_RANDOM_LABELS:
        return LabelQualityIssue(
            "random",
            f"So far the labels look random: a model trained on some does not predict the others ({summary}). "
            "Annotators who often err may need a few hundred answers to show otherwise.",
        )
    return LabelQualityIssue("too few", f"There are too few labels to tell them from random ones ({summary}).")


def _check_new_labels(validation: ValidationScores) -> LabelQualityIssue | None:
    """Detect a random batch that good earlier labels mask.

    Picks are hard by design, and true labels near the boundary agree with a model by chance. So a trial counts only
    if it scores beyond the median of the earlier labels of one class.
    """
    if validation.new_mask is None or validation.new_mask.all():
        return None
    scores, is_bonafide = validation.candidate, validation.classes == BONAFIDE
    spoof_scores, bonafide_scores = (
        scores[~validation.new_mask & ~np.isnan(scores) & mask] for mask in (~is_bonafide, is_bonafide)
    )
    is_high = scores > (np.median(bonafide_scores) if len(bonafide_scores) else np.inf)
    is_low = scores < (np.median(spoof_scores) if len(spoof_scores) >= _MIN_CLASS_LABELS else -np.inf)
    is_confident, agrees = is_high ^ is_low, is_high == is_bonafide
    new, earlier = agrees[is_confident & validation.new_mask], agrees[is_confident & ~validation.new_mask]
    if not len(new) or not len(earlier):
        return None
    new_rate, earlier_rate = (compute_wilson_interval(int(batch.sum()), len(batch)) for batch in (new, earlier))
    if new_rate.low > 0.5 or new_rate.high >= earlier_rate.low - _MIN_AGREEMENT_DROP:
        return None
    return LabelQualityIssue(
        "random",
        f"The new labels contradict the earlier ones: on confidently scored trials, {new.mean():.0%} of them agree "
        f"with a model trained on the other labels, against {earlier.mean():.0%} before.",
    )
