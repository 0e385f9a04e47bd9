"""The append-only annotation history, and consensus probabilities pinned by a migration."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Column, bindparam, delete, func, insert, select, update

from curator.store.catalog import REMOVED, build_role_condition
from curator.store.database import Transaction, iter_chunks
from curator.store.schema import annotations, items, pinned_consensus, trials
from curator.types import Annotation

_ANNOTATION_COLUMNS = [annotations.c[field.name] for field in fields(Annotation) if field.name in annotations.c]


def read_history(tx: Transaction) -> list[Annotation]:
    """Return all annotations in insertion order."""
    query = select(trials.c.name, *_ANNOTATION_COLUMNS).join_from(annotations, trials).order_by(annotations.c.id)
    return [
        Annotation(trial, annotator, verdict, said_at, tuple(map(tuple, regions)), *other_fields)
        for trial, annotator, verdict, said_at, regions, *other_fields in tx.execute(query)
    ]


def append_annotations(tx: Transaction, new_annotations: Sequence[Annotation]) -> None:
    rows = [{column.key: getattr(new, column.key) for column in _ANNOTATION_COLUMNS} for new in new_annotations]
    if rows:
        tx.execute(insert(annotations).values(recorded_at=datetime.now(UTC)), rows)


def count_annotations(tx: Transaction) -> int:
    return tx.scalar(select(func.count()).select_from(annotations)) or 0


def _select_from_removed_sets(tx: Transaction, column: Column[Any]) -> Sequence[Any]:
    query = select(column).join_from(annotations, trials).where(build_role_condition([REMOVED]))
    return tx.scalars(query.distinct()).all()


def get_removed_content_keys(tx: Transaction) -> set[str]:
    """Return the content keys whose annotations are inactive: their set was removed and no pool has that audio."""
    return set(_select_from_removed_sets(tx, annotations.c.content_key))


def get_removed_trial_ids(tx: Transaction) -> list[int]:
    """Return the ids of the annotated trials of removed sets."""
    return list(_select_from_removed_sets(tx, annotations.c.trial_id))


def reassign_trials(tx: Transaction, new_id_by_old: Mapping[int, int]) -> None:
    """Point annotations and queue items at other trials with the same audio. No other column changes."""
    rows = [{"old_id": old_id, "trial_id": new_id} for old_id, new_id in new_id_by_old.items()]
    for table in (annotations, items) if rows else ():
        tx.execute(update(table).where(table.c.trial_id == bindparam("old_id")), rows)


def read_pinned_consensus(tx: Transaction) -> dict[str, float]:
    """Return the pinned probability of bona fide by content key."""
    return {row.content: row.bonafide_probability for row in tx.execute(select(pinned_consensus))}


def unpin_consensus(tx: Transaction, content_keys: Iterable[str]) -> None:
    for chunk in iter_chunks(content_keys):
        tx.execute(delete(pinned_consensus).where(pinned_consensus.c.content.in_(chunk)))
