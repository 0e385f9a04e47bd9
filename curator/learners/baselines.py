"""The baseline models that a candidate is compared with, and their held-out scores."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from curator.context import Context
from curator.inference.held_out import read_held_out_scores
from curator.inference.outputs import score_by_content_key
from curator.inference.stored_models import load_stored_model
from curator.models.base import Countermeasure
from curator.store import lineage
from curator.store.arrays import to_key_array
from curator.types import Trial


@dataclass(frozen=True)
class ComparedModel:
    name: str
    model: Countermeasure
    training_labels: Mapping[str, str | None] = field(default_factory=dict)
    """By content key: the labels that the model or an ancestor trained on in this workspace."""

    def compute_held_out_scores(self, context: Context, trials: Sequence[Trial]) -> dict[str, float]:
        """Return scores by content key. A training trial has one only if the model was cross-fitted."""
        keys = [trial.content_key for trial in trials]
        values = read_held_out_scores(context, self.model, to_key_array(keys)).tolist()
        cross_fitted = {key: value for key, value in zip(keys, values, strict=True) if not math.isnan(value)}
        remaining = [trial for trial in trials if trial.content_key not in cross_fitted]
        unseen = [trial for trial in remaining if trial.content_key not in self.training_labels]
        return cross_fitted | score_by_content_key(context, self.model, unseen)


@dataclass(frozen=True)
class BaselineModels:
    """A candidate is also compared with `best` and `imported`, so that small regressions cannot accumulate."""

    active: ComparedModel
    best: ComparedModel
    imported: ComparedModel
    """The oldest ancestor of `active` that has not been removed."""

    @classmethod
    def from_single_model(cls, name: str, model: Countermeasure) -> Self:
        return cls(*[ComparedModel(name, model)] * 3)

    @property
    def baselines(self) -> list[ComparedModel]:
        """The distinct models, `active` first."""
        return list({model.name: model for model in (self.active, self.best, self.imported)}.values())


def read_compared_model(context: Context, name: str, model: Countermeasure) -> ComparedModel:
    with context.db.read() as tx:
        history = [lineage.get_training_labels(tx, record.name) for record in reversed(lineage.get_ancestry(tx, name))]
    return ComparedModel(name, model, {key: label for labels in history for key, (label, _) in labels.items()})


def read_baseline_models(context: Context) -> BaselineModels:
    with context.db.read() as tx:
        active, records = lineage.find_model(tx, None), lineage.list_models(tx)
        ancestry = [record for record in lineage.get_ancestry(tx, active.name) if not record.is_removed]
    stored_names = {record.name for record in records}
    best_names = [name for record in records if (name := record.details.get("best", "")) in stored_names]
    names = active.name, best_names[-1] if best_names else active.name, ancestry[-1].name
    models = {
        name: read_compared_model(context, name, load_stored_model(context, name)[1]) for name in dict.fromkeys(names)
    }
    return BaselineModels(*(models[name] for name in names))
