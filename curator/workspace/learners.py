"""Training and distilling models."""

from __future__ import annotations

from typing import TYPE_CHECKING

from curator import annotation, learners
from curator.workspace.base import WorkspaceBase

if TYPE_CHECKING:
    from curator.learners.distillation.compress import CompressionResult
    from curator.learners.training import TrainingResult


class LearnersMethods(WorkspaceBase):
    def train(self, *, seed: int = 0, name: str | None = None, adopt: bool = False) -> TrainingResult:
        """Train the configured network from scratch, and adopt it if it is the first or measures as well.

        Args:
            seed: The same seed gives the same model.
            name: By default, the network's.
            adopt: Make it active regardless of validation.

        Returns:
            The new model, whether it was adopted and why, and its EER on each validation set.
        """
        return learners.training.train_model(self._context, seed=seed, name=name, adopt=adopt)

    def retrain(
        self, *, seed: int = 0, name: str | None = None, pull: bool = True, adopt: bool = False
    ) -> TrainingResult:
        """Train a candidate from the active model and all labels, and adopt it if it passes validation.

        Args:
            seed: The same seed gives the same model.
            name: By default, its kind and its number of labels.
            pull: Fetch labels from Label Studio first, if a server is set up.
            adopt: Make it active regardless of validation.

        Returns:
            The candidate, whether it was adopted and why, and its EER beside the active model's.
        """
        if pull:
            annotation.sync.pull_if_available(self._context)
        return learners.training.retrain_model(self._context, seed=seed, name=name, adopt=adopt)

    def compress_model(
        self, name: str | None = None, *, teacher: str | None = None, seed: int = 0
    ) -> CompressionResult:
        """Distil a model into a small network. The active model stays active, and an interrupted run resumes.

        Args:
            name: A name for the small model. By default, the teacher's with `-small`.
            teacher: A model other than the active one.
            seed: The same seed gives the same model.

        Returns:
            Its name, and its error beside the teacher's on data that it did not train on.
        """
        return learners.distillation.compress.compress_model(self._context, name=name, teacher=teacher, seed=seed)
