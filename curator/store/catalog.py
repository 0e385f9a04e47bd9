"""Sets and their trials."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, bindparam, func, insert, or_, select, update

from curator.errors import AudioError, CuratorError
from curator.store.database import Transaction, iter_chunks
from curator.store.schema import sets, trials
from curator.types import Role, Span, Trial, get_file_stem

REMOVED = "removed"
"""The role of a removed set. Its rows stay, hidden, for the annotation history and for erasure."""

_Condition = ColumnElement[bool]
_IS_USABLE = trials.c.problem.is_(None)
_IS_LISTED = ~trials.c.excerpt
_IS_NOT_REMOVED = sets.c.role != REMOVED
_NAME_COLUMNS = (trials.c.name, trials.c.parent, trials.c.recording, trials.c.file_stem)
_NAMES_PER_QUERY = 8_000  # each is bound once per name column, and SQLite allows 32,766 parameters
_POOL_ROWS_PER_BATCH = 50_000  # limits the memory that reading a large pool takes
_TRIAL_COLUMNS = (
    *("id", "name", "parent", "content", "location", "channel", "start_seconds", "end_seconds", "seconds"),
    *("label", "attributes", "digest", "stamp", "speech", "problem", "problem_detail", "recording", "excerpt"),
)
_SELECT_TRIALS = select(sets.c.name, *(trials.c[name] for name in _TRIAL_COLUMNS)).join_from(trials, sets)


@dataclass(frozen=True)
class SetInfo:
    id: int
    name: str
    role: Role
    known: bool
    trials: int = 0
    hours: float = 0.0
    bonafide: int = 0
    spoof: int = 0
    set_aside: int = 0


def list_sets(tx: Transaction) -> list[SetInfo]:
    return [
        SetInfo(row.id, row.name, row.role, row.known, **row.totals)
        for row in tx.execute(select(sets).where(_IS_NOT_REMOVED).order_by(sets.c.id))
    ]


def find_sets(tx: Transaction, name: str) -> list[SetInfo]:
    """Return the set called `name`, or else all sets with that role."""
    all_sets = list_sets(tx)
    matches = [info for info in all_sets if info.name == name] or [info for info in all_sets if info.role == name]
    if not matches:
        advice = (
            f"Choose from: {', '.join(info.name for info in all_sets)}" if all_sets else "Add one with `curator add`"
        )
        raise CuratorError(f"There is no set '{name}'. {advice}.")
    return matches


def get_or_create_set(tx: Transaction, name: str, role: Role, known: bool) -> int:
    create = insert(sets).values(name=name, role=role, known=known, totals={}).returning(sets.c.id)
    return tx.scalar(select(sets.c.id).where(sets.c.name == name)) or tx.execute(create).scalar_one()


def rename_set(tx: Transaction, info: SetInfo, name: str) -> None:
    tx.execute(update(sets).where(sets.c.id == info.id).values(name=name))


def remove_set(tx: Transaction, info: SetInfo) -> None:
    hidden_name = f"{info.name} (removed set {info.id})"
    tx.execute(update(sets).where(sets.c.id == info.id).values(name=hidden_name, role=REMOVED))
    tx.execute(update(trials).where(trials.c.set_id == info.id).values(problem=REMOVED, problem_detail="with its set"))


def refresh_set_totals(tx: Transaction) -> None:
    """Recompute `sets.totals`. Call this after changing trials."""
    count = func.count()
    totals = select(
        trials.c.set_id,
        count.filter(_IS_USABLE).label("trials"),
        (func.coalesce(func.sum(trials.c.seconds).filter(_IS_USABLE), 0.0) / 3600).label("hours"),
        count.filter(_IS_USABLE, trials.c.label == "bonafide").label("bonafide"),
        count.filter(_IS_USABLE, trials.c.label == "spoof").label("spoof"),
        count.filter(~_IS_USABLE).label("set_aside"),
    )
    totals = totals.where(_IS_LISTED).group_by(trials.c.set_id)
    tx.execute(update(sets).values(totals={}))
    for row in tx.execute(totals).all():
        values = row._asdict()
        tx.execute(update(sets).where(sets.c.id == values.pop("set_id")).values(totals=values))


def update_stamps(tx: Transaction, changed_trials: Sequence[Trial]) -> None:
    same_file = (trials.c.id == bindparam("row_id")) & (trials.c.digest == bindparam("expected_digest"))
    values = [{"row_id": trial.id, "expected_digest": trial.digest, "stamp": trial.stamp} for trial in changed_trials]
    tx.execute(update(trials).where(same_file), values)


class TrialCatalog:
    """Reads and writes trials. Paths under `root` are stored relative to it, so a workspace can be moved."""

    def __init__(self, root: Path) -> None:
        self._prefix = f"{root}{os.sep}"

    def _to_stored_location(self, location: str) -> str:
        return f"./{location[len(self._prefix) :]}" if location.startswith(self._prefix) else location

    def _build_trial(self, row: Sequence[Any]) -> Trial:
        set_name, id_, name, parent, content_key, location, channel, start, end, seconds, label = row[:11]
        attributes, digest, stamp, speech, problem, detail, recording, excerpt = row[11:]
        span = Span(self._prefix + location[2:] if location.startswith("./") else location, channel, start, end)
        error = AudioError(problem, detail) if problem else None
        metadata = label, attributes or {}, digest, stamp, speech, error, recording, excerpt
        return Trial(id_, name, set_name, parent, content_key, span, seconds, *metadata)

    def _select_where(self, tx: Transaction, *conditions: _Condition, limit: int | None = None) -> list[Trial]:
        query = _SELECT_TRIALS.where(*conditions).order_by(trials.c.id).limit(limit)
        return list(map(self._build_trial, tx.execute(query)))

    def list_in_sets(self, tx: Transaction, set_infos: Iterable[SetInfo], *, usable_only: bool = True) -> list[Trial]:
        """`usable_only=False` includes set-aside trials and excerpts."""
        conditions = [_IS_USABLE, _IS_LISTED] if usable_only else []
        return self._select_where(tx, trials.c.set_id.in_([info.id for info in set_infos]), *conditions)

    def read_page(self, tx: Transaction, set_infos: Iterable[SetInfo], after: int, size: int | None) -> list[Trial]:
        """Return up to `size` trials with an id above `after`, including set-aside trials."""
        in_sets = trials.c.set_id.in_([info.id for info in set_infos])
        return self._select_where(tx, in_sets, _IS_LISTED, trials.c.id > after, limit=size)

    def list_with_digest(self, tx: Transaction) -> list[Trial]:
        """Return the trials whose file was readable when it was added, including those of removed sets."""
        return self._select_where(tx, _IS_LISTED, trials.c.digest != "")

    def list_with_role(self, tx: Transaction, *roles: Role) -> list[Trial]:
        return self.list_in_sets(tx, (info for info in list_sets(tx) if info.role in roles))

    def find_by_column(
        self, tx: Transaction, column: str, values: Iterable[Any], *, include_removed: bool = False
    ) -> list[Trial]:
        """Return the trials whose `column` is in `values`, including set-aside trials."""
        chunks = iter_chunks(set(map(self._to_stored_location, values) if column == "location" else values))
        return self._select_union(tx, (trials.c[column].in_(chunk) for chunk in chunks), include_removed)

    def find_by_name(self, tx: Transaction, names: Iterable[str], *, include_removed: bool = False) -> list[Trial]:
        """Return the trials whose name, parent, recording or file stem is in `names`, including set-aside trials."""
        chunks = iter_chunks(set(names), _NAMES_PER_QUERY)
        conditions = (or_(*(column.in_(chunk) for column in _NAME_COLUMNS)) for chunk in chunks)
        return self._select_union(tx, conditions, include_removed)

    def _select_union(self, tx: Transaction, conditions: Iterable[_Condition], include_removed: bool) -> list[Trial]:
        filters = [] if include_removed else [_IS_NOT_REMOVED]
        by_id = {trial.id: trial for condition in conditions for trial in self._select_where(tx, condition, *filters)}
        return [by_id[id_] for id_ in sorted(by_id)]

    def get_by_id(self, tx: Transaction, ids: Sequence[int]) -> list[Trial]:
        by_id = {trial.id: trial for trial in self.find_by_column(tx, "id", ids, include_removed=True)}
        return [by_id[id_] for id_ in ids]

    def save_trials(self, tx: Transaction, set_id: int, changed_trials: Sequence[Trial]) -> None:
        """Insert the trials whose id is 0, and update the others."""
        for rows in iter_chunks(self._to_row(trial) | {"set_id": set_id} for trial in changed_trials if not trial.id):
            tx.execute(insert(trials), rows)
        self.update_trials(tx, [trial for trial in changed_trials if trial.id])

    def update_trials(self, tx: Transaction, changed_trials: Sequence[Trial]) -> None:
        for values in iter_chunks(self._to_row(trial) | {"row_id": trial.id} for trial in changed_trials):
            tx.execute(update(trials).where(trials.c.id == bindparam("row_id")), values)

    def _to_row(self, trial: Trial) -> dict[str, Any]:
        return {
            "name": trial.name,
            "parent": trial.parent,
            "location": self._to_stored_location(trial.span.location),
            "stamp": trial.stamp,
            "digest": trial.digest,
            "channel": trial.span.channel,
            "start_seconds": trial.span.start,
            "end_seconds": trial.span.end,
            "content": trial.content_key,
            "seconds": trial.seconds,
            "speech": trial.speech,
            "label": trial.label,
            "attributes": trial.attributes or None,
            "problem": trial.problem and trial.problem.kind,
            "problem_detail": trial.problem and trial.problem.detail,
            "recording": trial.recording or trial.parent,
            "file_stem": get_file_stem(trial.span.location),
            "excerpt": trial.excerpt,
        }


def build_role_condition(roles: Collection[str]) -> _Condition:
    return trials.c.set_id.in_(select(sets.c.id).where(sets.c.role.in_(roles)))


def get_held_out_digests(tx: Transaction) -> set[str]:
    """Return the file digests in dev and test sets. No span of these files may be selected or trained on."""
    return set(tx.scalars(select(trials.c.digest).where(build_role_condition(["dev", "test"]), trials.c.digest != "")))


def get_manifest_labels(tx: Transaction, keys: Iterable[str]) -> dict[str, str]:
    """Return the manifest label by content key, for those `keys` that have one."""
    query = select(trials.c.content, trials.c.label).where(trials.c.label.is_not(None))
    query = query.order_by(_IS_USABLE)  # so that a usable trial's label overrides a removed one's
    queries = (query.where(trials.c.content.in_(chunk)) for chunk in iter_chunks(keys))
    return {row.content: row.label for chunk_query in queries for row in tx.execute(chunk_query)}


def count_manifest_labels(tx: Transaction, role: Role, digests: Collection[str]) -> int:
    """Count the usable trials with a manifest label and a digest in `digests`, in the sets with `role`."""
    labelled = select(trials.c.digest).where(build_role_condition([role]), _IS_USABLE, trials.c.label.is_not(None))
    return sum(digest in digests for digest in tx.scalars(labelled))


def filter_registered_keys(tx: Transaction, keys: Iterable[str]) -> set[str]:
    query = select(trials.c.content)
    return {key for chunk in iter_chunks(keys) for key in tx.scalars(query.where(trials.c.content.in_(chunk)))}


def iter_pool_rows(tx: Transaction) -> Iterator[Sequence[Sequence[Any]]]:
    """Yield batches of (id, content key, speech, digest, channel) for usable pool trials that are in no other role."""
    held_out_digests = select(trials.c.digest).where(build_role_condition(["dev", "test"]))
    train_keys = select(trials.c.content).where(build_role_condition(["train"]))
    query = select(trials.c.id, trials.c.content, trials.c.speech, trials.c.digest, trials.c.channel).where(
        build_role_condition(["pool"]),
        _IS_USABLE,
        trials.c.digest.not_in(held_out_digests),
        trials.c.content.not_in(train_keys),
    )
    return tx.execute(query).partitions(_POOL_ROWS_PER_BATCH)


def sample_pool_ids(tx: Transaction, size: int) -> list[int]:
    """Return a uniform sample of pool trial ids: those with the lowest content keys, which are hashes."""
    query = select(trials.c.id).where(build_role_condition(["pool"]), _IS_USABLE)
    return list(tx.scalars(query.order_by(trials.c.content).limit(size)))
