"""Registering an imported model with its parent and training data, and deciding whether it becomes active."""

from dataclasses import dataclass

from curator.context import Context
from curator.errors import CuratorError
from curator.inference import stored_models
from curator.learners.baselines import ComparedModel, read_compared_model
from curator.lineage.imported_adoption import validate_imported_model
from curator.lineage.training_data import resolve_seen_data
from curator.models.base import Countermeasure
from curator.progress import log_info
from curator.store import lineage
from curator.store.lineage import ModelDetails, ModelRecord


@dataclass(frozen=True)
class Provenance:
    """The options `--parent`, `--trained-on` and `--adopt`."""

    parent: str | None
    trained_on: str | None
    adopt: bool

    @property
    def is_declared(self) -> bool:
        return self.parent is not None or self.trained_on is not None


def register_import(
    context: Context,
    model: Countermeasure,
    details: ModelDetails,
    provenance: Provenance,
    name: str | None,
    default_name: str,
    threshold: float | None,
) -> ModelRecord:
    """A model with a declared provenance is a candidate, and must pass validation. Any other becomes active."""
    seen = resolve_seen_data(context, provenance.trained_on)
    with context.db.read() as tx:
        parent = None if provenance.parent is None else lineage.find_model(tx, provenance.parent).name
        copies = [r for r in lineage.list_models(tx) if r.fingerprint == model.fingerprint and name in (None, r.name)]
    if seen.details:
        details = details | {"trained_on": seen.details}
    if copies:
        record = _update_record(context, copies[0], details, provenance, parent)
        return record if threshold is None else stored_models.set_threshold(context, record.name, threshold)
    name = stored_models.resolve_model_name(context, name, default_name)
    if seen.pool_label_count:
        details = details | {"labels": seen.pool_label_count}
    if provenance.is_declared:
        inherited = read_compared_model(context, parent, model).training_labels if parent else {}
        training_labels = {**inherited, **{key: label for key, (label, _) in seen.labels.items()}}
        candidate = ComparedModel(name, model, training_labels)
        details = details | validate_imported_model(context, candidate, adopt=provenance.adopt)
    labels = [(key, label, weight) for key, (label, weight) in seen.labels.items()]
    activate = provenance.adopt or details.get("adopted", True)
    return stored_models.register_model(
        context, model, name, details, activate=activate, parent=parent, labels=labels, threshold=threshold
    )


def _update_record(
    context: Context, record: ModelRecord, details: ModelDetails, provenance: Provenance, parent: str | None
) -> ModelRecord:
    """Handle a repeated import. It can settle the polarity, but not change the lineage that other results rest on."""
    is_same_data = provenance.trained_on is None or record.details.get("trained_on") == details.get("trained_on")
    if provenance.is_declared and not (is_same_data and parent == record.parent):
        raise CuratorError(
            f"This is the model '{record.name}', which was stored with another parent or training data. "
            "To record a new lineage, import it under a new --name."
        )
    log_info(f"This is the model '{record.name}', which was imported before.")
    with context.db.write() as tx:
        if "polarity" in details:
            lineage.set_details(tx, record.name, record.details | {"polarity": details["polarity"]})
        if provenance.adopt or not provenance.is_declared or record.details.get("adopted", True):
            lineage.set_active_model(tx, record.name)
        return lineage.find_model(tx, record.name)
