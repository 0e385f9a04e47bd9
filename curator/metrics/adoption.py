"""Whether a candidate replaces the active model: a non-inferiority test against each baseline model.

That test needs many spoofs. Where it cannot decide and waiting is the greater risk, the burden of proof is reversed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from curator.metrics.class_prior import SCARCE_PRIOR, ClassPrior
from curator.metrics.intervals import EerChange, compute_wilson_interval
from curator.metrics.label_checks import LabelQualityIssue
from curator.metrics.rejection import MAX_REJECTION_RATE
from curator.metrics.validation import EerComparison, ValidationScores, compare_with_baseline, pool_changes

_NON_INFERIORITY_MARGIN = 0.05  # by design, a candidate with this much more EER is adopted at most 5 % of the time
_Z_ONE_SIDED_95 = 1.645
_TIE_STANDARD_ERRORS = 0.5  # heuristic: an EER increase within this is treated as noise
_UNUSABLE_REJECTION_RATE = 0.2  # of bona fide recordings, if every spoof is among the rejected ones; a heuristic


@dataclass(frozen=True)
class PoolSummary:
    """What can be measured on the pool even if spoofs are scarce."""

    active_rejections: tuple[int, int]
    """The number of rejected recordings in a uniform sample, and the sample's size."""
    candidate_rejections: tuple[int, int]
    prior: ClassPrior
    detection_rate: float | None
    """The fraction of held-out spoofs that the candidate rejects, if enough are known."""
    is_refit: bool
    """Whether the active model and the candidate are both probes."""


@dataclass(frozen=True)
class AdoptionDecision:
    adopted: bool
    reason: str
    comparisons: list[EerComparison]
    """With the active model, one per validation set."""
    changes: dict[str, EerChange]
    """By baseline name, pooled over the validation sets."""
    label_issue: LabelQualityIssue | None = None


def decide_adoption(
    sets: Sequence[ValidationScores],
    baselines: Sequence[str],
    *,
    label_issue: LabelQualityIssue | None = None,
    base_tolerance: float = 0.0,
    pool: PoolSummary | None = None,
) -> AdoptionDecision:
    """Decide whether to adopt the candidate.

    Args:
        sets: The validation sets. A set of base data can reject the candidate, but cannot support it.
        baselines: The names of the models to compare with, the active model first.
        label_issue: Rejects the candidate, unless it is significantly better on dev.
        base_tolerance: The EER increase allowed on base data, which a baseline may have trained on.
        pool: Measurements that may reverse the burden of proof.
    """
    if not baselines:
        unpaired = [result[0] for scores in sets if (result := compare_with_baseline(scores, None))]
        return AdoptionDecision(True, "It is the first model.", unpaired, {})
    comparisons, changes, rejections, is_better_on_dev, active = {}, {}, [], True, baselines[0]
    presumption = _find_presumption(active, pool, label_issue) if pool else None
    for name in baselines:
        results = list(filter(None, (compare_with_baseline(s, name, base_tolerance=base_tolerance) for s in sets)))
        comparisons[name] = [comparison for comparison, _ in results]
        dev_changes = [change for comparison, change in results if comparison.role == "dev"]
        if dev_changes and pool_changes(dev_changes).interval.high < 0:
            # Annotators share their errors, so a model that has learned those errors fits their labels better.
            results = [result for result in results if not (result[0].noisy and result[1].estimate > 0)]
        else:
            is_better_on_dev = False
        if non_base_changes := [change for comparison, change in results if comparison.role != "base"]:
            changes[name] = pool_changes(non_base_changes)
        if presumption:
            # Base data guards what the imported model could do, not what an earlier probe happened to do on it.
            relevant = [result for result in results if result[0].role != "base" or name == baselines[-1]]
            rejections.append(_find_proof_of_regression(name, relevant))
        elif name in changes or name == active:
            rejections.append(_find_rejection_reason(name, [result[0] for result in results], changes.get(name)))
    if is_better_on_dev and label_issue and label_issue.kind == "reversed":
        label_issue = None  # dev agrees with the labels, so the references that contradict them are wrong
    if label_issue and not (is_better_on_dev or presumption):
        rejections.insert(0, label_issue.reason)
    if pool and pool.detection_rate is not None and pool.detection_rate <= MAX_REJECTION_RATE:
        rejections.append(f"It accepts {1 - pool.detection_rate:.0%} of the known spoofs, when they are held out.")
    rejection = next(filter(None, rejections), None)
    comparison = f"Against '{active}', {changes[active].format_interval()}." if active in changes else ""
    reason = rejection or f"{presumption or ''} {comparison}".strip()
    return AdoptionDecision(rejection is None, reason, comparisons[active], changes, label_issue)


def _find_presumption(active: str, pool: PoolSummary, label_issue: LabelQualityIssue | None) -> str | None:
    """Return why the candidate is adopted unless it is shown to be worse, or None if it must be shown to be as good."""
    (rejected, total), (candidate_rejected, candidate_total) = pool.active_rejections, pool.candidate_rejections
    # If spoofs are certainly scarce, the fit rests on the unlabelled pool and the train sets, not on doubtful labels.
    if not total or (label_issue and pool.prior.max_spoof_fraction >= SCARCE_PRIOR):
        return None
    prior = pool.prior.max_spoof_fraction
    limit = prior + (1 - prior) * _UNUSABLE_REJECTION_RATE
    if compute_wilson_interval(rejected, total).low > limit and candidate_rejected < limit * candidate_total:
        return (
            f"'{active}' rejects {rejected / total:.0%} of the pool's recordings, and so much of its bona fide speech. "
            f"This model rejects {candidate_rejected / candidate_total:.0%}."
        )
    if pool.is_refit and not label_issue and pool.prior.spoof_fraction < SCARCE_PRIOR:
        return f"Spoofs are too scarce to measure a small change, and it refits '{active}' on the current labels."
    return None


def _describe_regression(baseline: str, comparison: EerComparison) -> str:
    eers = f"EER {comparison.after:.1%} against {comparison.before:.1%}"
    return f"It is worse than '{baseline}' on {comparison.set}: {eers}."


def _find_proof_of_regression(baseline: str, results: Sequence[tuple[EerComparison, EerChange]]) -> str | None:
    """A search labels the spoofs that the baseline scores lowest, so pool labels favour it and get a margin."""
    for comparison, change in results:
        if comparison.role == "pool":
            is_worse = change.interval.low > _NON_INFERIORITY_MARGIN / 2
        else:
            is_worse = comparison.worse or (comparison.role == "dev" and change.estimate > _NON_INFERIORITY_MARGIN / 2)
        if is_worse:
            return _describe_regression(baseline, comparison)
    return None


def _find_rejection_reason(baseline: str, comparisons: Sequence[EerComparison], change: EerChange | None) -> str | None:
    if worse := next((comparison for comparison in comparisons if comparison.worse), None):
        return _describe_regression(baseline, worse)
    if change is None:
        return (
            f"Nothing compares it with '{baseline}' on the new audio. Label more trials of both classes, "
            "or add a dev set that both models can score."
        )
    if change.estimate > _TIE_STANDARD_ERRORS * change.standard_error:
        return f"It measures worse than '{baseline}': {change.format_interval()}."
    if change.estimate + _Z_ONE_SIDED_95 * change.standard_error > _NON_INFERIORITY_MARGIN * change.attenuation:
        return f"There is too little evidence that it is as good as '{baseline}': {change.format_interval()}."
    return None
