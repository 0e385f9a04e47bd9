"""A digest of the labels that came with the sets' manifests."""

import hashlib
from collections.abc import Sequence

from sqlalchemy import select

from curator.store.catalog import build_role_condition
from curator.store.database import Transaction
from curator.store.schema import trials


def compute_label_digest(tx: Transaction, roles: Sequence[str]) -> int:
    """Return a number that changes if any trial in a set with one of `roles` changes its audio or its label."""
    query = select(trials.c.content, trials.c.label).where(build_role_condition(list(roles))).order_by(trials.c.id)
    text = "".join(f"{content_key}{label}" for content_key, label in tx.execute(query))
    return int(hashlib.sha256(text.encode()).hexdigest()[:12], 16)
