"""Model records: each model's parent and training labels, and which model is active."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, NotRequired, TypedDict

from sqlalchemy import delete, func, insert, select, update

from curator.errors import CuratorError
from curator.store.database import Transaction, get_fact, iter_chunks, set_fact
from curator.store.schema import annotations, items, model_labels, models, rounds, sets

_REMOVED_KIND = "removed"
SEEN_ONLY: tuple[str | None, float] = None, 0.0
"""The label and weight of a trial that is not held out from an imported model, though it may not have trained it."""


class ThresholdDetails(TypedDict):
    value: float
    source: str  # `given`, or what `value` was fitted to
    basis: NotRequired[list[list[int]]]  # label counts at fit time; `value` is refitted when they change
    # With the source `held-out bona fide`: the fraction of those recordings that is rejected, and its 95 % interval.
    rejected: NotRequired[float]
    low: NotRequired[float]
    high: NotRequired[float]
    recordings: NotRequired[int]


class ComparisonDetails(TypedDict):
    """The stored form of `metrics.validation.Comparison`, which documents the keys."""

    set: str
    trials: int
    before: float | None
    after: float
    change: Sequence[float] | None
    worse: bool
    role: NotRequired[str]
    noisy: NotRequired[bool]


class LabelIssueDetails(TypedDict):
    kind: str  # `reversed`, `random` or `too few`
    reason: str  # the message for the user


class PolarityDetails(TypedDict):
    aurocs: dict[str, float]  # by role, where it differed clearly from chance
    trusted: bool  # whether `--trust-polarity` was given


def format_reversed_roles(aurocs: dict[str, float]) -> str:
    parts = (f"{1 - auroc:.0%} of {role} pairs" for role, auroc in aurocs.items() if auroc < 0.5)
    return f"spoofs outscore bona fide speech in {' and '.join(parts)}"


class ExportDetails(TypedDict):
    versions: list[str]  # the exports whose train splits the model is treated as having seen
    assumed: bool  # True if `--trained-on` was not given


class ModelDetails(TypedDict, total=False):
    """The JSON stored with a model. Which keys are present depends on the command that created it."""

    threshold: ThresholdDetails  # the operating point
    # Written by `model import`:
    source: str  # its argument
    polarity: PolarityDetails
    trained_on: ExportDetails
    # Written by `train`, `retrain` and `compress`:
    description: str  # the architecture and training data, in words
    seed: int
    labels: int  # the number of labelled pool trials in the training data
    comparisons: list[ComparisonDetails]  # with the active model or the teacher, for each validation set
    seconds: float  # the duration of the job
    decisions_changed: float | None  # not `train`: the fraction of pool decisions that differ from the parent's
    steps: int  # `compress` only: the number of optimizer steps
    # Written by `train` and `retrain`; the last two also by `model import --parent` or `--trained-on`:
    config: dict[str, Any]  # the config sections that affect training
    history: int  # the number of annotations in the workspace
    round: int | None  # the latest round that had votes
    adopted: bool  # whether validation passed, regardless of `--adopt`
    reason: str  # why it passed or failed
    # Written by `retrain`:
    change: Sequence[float] | None  # the EER change from the parent, as the fields of `metrics.intervals.Change`
    doubt: LabelIssueDetails | None  # a problem found in the labels
    best: str  # the name of the best model so far, a baseline for the next candidate
    spoof_prior: float | None  # the estimated spoofed fraction of the pool


@dataclass(frozen=True)
class ModelRecord:
    name: str
    kind: str
    fingerprint: str
    parent: str | None
    made_at: datetime
    recipe: str | None
    """A hash of the job, training data, settings and seed. None for an imported model."""
    details: ModelDetails

    @property
    def threshold(self) -> float:
        return float(self.details["threshold"]["value"]) if "threshold" in self.details else 0.0

    @property
    def is_removed(self) -> bool:
        return self.kind == _REMOVED_KIND


def list_models_including_removed(tx: Transaction) -> list[ModelRecord]:
    return [ModelRecord(**row._asdict()) for row in tx.execute(select(models).order_by(models.c.made_at))]


def list_models(tx: Transaction) -> list[ModelRecord]:
    return [record for record in list_models_including_removed(tx) if not record.is_removed]


def get_active_name(tx: Transaction) -> str | None:
    return get_fact(tx, "active_model")


def get_activated_names(tx: Transaction) -> set[str]:
    """Return the names of the models that are or were active."""
    return set(filter(None, [*(get_fact(tx, "activated_models") or ()), get_active_name(tx)]))


def set_active_model(tx: Transaction, name: str) -> None:
    set_fact(tx, "activated_models", sorted(get_activated_names(tx) | {name}))
    set_fact(tx, "active_model", name)


def find_model(tx: Transaction, name: str | None) -> ModelRecord:
    """Return the model called `name`, or the active model if `name` is None."""
    by_name = {record.name: record for record in list_models(tx)}
    if not by_name:
        raise CuratorError("There is no model yet. Run `curator model import FILE` or `curator train`.")
    name = name or get_active_name(tx)
    if name not in by_name:
        raise CuratorError(f"There is no model '{name}'. Choose from: {', '.join(by_name)}.")
    return by_name[name]


def add_model(tx: Transaction, record: ModelRecord, labels: Iterable[tuple[str, str | None, float]] = ()) -> None:
    """Insert `record` and its training `labels`, given as (content key, label, weight)."""
    tx.execute(insert(models).values(asdict(record)))
    rows = ({"model": record.name, "content": key, "label": label, "weight": weight} for key, label, weight in labels)
    for chunk in iter_chunks(rows):
        tx.execute(insert(model_labels), chunk)


def set_details(tx: Transaction, name: str, details: ModelDetails) -> None:
    tx.execute(update(models).where(models.c.name == name).values(details=details))


def set_fingerprint(tx: Transaction, name: str, fingerprint: str) -> None:
    tx.execute(update(models).where(models.c.name == name).values(fingerprint=fingerprint))


def remove_model(tx: Transaction, name: str) -> None:
    """Release `name`. A hidden record stays, since rounds refer to it and descendants inherit its training data."""
    removed_count = sum(record.is_removed for record in list_models_including_removed(tx))
    hidden_name = f"{name} (removed {removed_count + 1})"
    add_model(tx, replace(find_model(tx, name), name=hidden_name, kind=_REMOVED_KIND))
    for column in (models.c.parent, model_labels.c.model, rounds.c.model, items.c.model):
        tx.execute(update(column.table).where(column == name).values({column: hidden_name}))
    tx.execute(delete(models).where(models.c.name == name))
    set_fact(tx, "activated_models", sorted(get_activated_names(tx) - {name}))


def get_training_labels(tx: Transaction, name: str) -> dict[str, tuple[str | None, float]]:
    """Return (label, weight) by content key for the model's own training data, without its ancestors'."""
    rows = tx.execute(select(model_labels).where(model_labels.c.model == name))
    return {row.content: (row.label, row.weight) for row in rows}


def get_set_kinds(tx: Transaction) -> dict[str, tuple[str, bool]]:
    """Return each set's role and known flag by name, including the removed sets that a model may have trained on."""
    return {row.name: (row.role, row.known) for row in tx.execute(select(sets.c.name, sets.c.role, sets.c.known))}


def count_earlier_annotations(tx: Transaction, record: ModelRecord) -> int:
    """Return the length that the annotation history had when the model was stored."""
    query = select(func.count()).select_from(annotations).where(annotations.c.recorded_at <= record.made_at)
    return tx.scalar(query) or 0


def get_ancestry(tx: Transaction, name: str) -> list[ModelRecord]:
    """Return the model, its parent, and so on, including removed models."""
    by_name = {record.name: record for record in list_models_including_removed(tx)}
    ancestry = [by_name[name]]
    while ancestry[-1].parent:
        ancestry.append(by_name[ancestry[-1].parent])
    return ancestry


def find_models_trained_on(tx: Transaction, content_keys: Iterable[str]) -> list[str]:
    """Return the names of the models that trained on any of `content_keys`, directly or through an ancestor."""
    query, key_column = select(model_labels.c.model).distinct(), model_labels.c.content
    direct = {name for chunk in iter_chunks(content_keys) for name in tx.scalars(query.where(key_column.in_(chunk)))}
    names = [record.name for record in list_models(tx)]
    return [name for name in names if any(ancestor.name in direct for ancestor in get_ancestry(tx, name))]
