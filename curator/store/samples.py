"""Uniform samples of sets: the lowest content keys, which are hashes, need no seed and are encoded first."""

from collections.abc import Iterable

from sqlalchemy import func, select

from curator.store.catalog import SetInfo
from curator.store.database import Transaction
from curator.store.schema import trials


def sample_trial_ids(tx: Transaction, sets: Iterable[SetInfo], size: int) -> list[int]:
    """Return the ids of up to `size` usable trials with distinct content keys."""
    members = trials.c.set_id.in_([info.id for info in sets]) & trials.c.problem.is_(None)
    query = select(func.min(trials.c.id)).where(members).group_by(trials.c.content).order_by(trials.c.content)
    return list(tx.scalars(query.limit(size)))
