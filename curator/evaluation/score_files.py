"""`evaluate --scores`: error metrics of a score file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from curator.errors import CuratorError
from curator.evaluation.keys import JoinedScores, join_keys
from curator.evaluation.measures import Evaluation, EvaluationOptions, evaluate_rows, select_subset
from curator.manifests.scores import read_scores
from curator.types import CLASS_NAMES


def evaluate_scores(
    scores_path: Path,
    keys_path: Path | None,
    *,
    bonafide_is: int | None,
    columns: Mapping[str, str] | None,
    encoding: str | None = None,
    sample_rate: int | None = None,
    **options: Unpack[EvaluationOptions],
) -> Evaluation:
    if keys_path is None:
        joined = _read_labelled_scores(scores_path, bonafide_is, columns, encoding, options.get("subset"))
    else:
        joined = join_keys(
            scores_path,
            keys_path,
            bonafide_is=bonafide_is,
            columns=columns,
            encoding=encoding,
            sample_rate=sample_rate,
            subset=options.get("subset"),
        )
    for path, counts in joined.row_counts.items():
        counts.log_summary(path)
    if unscored := [row.trial for row in joined.rows if math.isnan(row.score) and row.label in CLASS_NAMES]:
        raise CuratorError(
            f"{scores_path} has no score for {len(unscored):,} of the {len(joined.rows):,} trials in {keys_path}, "
            f"such as '{unscored[0]}'. Score them, or remove them from the keys."
        )
    options["subset"] = joined.subset
    return replace(evaluate_rows(joined.rows, **options), row_counts=joined.row_counts)


def _read_labelled_scores(
    path: Path, bonafide_is: int | None, columns: Mapping[str, str] | None, encoding: str | None, subset: str | None
) -> JoinedScores:
    rows = read_scores(path, bonafide_is, columns=columns, encoding=encoding)
    if not any(row.label for row in rows):
        raise CuratorError(f"{path} has no labels. Name a protocol or a table of them with --keys.")
    selected, subset = select_subset(rows, subset)
    selected_rows = {row.row for row in selected}
    for row in rows:
        if row.row not in selected_rows:
            rows.counts.exclude_row(row.row, "in another subset", was_used=True)
        elif row.label not in CLASS_NAMES:
            reason = f"labelled {row.label}" if row.label else "with a blank label"
            rows.counts.exclude_row(row.row, reason, was_used=True)
    return JoinedScores(selected, subset, {str(path): rows.counts})
