"""`set`: listing, renaming and removing sets."""

from dataclasses import dataclass

from curator.context import Context
from curator.datasets.confirmation import Confirmation, require_confirmation
from curator.datasets.orphaned_annotations import restore_labels
from curator.datasets.registration import check_set_name
from curator.errors import CuratorError
from curator.labels.state import read_label_state
from curator.progress import format_count
from curator.store import catalog
from curator.store.catalog import SetInfo
from curator.store.database import Transaction


@dataclass(frozen=True)
class SetRemovalResult:
    set: str
    trials: int
    labels_out: int
    """The number of labels removed from training."""
    labels_back: int
    """The number of labels returned to training, because this dev or test set no longer holds them out."""


def list_sets(context: Context) -> list[SetInfo]:
    with context.db.read() as tx:
        return catalog.list_sets(tx)


def _find_set(tx: Transaction, name: str) -> SetInfo:
    """Return the set with exactly this `name`. A role is not accepted, because it can match several sets."""
    matches = catalog.find_sets(tx, name)
    if matches[0].name != name:
        raise CuratorError(f"There is no set '{name}'. Choose from: {', '.join(info.name for info in matches)}.")
    return matches[0]


def rename_set(context: Context, old_name: str, new_name: str) -> SetInfo:
    with context.lock_job("adding audio"), context.db.write() as tx:
        info = _find_set(tx, old_name)
        check_set_name(new_name, info.role)
        if new_name != old_name and any(other.name == new_name for other in catalog.list_sets(tx)):
            raise CuratorError(f"There is already a set '{new_name}'.")
        catalog.rename_set(tx, info, new_name)
        return _find_set(tx, new_name)


def remove_set(context: Context, name: str, *, confirmation: Confirmation) -> SetRemovalResult:
    with context.lock_job("adding audio"):
        if confirmation is not True:
            with context.db.write() as tx:
                plan = _apply_removal(context, tx, name)
                tx.rollback()
            loss = f", and takes {format_count(plan.labels_out, 'label')} out of training" if plan.labels_out else ""
            consequence = f"This removes the set '{name}' of {format_count(plan.trials, 'trial')}{loss}."
            require_confirmation(confirmation, consequence)
        with context.db.write() as tx:
            return _apply_removal(context, tx, name)


def _apply_removal(context: Context, tx: Transaction, name: str) -> SetRemovalResult:
    info, count_before = _find_set(tx, name), _count_training_labels(context, tx)
    catalog.remove_set(tx, info)
    restore_labels(context, tx)
    difference = _count_training_labels(context, tx) - count_before
    return SetRemovalResult(name, info.trials, max(0, -difference), max(0, difference))


def _count_training_labels(context: Context, tx: Transaction) -> int:
    state, held_out = read_label_state(context, tx), catalog.get_held_out_digests(tx)
    annotated = context.catalog.find_by_column(tx, "content", state.labelled_keys)
    train_count = sum(info.bonafide + info.spoof for info in catalog.list_sets(tx) if info.role == "train")
    pool_count = state.count_labels({trial.content_key for trial in annotated if trial.digest not in held_out})
    return pool_count + train_count - catalog.count_manifest_labels(tx, "train", held_out)
