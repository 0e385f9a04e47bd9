"""Pin the consensus of earlier formats in `pinned_consensus`, and add the tables that erasure uses.

Format 0002 stored format 0001's consensus on each migrated annotation, and worked out on every read which values
later annotations had invalidated. From this format on, the writer of an annotation deletes them.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

from curator.migrations.consensus_0002 import compute_consensus

revision = "0003"
down_revision = "0002"

_HISTORY = "SELECT origin, content, annotator, verdict, trusted, said_at, inherited FROM annotations ORDER BY id"
_GOLD_KEYS = """SELECT content FROM trials
    WHERE label IS NOT NULL AND content IN (SELECT content FROM items WHERE kind = 'known')"""
_CLASSES = ("spoof", "bonafide")


def upgrade() -> None:
    pinned_consensus = op.create_table(
        "pinned_consensus",
        sa.Column("content", sa.Text(), nullable=False),
        sa.Column("bonafide_probability", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("content", name=op.f("pk_pinned_consensus")),
    )
    op.create_table(
        "tombstones",
        sa.Column("digest_hash", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest_hash", name=op.f("pk_tombstones")),
    )
    op.create_table(
        "derived_files",
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("path", "content", name=op.f("pk_derived_files")),
    )
    connection = op.get_bind()
    history = connection.execute(sa.text(_HISTORY)).all()
    stale_keys = _find_stale_keys(history, set(connection.scalars(sa.text(_GOLD_KEYS))))
    valid = {row.content: row.inherited for row in history if row.content not in stale_keys}
    valid = compute_consensus(connection) | valid
    op.bulk_insert(pinned_consensus, [{"content": key, "bonafide_probability": value} for key, value in valid.items()])
    op.drop_column("annotations", "inherited")


def _find_stale_keys(history: Sequence[sa.Row[Any]], gold_keys: set[str]) -> set[str]:
    """Return the content keys annotated since format 0001, or with a voter who has answered a gold item since."""
    new_rows = [row for row in history if row.inherited is None]
    remeasured = {row.annotator for row in new_rows if row.content in gold_keys}
    latest = sorted({row.origin: row for row in history}.values(), key=lambda row: (row.trusted, row.said_at))
    votes = {(row.content, row.annotator): row for row in latest if row.verdict in (*_CLASSES, "unsure", "unusable")}
    reweighted_keys = {row.content for row in votes.values() if row.verdict in _CLASSES and row.annotator in remeasured}
    return reweighted_keys | {row.content for row in new_rows}
