"""Trials learn which recording they belong to, and annotations which file and which call they came from.

Votes are weighed differently from here on, so each annotation also keeps the consensus that it had reached.
"""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TEXT_COLUMNS = {"trials": ("recording", "file_stem"), "annotations": ("source", "bag")}
_READ = ("id", "set_id", "parent", "location", "channel", "start_seconds", "end_seconds", "name")

trials = sa.table(
    "trials", *map(sa.column, (*_READ, *_TEXT_COLUMNS["trials"])), sa.column("attributes", sa.JSON(none_as_null=True))
)
annotations = sa.table("annotations", sa.column("content"), sa.column("id"), sa.column("inherited"))

_HISTORY = "SELECT id, origin, content, annotator, verdict, trusted, said_at FROM annotations ORDER BY id"
_GOLD = """SELECT content, label FROM trials
    WHERE label IS NOT NULL AND content IN (SELECT content FROM items WHERE kind = 'known')"""
_CLASSES = ("spoof", "bonafide")


def upgrade() -> None:
    for table, names in _TEXT_COLUMNS.items():
        for name in names:
            op.add_column(table, sa.Column(name, sa.Text(), nullable=False, server_default=""))
    op.add_column("trials", sa.Column("excerpt", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("annotations", sa.Column("inherited", sa.Double()))
    _name_recordings(op.get_bind())
    _keep_consensus(op.get_bind())


def _name_recordings(connection: sa.Connection) -> None:
    files = defaultdict(list)
    for row in connection.execute(sa.select(trials).order_by(trials.c.id)):
        files[row.set_id, row.location].append(row)
    if files:
        connection.execute(sa.update(trials).where(trials.c.id == sa.bindparam("row")), list(_new_values(files)))


def _new_values(files: dict[tuple[int, str], list[sa.Row[Any]]]) -> Iterator[dict[str, Any]]:
    taken = set()
    for (set_id, location), rows in files.items():
        stem = posixpath.splitext(posixpath.basename(location))[0]
        names = _given_name(rows) or stem, "/".join(location.split("/")[-2:])
        recording = next((name for name in names if (set_id, name) not in taken), location)
        taken.add((set_id, recording))
        for row in rows:
            yield {"row": row.id, "recording": recording, "file_stem": unicodedata.normalize("NFC", stem)}


def _given_name(rows: Sequence[sa.Row[Any]]) -> str | None:
    """The user's id for a whole file, if its trials have one."""
    first = rows[0]
    is_listed_span = first.name == first.parent and (first.start_seconds or first.end_seconds)
    parents = {row.parent.removesuffix(f"-ch{row.channel}") for row in rows}
    if len(parents) == 1 and not is_listed_span:
        return str(parents.pop())
    return (first.attributes or {}).get("recording")


def _keep_consensus(connection: sa.Connection) -> None:
    history = connection.execute(sa.text(_HISTORY)).all()
    if not history:
        return
    latest = sorted({row.origin: row for row in history}.values(), key=lambda row: row.said_at)
    words = {(row.content, row.annotator): row for row in latest if row.verdict in (*_CLASSES, "unsure", "unusable")}
    gold = {
        row.content: _CLASSES.index(row.label) for row in connection.execute(sa.text(_GOLD)) if row.label in _CLASSES
    }
    bonafide = _one_coin_consensus([row for row in words.values() if row.verdict in _CLASSES], gold)
    values = [{"row": row.id, "inherited": bonafide.get(row.content, 0.5)} for row in history]
    connection.execute(sa.update(annotations).where(annotations.c.id == sa.bindparam("row")), values)


def _one_coin_consensus(votes: Sequence[sa.Row[Any]], gold: dict[str, int]) -> dict[str, float]:
    """Format 0001's probability of bona fide, frozen with its constants: Dawid-Skene with one accuracy each."""
    if not votes:
        return {}
    contents, trial = np.unique([row.content for row in votes], return_inverse=True)
    people, annotator = np.unique([row.annotator for row in votes], return_inverse=True)
    sign = np.array([1.0 if row.verdict == "bonafide" else -1.0 for row in votes])
    trusted = np.array([row.trusted for row in votes], bool)
    truth = np.array([gold.get(content, -1) for content in contents])
    telling = ~trusted & ((truth[trial] >= 0) | (np.bincount(trial)[trial] > 1))
    judged = np.bincount(annotator[telling], minlength=len(people))
    accuracy = np.full(len(people), 6 / 8)
    for _ in range(50):
        reliability = np.where(trusted, 0.9999, accuracy.clip(0.5, None)[annotator])
        log_odds = np.bincount(trial, sign * np.log(reliability / (1 - reliability)))
        bonafide = np.where(truth >= 0, truth, (1 + np.tanh(log_odds / 2)) / 2)
        right = np.where(sign > 0, bonafide[trial], 1 - bonafide[trial])
        previous, accuracy = accuracy, (np.bincount(annotator[telling], right[telling], len(people)) + 6) / (judged + 8)
        if np.allclose(accuracy, previous, atol=1e-4):
            break
    return dict(zip(contents.tolist(), bonafide.tolist(), strict=True))
