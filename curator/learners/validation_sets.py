"""Validation sets from the available labels: dev sets, pool labels, labelled calls, or trials of a single class."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np

from curator.context import Context
from curator.labels import splits
from curator.labels.splits import LabelUnit, TrainingData, compute_unit_scores, has_both_classes, take_whole_units
from curator.learners.baselines import ComparedModel
from curator.metrics.validation import ValidationScores, compute_importance_weights
from curator.types import CLASS_NAMES, Floats, Trial

_MIN_SINGLE_CLASS_TRIALS = 10  # trusted trials of one class that form a set of their own; a heuristic
_MAX_TRIALS_PER_LABEL_KIND = 3000  # annotated, trusted or bag trials; encoding a whole archive would take hours


@dataclass(frozen=True)
class ValidationSet:
    name: str
    units: list[LabelUnit]
    role: Literal["dev", "base", "pool"] = "pool"
    noisy: bool = False
    has_selection_bias: bool = False
    """Its trials may have been selected by score, so they are importance-weighted to represent the pool."""

    @property
    def trials(self) -> list[Trial]:
        return list(chain.from_iterable(self.units))


def build_held_out_sets(data: TrainingData) -> list[ValidationSet]:
    return [
        ValidationSet(name, splits.group_into_label_units(trials), "base" if name == splits.HELD_OUT_BASE else "dev")
        for name, trials in data.validation.items()
    ]


def limit_validation_labels(data: TrainingData) -> TrainingData:
    """Return `data` with whole recordings of each label kind, up to about `_MAX_TRIALS_PER_LABEL_KIND` trials."""

    def limit_units(units: Iterable[LabelUnit]) -> list[LabelUnit]:
        return take_whole_units(sorted(units, key=lambda unit: unit[0].digest), _MAX_TRIALS_PER_LABEL_KIND)

    annotated: list[Trial] = []
    for is_trusted in (False, True):
        trials = [trial for trial in data.annotated if (trial.content_key in data.trusted) == is_trusted]
        annotated += chain.from_iterable(limit_units(_group_by_recording(trials)))
    return replace(data, annotated=annotated, bags=limit_units(data.bags))


def build_pool_label_sets(data: TrainingData, unlabelled: Sequence[Trial]) -> list[ValidationSet]:
    """Return the sets that pool labels provide for cross-fitted scores. `unlabelled` is a uniform sample."""
    sets, labelled = [], [voted for trial in data.annotated if (voted := _apply_majority_label(data, trial)).label]
    if data.bags and (bonafide_calls := _find_bonafide_calls(labelled)):
        spoofed_calls = [[replace(trial, label="spoof") for trial in bag] for bag in data.bags]
        sets.append(ValidationSet("labelled calls", bonafide_calls + spoofed_calls))
        call_keys = {trial.content_key for call in bonafide_calls for trial in call}
        labelled = [trial for trial in labelled if trial.content_key not in call_keys]
    # Trusted trials of one class may come from few speakers, so they must not represent it among the other labels.
    trusted = [trial for trial in labelled if trial.content_key in data.trusted]
    single_class = trusted if len(trusted) >= _MIN_SINGLE_CLASS_TRIALS and not has_both_classes(trusted) else []
    remaining = [trial for trial in labelled if trial.content_key not in data.trusted] if single_class else labelled
    if has_both_classes(remaining):
        noisy = any(trial.content_key not in data.trusted for trial in remaining)
        units = [[trial] for trial in remaining]
        sets.append(ValidationSet("pool labels", units, noisy=noisy, has_selection_bias=True))
    elif not single_class and not sets:
        single_class = remaining or [replace(trial, label="spoof") for bag in data.bags for trial in bag]
    # A round selects low scores, so its bona fide picks are a biased sample that scores below the unlabelled trials.
    single_class = [trial for trial in single_class if trial.label == "spoof" or trial.content_key not in data.picked]
    return sets + ([_build_single_class_set(single_class, unlabelled)] if single_class else [])


def _apply_majority_label(data: TrainingData, trial: Trial) -> Trial:
    """Relabel `trial` by majority vote. The consensus uses the active model's scores, and so would favour it."""
    votes = data.votes.get(trial.content_key)
    if trial.content_key in data.trusted or not votes:
        return trial
    vote_margin = votes.count("bonafide") - votes.count("spoof")
    return replace(trial, label=CLASS_NAMES[vote_margin > 0] if vote_margin else None)


def _group_by_recording(trials: Sequence[Trial]) -> list[LabelUnit]:
    recordings = defaultdict(list)
    for trial in trials:
        recordings[trial.digest].append(trial)
    return list(recordings.values())


def _find_bonafide_calls(trials: Sequence[Trial]) -> list[LabelUnit]:
    calls = _group_by_recording(trials)
    return [call for call in calls if len(call) > 1 and all(trial.label == "bonafide" for trial in call)]


def _build_single_class_set(labelled: Sequence[Trial], unlabelled: Sequence[Trial]) -> ValidationSet:
    """Use `unlabelled` as the missing class. That shrinks every model's AUROC equally (Menon et al., 2015)."""
    is_bonafide = labelled[0].label == "bonafide"
    opposite = [replace(trial, label=CLASS_NAMES[not is_bonafide]) for trial in unlabelled]
    name = f"known-{'real' if is_bonafide else 'spoofed'} and unlabelled trials"
    return ValidationSet(name, [[trial] for trial in (*labelled, *opposite)], noisy=True)


def build_pseudo_labelled_set(withheld: Sequence[Trial], teacher_scores: Mapping[str, float]) -> ValidationSet:
    """Label `withheld` by a probe's cross-fitted `teacher_scores`, for a learner too slow to be cross-fitted."""
    scored = [trial for trial in withheld if trial.content_key in teacher_scores]
    units = [[replace(trial, label=CLASS_NAMES[teacher_scores[trial.content_key] > 0])] for trial in scored]
    return ValidationSet("model-labelled pool trials", units, noisy=True)


def score_validation_set(
    context: Context,
    validation: ValidationSet,
    candidate_scores: Mapping[str, float],
    baselines: Sequence[ComparedModel],
    *,
    pool: Sequence[Trial] = (),
) -> ValidationScores:
    """`candidate_scores` are by content key, `baselines[0]` is the active model, and `pool` is a uniform sample."""
    units, trials, scores, weights = validation.units, validation.trials, {}, {}
    for baseline in baselines:
        scores[baseline.name] = compute_unit_scores(units, baseline.compute_held_out_scores(context, trials))
        if validation.has_selection_bias:
            weights[baseline.name] = _compute_weights(context, baseline, scores[baseline.name], pool)
    first_trials, active_labels = [unit[0] for unit in units], baselines[0].training_labels if baselines else {}
    return ValidationScores(
        name=validation.name,
        classes=splits.get_class_indices(first_trials),
        groups=splits.compute_recording_groups(first_trials),
        candidate=compute_unit_scores(units, candidate_scores),
        baselines=scores,
        role=validation.role,
        noisy=validation.noisy,
        weights=weights,
        new_mask=np.array([active_labels.get(trial.content_key) != trial.label for trial in first_trials], bool),
    )


def _compute_weights(context: Context, baseline: ComparedModel, scores: Floats, pool: Sequence[Trial]) -> Floats:
    weights, is_scored = np.ones(len(scores)), ~np.isnan(scores)
    if is_scored.any():
        pool_scores = np.array(list(baseline.compute_held_out_scores(context, pool).values()))
        weights[is_scored] = compute_importance_weights(scores[is_scored], pool_scores)
    return weights
