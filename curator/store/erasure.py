"""Erasure of recordings on request. No other module deletes trials or annotations."""

import hashlib
from collections.abc import Iterable, Sequence

from sqlalchemy import delete, insert, select

from curator.store.catalog import refresh_set_totals
from curator.store.database import Transaction, get_fact, iter_chunks, set_fact
from curator.store.schema import annotations, derived_files, items, model_labels, pinned_consensus, tombstones, trials

_ERASURE_COUNT_FACT = "erasure_count"


class Tombstones:
    """The erased recordings. Each file digest is stored as a keyed hash, which matches no other stored value."""

    def __init__(self, tx: Transaction) -> None:
        self._workspace_key, self._hashes = get_fact(tx, "key"), set(tx.scalars(select(tombstones.c.digest_hash)))

    def _hash_digest(self, digest: str) -> str:
        return hashlib.sha256(f"tombstone|{self._workspace_key}|{digest}".encode()).hexdigest()[:32]

    def __contains__(self, digest: str) -> bool:
        return bool(self._hashes) and self._hash_digest(digest) in self._hashes

    def add_digests(self, tx: Transaction, digests: Iterable[str]) -> None:
        for hashes in iter_chunks(set(map(self._hash_digest, digests)) - self._hashes):
            tx.execute(insert(tombstones), [{"digest_hash": value} for value in hashes])

    def delete_restored(self, tx: Transaction) -> None:
        """Delete the tombstones of the recordings that are registered again."""
        restored = filter(self.__contains__, tx.scalars(select(trials.c.digest).distinct()).all())
        for hashes in iter_chunks(map(self._hash_digest, restored)):
            tx.execute(delete(tombstones).where(tombstones.c.digest_hash.in_(hashes)))


def get_erasure_count(tx: Transaction) -> int:
    """Return how many times `erase_trials` has run. A model trained before the last run may hold erased data."""
    return get_fact(tx, _ERASURE_COUNT_FACT) or 0


def erase_trials(tx: Transaction, trial_ids: Sequence[int], content_keys: Sequence[str]) -> None:
    for ids in iter_chunks(trial_ids):
        for column in (annotations.c.trial_id, items.c.trial_id, trials.c.id):
            tx.execute(delete(column.table).where(column.in_(ids)))
    for keys in iter_chunks(content_keys):
        for table in (model_labels, pinned_consensus, derived_files):
            tx.execute(delete(table).where(table.c.content.in_(keys)))
    set_fact(tx, _ERASURE_COUNT_FACT, get_erasure_count(tx) + 1)
    refresh_set_totals(tx)
