"""The labelled clips that the active model misjudges at its threshold, by group."""

from collections import defaultdict
from dataclasses import dataclass

from curator.context import Context
from curator.inference.outputs import score_by_content_key
from curator.learners.baselines import ComparedModel
from curator.manifests.scores import ScoreRow
from curator.report.clips import Clip, format_span
from curator.report.page import CLASS_TITLES
from curator.report.scorecard import SetResults
from curator.types import CLASS_NAMES, Trial

MAX_GROUPS = 25  # Display limit on the groups of one column.
_TARGET_CLIP_COUNT = 20  # Resource limit, shared by all sets. Each displayed group gets one clip regardless.


@dataclass(frozen=True)
class GroupMistakes:
    count: int
    clip_indices: list[int]
    """Into `SetMistakes.clips`."""


@dataclass(frozen=True)
class SetMistakes:
    count: int
    clips: list[Clip]
    """By descending distance from the threshold."""
    groups: dict[tuple[str, str], GroupMistakes]
    """By column and value."""


def find_mistakes(context: Context, results: SetResults, active: ComparedModel, set_count: int) -> SetMistakes:
    threshold, scores = active.model.threshold, results.models[-1].scores
    rows = [row for row in scores.rows if CLASS_NAMES[row.score > threshold] != row.label]
    rows.sort(key=lambda row: -abs(row.score - threshold))
    indices_by_group: dict[tuple[str, str], list[int]] = {
        (column, group.name): [] for column, groups in results.breakdowns.items() for group in groups[:MAX_GROUPS]
    }
    for index, row in enumerate(rows):
        for column in results.breakdowns:
            indices_by_group.get((column, row.attributes.get(column, "-")), []).append(index)
    by_class = [[index for index, row in enumerate(rows) if row.label == label] for label in CLASS_NAMES]
    selected = _select_rows([*indices_by_group.values(), *by_class], _TARGET_CLIP_COUNT // set_count)
    trials_by_row = defaultdict(list)
    for trial in scores.trials:
        for name in {trial.recording} if scores.by_recording else {trial.name, trial.parent}:
            trials_by_row[trial.set, name].append(trial)
    clips = []
    for row in (rows[index] for index in selected):
        key = row.attributes["set"], row.attributes["recording"] if scores.by_recording else row.trial
        clips.append(_build_clip(context, results, active, row, trials_by_row[key]))
    clip_indices = {row_index: clip_index for clip_index, row_index in enumerate(selected)}
    groups = {
        group: GroupMistakes(len(indices), [clip_indices[index] for index in indices if index in clip_indices])
        for group, indices in indices_by_group.items()
    }
    return SetMistakes(len(rows), clips, groups)


def _select_rows(groups: list[list[int]], target_count: int) -> list[int]:
    """Return at least one row of each of `groups`, then more of each in turn, up to `target_count` in all."""
    selected: set[int] = set()
    for quota in range(1, max(target_count, 1) + 1):
        for rows in groups:
            has_capacity = quota == 1 or len(selected) < target_count
            if has_capacity and len(selected.intersection(rows)) < min(quota, len(rows)):
                selected.add(next(row for row in rows if row not in selected))
    return sorted(selected)


def _build_clip(
    context: Context, results: SetResults, active: ComparedModel, row: ScoreRow, trials: list[Trial]
) -> Clip:
    segment_scores = score_by_content_key(context, active.model, trials)
    trials = sorted(trials, key=lambda trial: segment_scores.get(trial.content_key, float("inf")))
    margin = row.score - active.model.threshold
    sentences = [
        f"{column}: {value}." for column in results.breakdowns if (value := row.attributes.get(column, "-")) != "-"
    ]
    if len(trials) > 1:
        sentences.append(f"Segments play lowest score first. The heatmap shows the first: {format_span(trials[0])}.")
    if results.is_pool and any(trial.content_key in active.training_labels for trial in trials):
        sentences.append("The margin is from a fit without this recording, and the heatmap from the model that had it.")
    return Clip(
        name=row.trial,
        trials=trials,
        tag=CLASS_TITLES[str(row.label)],
        summary=f"{'accepted' if margin > 0 else 'rejected'}, margin {margin:+.2f}",
        note=" ".join(sentences),
        heatmap_models=(active.name,),
    )
