"""Data checks, similarity search, drift, explanations and DataFrames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from curator import analysis
from curator.rounds.filters import PoolFilters
from curator.workspace.base import Location, Names, WorkspaceBase, to_list, to_location, to_path

if TYPE_CHECKING:
    from pandas import DataFrame

    from curator.analysis.checks.findings import Finding
    from curator.analysis.drift import DriftReport
    from curator.analysis.explanations import SetExplanation, TrialExplanation
    from curator.analysis.similar_trials import SimilarityResult


class AnalysisMethods(WorkspaceBase):
    def check(self) -> list[Finding]:
        """Check the workspace's integrity, then its data.

        Returns:
            Damage, as errors, and leaks, suspect labels and shortcuts, as warnings.
        """
        return analysis.check_workspace(self._context)

    def similar(
        self,
        target: Location,
        *,
        count: int = 20,
        set: Names = (),
        where: Names = (),
        search: int | None = None,
        queue: bool = False,
        heatmaps: bool = True,
        push: bool = True,
    ) -> SimilarityResult:
        """Find the pool trials that are most like a clip.

        Args:
            target: A trial, a recording or an audio file from anywhere. Of several segments, the nearest counts.
            count: How many to find.
            set: Search only these pool sets.
            where: Search only trials that meet these conditions, as in `select`.
            search: Search this many trials, and besides them all that are already scored. Default: 20,000, or 3,000
                where the model has an encoder and no CM to screen with.
            queue: Open a round of them. Trials that are labelled or pending are then skipped.
            heatmaps: Draw a SHAP heatmap for each queued trial.
            push: Send the round to Label Studio, if one is set up.

        Returns:
            The matches, nearest first, and the round if one was opened.
        """
        return analysis.similar_trials.find_similar_trials(
            self._context,
            to_location(target),
            count=count,
            search=search,
            filters=PoolFilters(sets=to_list(set), where=to_list(where)),
            queue=queue,
            heatmaps=heatmaps,
            push=push,
        )

    def drift(self, set: str, *, against: Names = ()) -> DriftReport:
        """Look for kinds of audio in a batch that the active model has not learnt from.

        Args:
            set: The batch.
            against: The sets to compare it with. Default: the model's training data and the pools behind it.

        Returns:
            The batch's new clusters, each with example trials. There are none if it is like the rest.
        """
        return analysis.drift.detect_drift(self._context, set, against=to_list(against))

    def explain(
        self,
        targets: Location | Sequence[Location],
        *,
        models: Names = (),
        output: Location | None = None,
        top: bool = False,
        bands: bool = False,
    ) -> list[TrialExplanation]:
        """Write SHAP figures and arrays.

        Args:
            targets: Trials, recordings, or audio files from anywhere.
            models: Default: the active one. Several are also drawn side by side.
            output: A directory. Default: `explanations/` in the workspace.
            top: Also draw the top 0.2 % of points.
            bands: Also give Shapley values for 1 kHz sub-bands.

        Returns:
            For each trial and model, the score and the files written.
        """
        return analysis.explanations.explain_trials(
            self._context,
            to_list(targets),
            model_names=to_list(models),
            output_directory=to_path(output),
            top=top,
            bands=bands,
        )

    def explain_set(
        self, set: str, *, model: str | None = None, by: str = "attack", clips: int = 10, output: Location | None = None
    ) -> SetExplanation:
        """Summarise where the evidence lies in a set.

        Args:
            set: A set or a role.
            model: A model other than the active one.
            by: The column that groups the trials.
            clips: How many to explain in each group.
            output: A directory. Default: `explanations/` in the workspace.

        Returns:
            Each group's mean evidence, and the figure.
        """
        return analysis.explanations.explain_set(
            self._context, set, model_name=model, by=by, clips_per_group=clips, output_directory=to_path(output)
        )

    def trials(self, set: str | None = None, *, set_aside: bool = False) -> DataFrame:
        """List the trials, in a table that `add` and `label` take back.

        Args:
            set: A set's name or a role. By default, every set.
            set_aside: Include the trials that cannot be used, with the reason in a `set_aside` column.

        Returns:
            A row for each trial: `trial`, `set`, `role`, `recording`, `path`, `audio_channel`, `start`, `end`,
            `seconds` and `label`; for a pool, the label's `probability` and its `votes`; then the columns that came
            with the manifest, as text.
        """
        return analysis.dataframes.build_trials_frame(self._context, set, set_aside=set_aside)

    def embeddings(self, set: str | None = None, *, model: str | None = None, layers: bool = False) -> DataFrame:
        """Give a model's embedding of each trial, computing those that are not cached.

        Args:
            set: A set's name or a role. By default, every set.
            model: By default, the active one.
            layers: Give the pooled inner layers, where the model has them, in place of its last embedding.

        Returns:
            A row for each trial that can be scored, in the order of `trials` and indexed by id, and a numbered
            float32 column for each dimension.
        """
        return analysis.dataframes.build_embeddings_frame(self._context, set, model, layers=layers)
