"""Annotations are kept when their set is removed, and apply again once a pool contains their recording."""

from dataclasses import replace

from curator.context import Context
from curator.store import annotations, catalog
from curator.store.database import Transaction
from curator.trials.spans import create_excerpt, save_excerpts


def restore_labels(context: Context, tx: Transaction) -> int:
    """Reassign annotations of removed sets to pool trials with the same audio, and return the number of trials.

    If the recording is now segmented differently, the annotated span becomes an excerpt of it.
    """
    orphans = context.catalog.get_by_id(tx, annotations.get_removed_trial_ids(tx))
    if not orphans:
        return 0
    pool_names = {info.name for info in catalog.list_sets(tx) if info.role == "pool"}
    copies = context.catalog.find_by_column(tx, "digest", {trial.digest for trial in orphans})
    copies = [trial for trial in copies if trial.set in pool_names and not trial.problem]
    by_digest, by_key = {trial.digest: trial for trial in copies}, {trial.content_key: trial for trial in copies}
    excerpts = [
        replace(create_excerpt(by_digest[old.digest], *old.span[1:], seconds=old.seconds), speech=old.speech)
        for old in orphans
        if old.digest in by_digest and old.content_key not in by_key
    ]
    by_key |= save_excerpts(context, tx, excerpts)
    new_ids = {old.id: by_key[old.content_key].id for old in orphans if old.content_key in by_key}
    annotations.reassign_trials(tx, new_ids)
    return len(new_ids)
