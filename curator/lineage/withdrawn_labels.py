"""Which models were trained on labels that have since been withdrawn. No model is loaded."""

from collections.abc import Mapping

from curator.labels.state import LabelState
from curator.store import lineage
from curator.store.database import Transaction
from curator.store.lineage import ModelRecord
from curator.types import WITHDRAWN

_REFITTED_KIND = "probe"  # Its fit ignores an earlier probe's head. `models.is_head_only` would import torch.


def count_withdrawn_labels(tx: Transaction, state: LabelState) -> dict[str, int]:
    """Return, for each model that has any, the number of its training labels that a later withdrawal removed."""
    withdrawal_indices = {old.content_key: index for index, old in enumerate(state.history) if old.verdict == WITHDRAWN}
    if not withdrawal_indices:
        return {}
    records, labelled_keys = lineage.list_models_including_removed(tx), state.labelled_keys
    keys_by_model = {
        record.name: {
            key
            for key, (label, weight) in lineage.get_training_labels(tx, record.name).items()
            if withdrawal_indices.get(key, -1) >= record.details.get("history", 0)
            if (label, weight) != lineage.SEEN_ONLY
            if key not in labelled_keys or label not in (None, state.get_label(key))
        }
        for record in records
    }
    by_name = {record.name: record for record in records}
    for record in records:  # A parent precedes its children.
        if source := _find_weight_source(record, by_name):
            keys_by_model[record.name] |= keys_by_model[source]
    return {name: len(keys) for name, keys in keys_by_model.items() if keys}


def _find_weight_source(record: ModelRecord, records: Mapping[str, ModelRecord]) -> str | None:
    """Return the name of the nearest ancestor whose training affects `record`."""
    name = record.parent
    # A removed ancestor's kind is unknown, and is taken to be that of `record`.
    while name and record.kind == _REFITTED_KIND and (records[name].kind == record.kind or records[name].is_removed):
        name = records[name].parent
    return name
