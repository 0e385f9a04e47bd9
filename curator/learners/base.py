"""The `Learner` protocol and its registry. `model.learner` in the config selects one by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from curator.config import Config
from curator.context import Context
from curator.inference.held_out import HeldOutScores
from curator.inference.pool import PoolIndex
from curator.labels.splits import TrainingData
from curator.metrics.class_prior import ClassPrior
from curator.models.base import Countermeasure, Extractor
from curator.registry import Registry


@dataclass(frozen=True)
class TrainingJob:
    parent: Countermeasure
    """The model to start from. A learner must not modify it."""
    ancestor_name: str
    """The name of `parent` or, if that is not stored, of its latest stored ancestor."""
    data: TrainingData
    index: PoolIndex
    seed: int
    checkpoint: Path
    """A file from which an interrupted job may resume. The caller deletes it."""


@dataclass(frozen=True)
class PoolEstimates:
    """What a probe's fit measures on the pool."""

    held_out: HeldOutScores
    prior: ClassPrior
    detection_rate: float | None
    """The fraction of held-out spoofs that the threshold rejects, or None if too few are known."""


@dataclass(frozen=True)
class CandidateModel:
    model: Countermeasure
    description: str
    labels: list[tuple[str, str | None, float]]
    """The content key, label and weight of each training trial. Unknown data has the label None."""
    estimates: PoolEstimates | None = None
    """Given by a learner that `is_cross_fitted`."""


class Learner(Protocol):
    """Trains the next model for `retrain`, `watch` and `simulate`. A subclass needs only `train_candidate`."""

    is_cross_fitted: bool = False
    """True if candidates come from `fit_probe`, so that its cross-fitted scores are their held-out scores."""

    def train_candidate(self, context: Context, job: TrainingJob) -> CandidateModel:
        """Return a new model. It must not train on `job.data.excluded_keys`, which validate it."""

    def can_train(self, parent: Countermeasure) -> bool:
        """Return whether `parent` is supported. If it is not, the probe learner is used."""
        return True

    def get_feature_sources(self, context: Context, model: Countermeasure) -> list[Extractor]:
        """Return the extractors that `model` uses, or that retraining will add to it, the cheapest first."""
        return model.sources


LEARNERS: Registry[type[Learner]] = Registry(
    "learner",
    "curator.learners",
    {
        "probe": "curator.learners.probe.learner:ProbeLearner",
        "network": "curator.learners.network.learner:NetworkLearner",
        "distillation": "curator.learners.distillation.learner:DistillationLearner",
    },
)


def create_learner(config: Config) -> Learner:
    return LEARNERS[config.model.learner]()
