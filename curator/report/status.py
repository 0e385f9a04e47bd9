"""`status`: the workspace's progress and the recommended next step. This module loads no model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean

from curator.annotation.team import AnnotatorProgress, read_team_progress
from curator.context import Context
from curator.evaluation.summary import EvaluationSummary, read_current_evaluation
from curator.labels.state import DOUBTFUL, FREED, LABELLED, PENDING, UNUSABLE, LabelState, read_label_state
from curator.learners.gain import LabellingGain, measure_gain, read_comparisons
from curator.lineage.adoption_status import AdoptionStatus, describe_active_model, read_adoption_statuses
from curator.lineage.withdrawn_labels import count_withdrawn_labels
from curator.metrics.intervals import Interval, compute_wilson_interval
from curator.metrics.validation import EerComparison
from curator.progress import format_count
from curator.report.next_step import suggest_next_step
from curator.store import catalog, lineage
from curator.store.catalog import SetInfo
from curator.store.lineage import ModelRecord
from curator.types import CLASS_NAMES, QueueItem, Round


@dataclass(frozen=True)
class AuditResult:
    """The error of the round's model at its threshold, on a random sample of the pool that was unlabelled then."""

    labelled: int
    error: float
    interval: Interval
    by_ear: bool
    """Whether some labels come from annotators, whose mistakes are then included in `error`."""


@dataclass(frozen=True)
class RoundProgress:
    round: int
    state: str
    model: str
    strategy: str
    items: int
    """The sum of the next five fields."""
    labelled: int
    pending: int
    doubtful: int
    unusable: int
    freed: int
    unsent: int
    audit: AuditResult | None
    agreement: float | None
    """The fraction of vote pairs on the same trial that agree."""
    retrained: str | None
    """The last model trained before a later round had answers."""
    adopted: bool | None
    """Whether that model passed validation, or was activated regardless."""
    adoption: AdoptionStatus | None
    comparison: EerComparison | None
    """The comparison of that model with its parent."""
    withdrawn_labels: int
    """The number of that model's training labels that have since been withdrawn."""


@dataclass(frozen=True)
class WorkspaceStatus:
    workspace: Path
    sets: list[SetInfo]
    model: str | None
    rounds: list[RoundProgress]
    labels: dict[str, int]
    spoofed_calls: int
    """The number of calls labelled spoof as a whole in which no segment is labelled spoof yet."""
    agreement: float | None
    annotators: list[AnnotatorProgress]
    votes_left: int
    seconds_left: float | None
    """Estimated from the rate of the most recently active annotators."""
    evaluation: EvaluationSummary | None
    """What `evaluate` or the report last computed, if the active model, the labels and the sets are unchanged."""
    gain: LabellingGain
    still_paying: bool | None
    """Whether recent labels improved the model; None until that can be measured."""
    warnings: list[str]
    """Reasons to distrust or replace the active model."""
    next: str


def _compute_audit(state: LabelState, items: Sequence[QueueItem], thresholds: dict[str, float]) -> AuditResult | None:
    audit_items = [item for item in items if item.kind == "audit" and item.model in thresholds]
    if not (labelled := [(item, label) for item in audit_items if (label := state.get_label(item.content_key))]):
        return None
    error_count = sum(CLASS_NAMES[item.score > thresholds[item.model]] != label for item, label in labelled)
    is_trusted = all(state.consensus[item.content_key].is_trusted for item, _ in labelled)
    interval = compute_wilson_interval(error_count, len(labelled))
    return AuditResult(len(labelled), error_count / len(labelled), interval, by_ear=not is_trusted)


def _compute_agreement(label_state: LabelState, items: Sequence[QueueItem]) -> float | None:
    agreements = []
    for item in items:
        verdicts = [vote.verdict for vote in label_state.get_votes(item.content_key) if vote.verdict in CLASS_NAMES]
        agreements += [first == second for first, second in combinations(verdicts, 2)]
    return fmean(agreements) if agreements else None


def _compute_round_progress(
    label_state: LabelState,
    round_: Round,
    records: Sequence[ModelRecord],
    adoptions: Mapping[str, AdoptionStatus],
    withdrawn_counts: Mapping[str, int],
) -> RoundProgress:
    items = [item for item in label_state.items if item.round == round_.number]
    statuses = list(map(label_state.get_status, items))
    counts = Counter(statuses)
    thresholds = {record.name: record.threshold for record in records}
    retrained = next((record for record in reversed(records) if record.details.get("round") == round_.number), None)
    comparisons = read_comparisons(retrained) if retrained else []
    return RoundProgress(
        round=round_.number,
        state="answered" if round_.is_open and not counts[PENDING] else round_.state,
        model=round_.model,
        strategy="second opinions" if round_.settings["mode"] == "second-opinion" else round_.settings["strategy"],
        items=len(items),
        unsent=sum(status == PENDING and not item.sent for item, status in zip(items, statuses, strict=True)),
        audit=_compute_audit(label_state, items, thresholds),
        agreement=_compute_agreement(label_state, items),
        retrained=retrained.name if retrained else None,
        adopted=adoptions[retrained.name] != "not adopted" if retrained else None,
        adoption=adoptions[retrained.name] if retrained else None,
        withdrawn_labels=withdrawn_counts.get(retrained.name, 0) if retrained else 0,
        comparison=next((comparison for comparison in comparisons if comparison.role != "base"), None),
        **{name: counts[name] for name in (LABELLED, PENDING, DOUBTFUL, UNUSABLE, FREED)},
    )


def _describe_withdrawn_labels(ancestry: Sequence[ModelRecord], withdrawn_counts: Mapping[str, int]) -> list[str]:
    """Return a warning if the first of `ancestry` was trained on withdrawn labels."""
    if not ancestry or not (count := withdrawn_counts.get(ancestry[0].name)):
        return []
    names = [record.name for record in ancestry if not (record.is_removed or record.name in withdrawn_counts)]
    remedy = f"`curator model use {names[0]}` returns to a model without them." if names else "Train it again."
    return [f"The active model '{ancestry[0].name}' was trained on {format_count(count, 'withdrawn label')}. {remedy}"]


def read_status(context: Context) -> WorkspaceStatus:
    with context.db.read() as tx:
        sets, label_state = catalog.list_sets(tx), read_label_state(context, tx)
        active_name, records = lineage.get_active_name(tx), lineage.list_models(tx)
        adoptions, withdrawn_counts = read_adoption_statuses(tx), count_withdrawn_labels(tx, label_state)
        ancestry = lineage.get_ancestry(tx, active_name) if active_name else []
        withdrawal_warnings = _describe_withdrawn_labels(ancestry, withdrawn_counts)
        warnings = withdrawal_warnings + describe_active_model(tx, withdrawn_counts)
    counts = Counter(label.outcome for label in label_state.consensus.values())
    gain, team = measure_gain(context, withdrawn_counts), read_team_progress(context, label_state)
    return WorkspaceStatus(
        workspace=context.root,
        sets=sets,
        model=active_name,
        rounds=[
            _compute_round_progress(label_state, round_, records, adoptions, withdrawn_counts)
            for round_ in label_state.rounds.values()
        ],
        labels={name: counts[name] for name in (*CLASS_NAMES, DOUBTFUL, UNUSABLE)},
        spoofed_calls=len(label_state.bags),
        agreement=label_state.compute_agreement(),
        annotators=team.annotators,
        votes_left=team.votes_left,
        seconds_left=team.seconds_left,
        evaluation=read_current_evaluation(context),
        gain=gain,
        still_paying=gain.still_paying,
        warnings=warnings,
        next=suggest_next_step(context, sets, records, label_state, team, gain, "".join(withdrawal_warnings)),
    )
