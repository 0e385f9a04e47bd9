"""`model diff`: the trials and calls on which two models decide differently."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.outputs import score_by_content_key
from curator.inference.stored_models import load_stored_model
from curator.labels.splits import compute_unit_scores
from curator.labels.state import LabelState, read_label_state
from curator.learners.baselines import read_compared_model
from curator.manifests.tables import write_table
from curator.metrics.sign_test import compute_sign_test_p_value
from curator.progress import format_count
from curator.store import catalog
from curator.trials.audio_files import filter_available_trials
from curator.trials.recordings import derive_recording_label, split_bags
from curator.types import CLASS_NAMES, Trial

Level = Literal["trial", "call"]
Outcome = Literal["broken", "fixed", "unlabelled"]


@dataclass(frozen=True)
class DecisionChange:
    level: Level
    trial: str
    """The trial's id, or the call's."""
    set: str
    outcome: Outcome
    label: str | None
    old_decision: str
    new_decision: str
    old_score: float
    new_score: float
    trained_on: bool
    """Either model trained on it, so `fixed` is no evidence of a better model."""
    trial_id: int
    """For a call, this and the span are those of the segment that the rejecting model scores lowest."""
    path: str
    audio_channel: int | None
    start: float
    end: float


@dataclass(frozen=True)
class GroupDiff:
    """The counts for one set, or for those of its trials or calls in which `column` has `value`."""

    level: Level
    set: str
    column: str | None
    value: str | None
    total: int
    fixed: int
    broken: int
    unlabelled: int
    held_out: int
    """The labelled trials or calls for which both models have a held-out score."""
    held_out_fixed: int
    held_out_broken: int
    p_value: float | None
    """Of an exact sign test on the held-out decisions, in which a recording counts once."""


@dataclass(frozen=True)
class ModelDiff:
    old: str
    new: str
    old_threshold: float
    new_threshold: float
    groups: list[GroupDiff]
    changes: list[DecisionChange]
    """Ordered by outcome, then by the new model's distance from its threshold, largest first."""
    notes: list[str]


class _Unit(NamedTuple):
    """One trial or one call."""

    level: Level
    trials: list[Trial]
    label: str | None


class _ComparedUnit(NamedTuple):
    unit: _Unit
    change: DecisionChange | None
    held_out_gain: int | None
    """By held-out scores: 1 if only the new model is right, -1 if only the old one is, else 0."""


class _ModelScores:
    """One model's scores on `trials`, and its held-out scores on those that have labels."""

    def __init__(self, context: Context, name: str, trials: list[Trial], labelled: list[Trial]) -> None:
        record, model = load_stored_model(context, name)
        compared = read_compared_model(context, record.name, model)
        self.name, self.threshold, self.training_keys = record.name, model.threshold, compared.training_labels.keys()
        self.scores = score_by_content_key(context, model, trials)
        self._held_out_scores = compared.compute_held_out_scores(context, labelled)

    def compute_score(self, unit: _Unit) -> float:
        return float(compute_unit_scores([unit.trials], self.scores)[0])

    def decide(self, score: float) -> str:
        return CLASS_NAMES[score > self.threshold]

    def is_right_when_held_out(self, unit: _Unit) -> bool | None:
        if not unit.label or any(trial.content_key not in self._held_out_scores for trial in unit.trials):
            return None
        return self.decide(float(compute_unit_scores([unit.trials], self._held_out_scores)[0])) == unit.label


def diff_models(
    context: Context,
    old_name: str,
    new_name: str,
    *,
    set_names: Sequence[str] = (),
    by: Sequence[str] = (),
    max_unlabelled: int | None = None,
) -> ModelDiff:
    """See `Workspace.diff_models`. Recordings with no label are sampled down to about `max_unlabelled` trials."""
    state = read_label_state(context)
    units = _limit_unlabelled(_load_units(context, state, set_names), max_unlabelled)
    columns = _resolve_columns(units, by)
    trials = [unit.trials[0] for unit in units if unit.level == "trial"]
    labelled = list({trial.id: trial for unit in units if unit.label for trial in unit.trials}.values())
    old, new = (_ModelScores(context, name, trials, labelled) for name in (old_name, new_name))
    scored_keys = old.scores.keys() & new.scores.keys()
    compared = [
        _compare_unit(unit, old, new) for unit in units if all(t.content_key in scored_keys for t in unit.trials)
    ]
    if not compared:
        raise CuratorError(f"No trial has a score from both '{old.name}' and '{new.name}'. Add audio, or try --set.")
    changes = [item.change for item in compared if item.change]
    changes.sort(key=lambda change: (change.outcome, -abs(change.new_score - new.threshold)))
    notes = []
    if unscored_count := sum(trial.content_key not in scored_keys for trial in trials):
        notes.append(f"Left out {format_count(unscored_count, 'trial')} that one of the models could not score.")
    if trained_count := sum(change.trained_on for change in changes if change.label):
        notes.append(
            f"A model trained on {trained_count:,} of the fixed or broken items. The test uses only held-out scores."
        )
    if any(not label.is_trusted for t in labelled if (label := state.consensus.get(t.content_key)) and label.label):
        notes.append("Some of the pool's labels are not trusted. A wrong label swaps fixed and broken.")
    groups = list(_summarize_groups(compared, columns))
    return ModelDiff(old.name, new.name, old.threshold, new.threshold, groups, changes, notes)


def write_changes(path: Path, diff: ModelDiff) -> None:
    write_table(path, [field.name for field in fields(DecisionChange)], map(astuple, diff.changes))


def _load_units(context: Context, state: LabelState, set_names: Sequence[str]) -> list[_Unit]:
    """Return each trial and, in a set that has segmented recordings, each recording."""
    with context.db.read() as tx:
        named = [info for name in set_names for info in catalog.find_sets(tx, name)]
        sets = dict.fromkeys(named or (info for info in catalog.list_sets(tx) if info.role != "train"))
        trials_by_set = {info: context.catalog.list_in_sets(tx, [info]) for info in sets}
    units, pool_bag_keys = [], {key for bag in state.bags for key in bag.contents}
    for info, trials in trials_by_set.items():
        manifest_bag_keys = {trial.content_key for bag in split_bags(trials)[1] for trial in bag}
        by_recording = defaultdict(list)
        for trial in filter_available_trials(context, trials):
            label = None if trial.content_key in manifest_bag_keys else trial.label
            label = (info.role == "pool" and state.get_label(trial.content_key)) or label
            by_recording[trial.recording].append(_Unit("trial", [trial], label))
        has_calls = any(len(segments) > 1 for segments in by_recording.values())
        bag_keys = manifest_bag_keys | pool_bag_keys
        for segments in by_recording.values():
            units += segments
            if has_calls:
                call = [segment.trials[0] for segment in segments]
                has_bag = any(trial.content_key in bag_keys for trial in call)
                label = "spoof" if has_bag else derive_recording_label(segment.label for segment in segments)
                units.append(_Unit("call", call, label))
    return units


def _limit_unlabelled(units: list[_Unit], max_count: int | None) -> list[_Unit]:
    """Keep whole recordings. They are taken in order of digest, which is a uniform sample."""
    if max_count is None:
        return units
    labelled = {unit.trials[0].digest for unit in units if unit.label}
    unlabelled = (unit.trials[0].digest for unit in units if unit.level == "trial")
    kept = labelled.union(sorted(digest for digest in unlabelled if digest not in labelled)[:max_count])
    return [unit for unit in units if unit.trials[0].digest in kept]


def _resolve_columns(units: list[_Unit], by: Sequence[str]) -> list[str]:
    available = {"label", *(column for unit in units for column in unit.trials[0].attributes)}
    columns = [name.lower() for name in by] or [name for name in ("label", "attack") if name in available]
    if missing := [column for column in columns if column not in available]:
        raise CuratorError(f"There is no column '{missing[0]}' for --by. Choose from: {', '.join(sorted(available))}.")
    return columns


def _compare_unit(unit: _Unit, old: _ModelScores, new: _ModelScores) -> _ComparedUnit:
    was_right, is_right = old.is_right_when_held_out(unit), new.is_right_when_held_out(unit)
    held_out_gain = None if was_right is None or is_right is None else is_right - was_right
    old_score, new_score = old.compute_score(unit), new.compute_score(unit)
    old_decision, new_decision = old.decide(old_score), new.decide(new_score)
    if old_decision == new_decision:
        return _ComparedUnit(unit, None, held_out_gain)
    rejecting = new if new_decision == "spoof" else old
    trial = min(unit.trials, key=lambda trial: rejecting.scores[trial.content_key])
    change = DecisionChange(
        level=unit.level,
        trial=trial.recording if unit.level == "call" else trial.name,
        set=trial.set,
        outcome="unlabelled" if not unit.label else "fixed" if new_decision == unit.label else "broken",
        label=unit.label,
        old_decision=old_decision,
        new_decision=new_decision,
        old_score=old_score,
        new_score=new_score,
        trained_on=any(t.content_key in model.training_keys for t in unit.trials for model in (old, new)),
        trial_id=trial.id,
        path=trial.span.location,
        audio_channel=trial.span.channel,
        start=trial.span.start,
        end=trial.end,
    )
    return _ComparedUnit(unit, change, held_out_gain)


def _summarize_groups(compared: list[_ComparedUnit], columns: list[str]) -> Iterator[GroupDiff]:
    """Yield, for each set and level, its total and then its groups."""
    by_section = defaultdict(list)
    for item in compared:
        by_section[item.unit.level, item.unit.trials[0].set].append(item)
    for (level, set_name), section in by_section.items():
        yield _summarize_group(section, level, set_name, None, None)
        for column in columns:
            by_value = defaultdict(list)
            for item in section:
                value = item.unit.label if column == "label" else item.unit.trials[0].attributes.get(column)
                by_value[value or "-"].append(item)
            for value in sorted(by_value.keys() - {"-"}):
                yield _summarize_group(by_value[value], level, set_name, column, value)


def _summarize_group(
    items: list[_ComparedUnit], level: Level, set_name: str, column: str | None, value: str | None
) -> GroupDiff:
    outcomes = Counter(item.change.outcome for item in items if item.change)
    held_out = [item for item in items if item.held_out_gain is not None]
    gains = np.array([item.held_out_gain for item in held_out], int)
    return GroupDiff(
        level=level,
        set=set_name,
        column=column,
        value=value,
        total=len(items),
        fixed=outcomes["fixed"],
        broken=outcomes["broken"],
        unlabelled=outcomes["unlabelled"],
        held_out=len(gains),
        held_out_fixed=int((gains > 0).sum()),
        held_out_broken=int((gains < 0).sum()),
        p_value=compute_sign_test_p_value(gains, [item.unit.trials[0].digest for item in held_out]),
    )
