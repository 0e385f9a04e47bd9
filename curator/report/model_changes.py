"""What the active model fixed and broke, as `model diff` lists it."""

from dataclasses import dataclass

from curator.context import Context
from curator.lineage.diff import DecisionChange, ModelDiff, diff_models
from curator.report.clips import Clip, format_span
from curator.report.page import CLASS_TITLES
from curator.store import lineage
from curator.types import Trial

_MAX_UNLABELLED_TRIALS = 1000  # Resource limit on the unlabelled trials that both models score.
_CLIPS_PER_OUTCOME = 2  # Resource limit: each clip needs two heatmaps.


@dataclass(frozen=True)
class ModelChanges:
    diff: ModelDiff
    clips: list[Clip]


def build_model_changes(context: Context, model_name: str) -> ModelChanges | None:
    """Compare `model_name` with its nearest stored ancestor, if any."""
    with context.db.read() as tx:
        ancestors = [record.name for record in lineage.get_ancestry(tx, model_name)[1:] if not record.is_removed]
    if not ancestors:
        return None
    diff = diff_models(context, ancestors[0], model_name, max_unlabelled=_MAX_UNLABELLED_TRIALS)
    changes = [change for outcome in ("broken", "fixed", "unlabelled") for change in _select_changes(diff, outcome)]
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, [change.trial_id for change in changes])
    clips = [_build_clip(diff, change, trial) for change, trial in zip(changes, trials, strict=True)]
    return ModelChanges(diff, clips)


def _select_changes(diff: ModelDiff, outcome: str) -> list[DecisionChange]:
    """Return the largest changes with `outcome`, preferring those that neither model trained on, and then calls."""
    changes = [change for change in diff.changes if change.outcome == outcome]
    by_trial_id: dict[int, DecisionChange] = {}
    for change in sorted(changes, key=lambda change: (change.trained_on, change.level != "call")):
        by_trial_id.setdefault(change.trial_id, change)
    return list(by_trial_id.values())[:_CLIPS_PER_OUTCOME]


def _build_clip(diff: ModelDiff, change: DecisionChange, trial: Trial) -> Clip:
    old_margin, new_margin = change.old_score - diff.old_threshold, change.new_score - diff.new_threshold
    sentences = [
        f"Labelled {CLASS_TITLES[change.label]} in {change.set}." if change.label else f"In {change.set}.",
        f"This is the call's most suspect segment, {format_span(trial)}." if change.level == "call" else "",
        "One of the models trained on it." if change.trained_on else "",
    ]
    return Clip(
        name=change.trial,
        trials=[trial],
        tag=change.outcome,
        summary=f"{CLASS_TITLES[change.old_decision]} \N{RIGHTWARDS ARROW} {CLASS_TITLES[change.new_decision]}, "
        f"margin {old_margin:+.2f} \N{RIGHTWARDS ARROW} {new_margin:+.2f}",
        note=" ".join(filter(None, sentences)),
        heatmap_models=(diff.old, diff.new),
    )
