"""`model list`, `model use` and `model remove`."""

import shutil
from dataclasses import dataclass, replace
from datetime import datetime

from curator.context import Context
from curator.datasets.confirmation import Confirmation, require_confirmation
from curator.errors import CuratorError
from curator.labels.state import read_label_state
from curator.lineage.adoption_status import AdoptionStatus, describe_models, read_adoption_statuses
from curator.metrics.intervals import Interval
from curator.models import is_head_only
from curator.store import lineage
from curator.store.database import Transaction
from curator.store.lineage import ModelRecord


@dataclass(frozen=True)
class ModelSummary:
    name: str
    active: bool
    kind: str
    parent: str | None
    made_at: datetime
    details: lineage.ModelDetails
    status: AdoptionStatus
    notes: list[str]
    eer: float | None = None
    """Measured on the same held-out trials for every model that has one."""
    eer_interval: Interval | None = None
    set: str | None = None
    trials: int | None = None
    better_than_active: bool = False
    """Its EER is lower than the active model's, at 95 %."""


def list_models(context: Context, *, compare: bool = False) -> list[ModelSummary]:
    with context.db.read() as tx:
        active_name, records = lineage.get_active_name(tx), lineage.list_models(tx)
        statuses, notes = read_adoption_statuses(tx), describe_models(tx, read_label_state(context, tx))
    summaries = [
        ModelSummary(
            r.name, r.name == active_name, r.kind, r.parent, r.made_at, r.details, statuses[r.name], notes[r.name]
        )
        for r in records
    ]
    if not compare or not records:
        return summaries
    from curator.lineage.ranking import measure_models  # This imports torch, which a plain listing does not need.

    measured = measure_models(context, [record.name for record in records], active_name)
    return [
        replace(summary, **vars(measured[summary.name])) if summary.name in measured else summary
        for summary in summaries
    ]


def get_model_summary(context: Context, name: str) -> ModelSummary:
    return next(summary for summary in list_models(context) if summary.name == name)


def use_model(context: Context, name: str) -> ModelSummary:
    with context.db.write() as tx:
        lineage.set_active_model(tx, name := lineage.find_model(tx, name).name)
    return get_model_summary(context, name)


def remove_model(context: Context, name: str, confirm: Confirmation) -> None:
    """Delete the database row before the files, since orphaned files are harmless."""
    with context.db.read() as tx:
        name = _find_removable_model(context, tx, name).name
    require_confirmation(confirm, f"This deletes the model '{name}' permanently.")
    with context.lock_job("training"), context.db.write() as tx:
        record = _find_removable_model(context, tx, name)
        lineage.remove_model(tx, record.name)
        is_cache_shared = any(other.fingerprint == record.fingerprint for other in lineage.list_models(tx))
    context.get_model_path(record.name).unlink(missing_ok=True)
    shutil.rmtree(context.root / "heatmaps" / record.name, ignore_errors=True)
    # A network's outputs are also the features of every probe that was built on it.
    if is_head_only(record.kind) and not is_cache_shared:
        for directory in (context.root / "cache").glob(f"{record.fingerprint}*"):
            shutil.rmtree(directory)


def _find_removable_model(context: Context, tx: Transaction, name: str) -> ModelRecord:
    record = lineage.find_model(tx, name)
    if record.name == lineage.get_active_name(tx):
        raise CuratorError(f"'{record.name}' is the active model. Choose another first: `curator model use NAME`.")
    pending_items = read_label_state(context, tx).list_pending_items()
    if open_rounds := [item.round for item in pending_items if item.model == record.name]:
        raise CuratorError(
            f"Round {open_rounds[0]} is still open, and shows the scores and heatmaps of '{record.name}'. "
            "Finish it first, or run `curator round close`."
        )
    return record
