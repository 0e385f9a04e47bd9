"""Idempotent recording and withdrawal of annotations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from curator.context import Context
from curator.errors import CuratorError
from curator.labels.state import LabelState, read_label_state
from curator.manifests.row_counts import RowCounts
from curator.progress import format_count, log_info
from curator.store import annotations
from curator.store.database import Transaction
from curator.trials.resolver import NameResolver, load_resolver
from curator.types import SKIPPED, VERDICTS, WITHDRAWN, Annotation, StudioSnapshot, format_studio_user

_AnnotationTarget = tuple[int, str, int | None]
"""(trial id, content key, round)"""


@dataclass
class AnnotationCounts:
    new: int = 0
    changed: int = 0
    withdrawn: int = 0
    skipped: int = 0
    """New skips, and annotations without a valid verdict."""
    unchanged: int = 0


def save_annotations(tx: Transaction, state: LabelState, new_annotations: Sequence[Annotation]) -> None:
    """Append `new_annotations`, and delete the pinned probabilities that they invalidate."""
    annotations.append_annotations(tx, new_annotations)
    annotations.unpin_consensus(tx, state.find_stale_pins(new_annotations))


def record_snapshot(context: Context, snapshot: StudioSnapshot) -> AnnotationCounts:
    """Apply a snapshot from the server in a new transaction."""
    with context.db.write() as tx:
        return apply_snapshot(context, tx, read_label_state(context, tx), snapshot)


def apply_snapshot(
    context: Context,
    tx: Transaction,
    state: LabelState,
    snapshot: StudioSnapshot,
    *,
    source: str = "",
    trusted: bool = False,
    row_counts: RowCounts | None = None,
) -> AnnotationCounts:
    """Record what is new, edited or deleted in `snapshot`. `source` is the path, if the snapshot is an export."""
    targets: dict[str, _AnnotationTarget] = {
        item.token: (item.trial_id, item.content_key, item.round) for item in state.items
    }
    names = {annotation.trial for annotation in snapshot.annotations} - targets.keys()
    if source and names:  # a project that the user created, whose clip ids are trial ids
        targets |= _resolve_targets(load_resolver(context, tx, names, roles=["pool"]), state, names)
    resolved = [
        replace(annotation, trial_id=target[0], content_key=target[1], round=target[2], source=source, trusted=trusted)
        for annotation in snapshot.annotations
        if (target := targets.get(annotation.trial))
    ]
    for annotation in snapshot.annotations:
        if row_counts and annotation.trial not in targets and annotation.verdict != SKIPPED:
            row_counts.exclude_row(0, "with no pool trial", was_used=True)
    if unresolved := sorted(names - targets.keys()):
        if source and not resolved:
            raise CuratorError(
                f"{source}: none of its clips (such as '{unresolved[0]}') is a pool trial of this workspace."
            )
        log_info(
            f"Skipped {format_count(len(unresolved), 'task')} whose clip id does not match exactly one trial, "
            f"such as '{unresolved[0]}'."
        )
    return _append_changes(tx, state, resolved + _find_deleted_annotations(state, snapshot))


def undo_snapshot(tx: Transaction, state: LabelState, snapshot: StudioSnapshot, source: str) -> AnnotationCounts:
    """Withdraw the annotations that an export recorded, but not those pulled from the server."""
    stored = (state.latest.get(origin) for origin in {annotation.origin for annotation in snapshot.annotations})
    imported = [old for old in stored if old and old.source and old.verdict != WITHDRAWN]
    return withdraw_annotations(tx, state, imported, source)


def withdraw_annotations(
    tx: Transaction, state: LabelState, targets: Sequence[Annotation], source: str
) -> AnnotationCounts:
    now = datetime.now(UTC)
    withdrawals = [replace(old, verdict=WITHDRAWN, regions=(), said_at=now, source=source) for old in targets]
    save_annotations(tx, state, withdrawals)
    return AnnotationCounts(withdrawn=len({(old.bag or old.content_key, old.annotator) for old in targets}))


def _resolve_targets(resolver: NameResolver, state: LabelState, names: set[str]) -> dict[str, _AnnotationTarget]:
    targets, latest_round = {}, {item.content_key: item.round for item in state.items}
    for name in names:
        try:
            (trial,) = resolver.resolve(name)
        except (CuratorError, ValueError):
            continue
        if trial.content_key:
            targets[name] = trial.id, trial.content_key, latest_round.get(trial.content_key)
    return targets


def _find_deleted_annotations(state: LabelState, snapshot: StudioSnapshot) -> list[Annotation]:
    """Return withdrawals for annotations missing from an existing task. Deleting a task or project withdraws none."""
    origins = {annotation.origin for annotation in snapshot.annotations}
    return [
        replace(old, verdict=WITHDRAWN, regions=(), said_at=snapshot.tasks[old.task], source="")
        for old in state.latest.values()
        if old.origin not in origins
        and old.verdict != WITHDRAWN
        and snapshot.tasks.get(old.task, old.said_at) > old.said_at
    ]


def _append_changes(tx: Transaction, state: LabelState, incoming: Iterable[Annotation]) -> AnnotationCounts:
    counts, changes = AnnotationCounts(), []
    for new in incoming:
        old = state.latest.get(new.origin)
        if old is None:
            counts.new += new.verdict in VERDICTS
            counts.skipped += new.verdict == SKIPPED
        elif not _is_superseding(new, old):
            counts.unchanged += 1
            continue
        else:
            counts.withdrawn += new.verdict == WITHDRAWN
            counts.changed += new.verdict != WITHDRAWN
        changes.append(new)
    save_annotations(tx, state, changes)
    return counts


def _is_superseding(new: Annotation, old: Annotation) -> bool:
    """An older export never overrides a newer pull. At equal timestamps, `new` must add metadata."""
    if old.verdict == WITHDRAWN and old.source:  # withdrawn by `label --undo`, not deleted on the server
        return True
    if new.said_at == old.said_at:
        anonymous_prefix = format_studio_user("")
        adds_name = old.annotator.startswith(anonymous_prefix) and not new.annotator.startswith(anonymous_prefix)
        return old.verdict != WITHDRAWN and (adds_name or new.trusted > old.trusted or bool(new.task and not old.task))
    is_renamed = bool(new.task) and new.annotator != old.annotator
    return new.said_at > old.said_at and (
        is_renamed or (new.verdict, new.regions, new.trusted) != (old.verdict, old.regions, old.trusted)
    )
