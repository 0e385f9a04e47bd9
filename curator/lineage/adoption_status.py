"""What happened to each model after validation. No model is loaded."""

from collections.abc import Collection
from typing import Literal

from curator.labels.state import LabelState
from curator.lineage.withdrawn_labels import count_withdrawn_labels
from curator.progress import format_count
from curator.store import lineage
from curator.store.database import Transaction
from curator.store.lineage import ModelDetails, ModelRecord, format_reversed_roles

AdoptionStatus = Literal["imported", "compressed", "adopted", "not adopted", "overruled"]
"""`overruled`: it failed validation, and `--adopt` or `model use` activated it."""


def read_adoption_statuses(tx: Transaction) -> dict[str, AdoptionStatus]:
    activated_names = lineage.get_activated_names(tx)

    def get_status(record: ModelRecord) -> AdoptionStatus:
        if "adopted" not in record.details:
            return "imported" if "source" in record.details else "compressed"
        if record.details["adopted"]:
            return "adopted"
        # `best` names the model itself after `retrain --adopt`, also where no activation was recorded.
        was_activated = record.name in activated_names or record.details.get("best") == record.name
        return "overruled" if was_activated else "not adopted"

    return {record.name: get_status(record) for record in lineage.list_models(tx)}


def describe_active_model(tx: Transaction, excluded_models: Collection[str] = ()) -> list[str]:
    """Return a sentence if the active model failed validation, and one if a later model that passed is unused.

    Neither sentence is given for a model in `excluded_models`.
    """
    records = {record.name: record for record in lineage.list_models(tx)}
    if not (active := records.get(lineage.get_active_name(tx) or "")):
        return []
    notes = []
    if active.details.get("adopted") is False and active.name not in excluded_models:
        notes.append(f"'{active.name}' is active although it failed validation. {active.details['reason']}")
    candidates = [record for record in records.values() if record.name not in excluded_models]
    best_records = [record for record in candidates if record.details.get("best") == record.name]
    if later := [record for record in best_records if record.details["adopted"] and record.made_at > active.made_at]:
        name = later[-1].name
        notes.append(
            f"'{name}' measured better and is not in use. {later[-1].details['reason']} "
            f"`curator model use {name}` activates it."
        )
    return notes


def describe_models(tx: Transaction, state: LabelState) -> dict[str, list[str]]:
    """Return, by model name, what a user should know before relying on it."""
    notes = {record.name: describe_import(record.details) for record in lineage.list_models(tx)}
    withdrawn_counts = count_withdrawn_labels(tx, state)
    for name in notes.keys() & withdrawn_counts.keys():
        notes[name].append(f"It rests on {format_count(withdrawn_counts[name], 'withdrawn label')}.")
    if active_name := lineage.get_active_name(tx):
        notes[active_name] += describe_active_model(tx, withdrawn_counts.keys() - {active_name})
    return notes


def describe_import(details: ModelDetails) -> list[str]:
    notes = []
    if (polarity := details.get("polarity")) and min(polarity["aurocs"].values(), default=1.0) < 0.5:
        cause = "--trust-polarity was given" if polarity["trusted"] else "other labels confirm its class order"
        notes.append(
            f"It is worse than chance: {format_reversed_roles(polarity['aurocs'])}. It was kept because {cause}."
        )
    if (export := details.get("trained_on")) and export["assumed"]:
        notes.append(
            "It was imported without --trained-on, so no recording that was exported for training can measure it."
        )
    return notes
