"""The rows that trained a stored model, with the labels that they had then."""

from dataclasses import replace

from curator.context import Context
from curator.datasets.export.rows import (
    ExportRow,
    build_base_bag_row,
    build_base_row,
    build_pool_bag_rows,
    build_pool_row,
    make_names_unique,
)
from curator.labels.state import LabelState
from curator.store import lineage
from curator.store.lineage import ModelRecord
from curator.trials.recordings import split_bags
from curator.types import Trial


def rewind_label_state(context: Context, state: LabelState, record: ModelRecord) -> LabelState:
    """Return `state` as it was when the model was stored."""
    with context.db.read() as tx:
        history = state.history[: lineage.count_earlier_annotations(tx, record)]
    rounds = {number: round_ for number, round_ in state.rounds.items() if round_.opened_at <= record.made_at}
    items = [item for item in state.items if item.round in rounds]
    return replace(state, history=history, rounds=rounds, items=items, removed_keys=frozenset())


def load_model_rows(context: Context, state: LabelState, record: ModelRecord) -> list[ExportRow]:
    """Return the model's own training data, without its ancestors'. `state` comes from `rewind_label_state`."""
    with context.db.read() as tx:
        stored = lineage.get_training_labels(tx, record.name)
        labels = {key: value for key, value in stored.items() if value != lineage.SEEN_ONLY}
        trials = context.catalog.find_by_column(tx, "content", labels, include_removed=True)
        sets = lineage.get_set_kinds(tx)
    roles = {name: role for name, (role, _) in sets.items()}
    known_sets = {name for name, (_, is_known) in sets.items() if is_known}
    by_key: dict[str, Trial] = {}
    for trial in sorted(trials, key=lambda trial: (roles[trial.set] not in ("pool", "train"), not trial.label)):
        by_key.setdefault(trial.content_key, trial)

    def is_base(trial: Trial) -> bool:
        is_annotated = trial.content_key in state.consensus
        return roles[trial.set] == "train" or (roles[trial.set] != "pool" and bool(trial.label) and not is_annotated)

    # A network does not train on bags. It sees their segments only with a teacher's scores.
    trains_on_bags = record.kind == "probe" or "source" in record.details
    unlabelled = {key: trial for key, trial in by_key.items() if labels[key][0] is None and trains_on_bags}
    rows = [
        build_base_bag_row(bag, is_known=bag[0].set in known_sets)
        for bag in split_bags(list(filter(is_base, unlabelled.values())))[1]
    ]
    rows += build_pool_bag_rows(state, unlabelled)
    bag_keys = {trial.content_key for row in rows for trial in row.segments}
    for key, trial in by_key.items():
        if key in bag_keys:
            continue
        if is_base(trial):
            label = labels[key][0] or trial.label
            rows.append(build_base_row(replace(trial, label=label), is_known=trial.set in known_sets))
        else:
            rows.append(build_pool_row(replace(trial, label=labels[key][0]), state))
    rows.sort(key=lambda row: (row.is_base, row.trial.id))
    return make_names_unique([replace(row, weight=round(labels[row.trial.content_key][1], 4)) for row in rows])
