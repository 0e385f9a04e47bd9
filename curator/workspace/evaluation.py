"""Measuring models and score files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from curator import evaluation
from curator.workspace.base import Location, Names, WorkspaceBase, to_list, to_location, to_path
from curator.workspace.evaluation_options import MetricOptions, normalize_metric_options

if TYPE_CHECKING:
    from curator.evaluation.estimators import EstimatorComparison
    from curator.evaluation.measures import Evaluation
    from curator.evaluation.prevalence import Prevalence


class EvaluationMethods(WorkspaceBase):
    def evaluate(
        self, set: Names = (), *, model: str | None = None, windows: bool = True, **options: Unpack[MetricOptions]
    ) -> Evaluation:
        """Measure a model.

        Args:
            set: Sets or roles, taken together. By default test, or else dev, or else the pool's own labels.
            model: By default the active one.
            windows: With `by_recording`, also score windows within segments, as `predict` does.
            options: See `MetricOptions`.

        Returns:
            The measures, and in `notes` their caveats.
        """
        return evaluation.labelled_sets.evaluate_sets(
            self._context, to_list(set), model, windows=windows, **normalize_metric_options(**options)
        )[0]

    def prevalence(self, set: Names = (), *, by_recording: bool = False, model: str | None = None) -> Prevalence:
        """Estimate the spoofed fraction of a set, from its labels so far and a model's ranking of the rest.

        Args:
            set: Sets or roles, taken together. By default the pool.
            by_recording: Count whole recordings. One is spoofed if any part of it is.
            model: By default the active one.

        Returns:
            The fraction as `estimate`, and its 95 % interval as `low` and `high`.
        """
        return evaluation.prevalence.estimate_set_prevalence(self._context, to_list(set), model, by_recording)

    def compare_estimators(
        self, set: Names = (), *, model: str | None = None, estimators: Names = (), output: Location | None = None
    ) -> EstimatorComparison:
        """Measure how well confidence tells the known sets from the unknown ones.

        Args:
            set: Sets or roles. By default test, or else dev.
            model: By default the active one.
            estimators: By default all that suit the model.
            output: Where to draw the figure. By default in `reports/`.

        Returns:
            Each estimator's AUROC, AUPR and effect on the EER, and the figure's path.
        """
        return evaluation.estimators.compare_estimators(
            self._context, to_list(set), model, to_list(estimators), to_path(output)
        )


def evaluate_scores(
    scores: Location,
    keys: Location | None = None,
    *,
    bonafide_is: int | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sample_rate: int | None = None,
    **options: Unpack[MetricOptions],
) -> Evaluation:
    """Measure a score file. This needs no workspace.

    Args:
        scores: The score file.
        keys: A protocol, table or directory that gives the labels, if the score file does not.
        bonafide_is: Where labels are 0 and 1: which is bona fide.
        columns: Which column has each role, where the headers do not say.
        encoding: The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        sample_rate: The rate in Hz, if the keys' `start` and `end` count samples.
        options: See `MetricOptions`.

    Returns:
        The measures, of the scores as they are.
    """
    return evaluation.score_files.evaluate_scores(
        Path(to_location(scores)),
        to_path(keys),
        bonafide_is=bonafide_is,
        columns=columns,
        encoding=encoding,
        sample_rate=sample_rate,
        **normalize_metric_options(**options),
    )
