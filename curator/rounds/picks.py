"""The selection path shared by `select`, `watch` and `simulate`. It reads only the labels that are passed to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from curator import selection
from curator.context import Context
from curator.inference.held_out import read_held_out_scores
from curator.inference.outputs import (
    CachedFeatures,
    compute_missing_outputs,
    read_scores,
    require_scored_trials,
    score_trial_keys,
)
from curator.learners.estimator_fitting import ModelConfidence
from curator.models.base import Countermeasure
from curator.progress import format_count, log_info
from curator.rounds.initial_design import MAX_DESIGN_TRIALS, compute_design_embeddings, get_design_extractors
from curator.rounds.scope import SelectionScope
from curator.rounds.shortlist import compute_shortlist_mask
from curator.store import catalog
from curator.trials.audio_files import filter_available_trials
from curator.trials.leakage import compute_leakage_mask
from curator.types import Bools, Ints, Trial

T = TypeVar("T")

_AUDIT_FRACTION_WITHOUT_DEV = 0.1  # heuristic: the default `--audit` if there is no dev set
_MAX_LABELLED_TRIALS = 2000  # time limit: labelled trials passed to a strategy, since imported labels are unbounded
_NOT_TAKEN = -9  # differs from every class index, `PENDING` and `UNUSABLE`


@dataclass(frozen=True)
class SelectedTrial:
    trial: Trial
    kind: str
    score: float
    confidence: float
    reason: str


@dataclass(frozen=True)
class WavePlan:
    selected_trials: list[SelectedTrial]
    available_count: int
    considered_count: int


def get_audit_fraction(context: Context) -> float:
    """Return the fraction of a budget to sample uniformly. Without a dev set, only that sample can validate a model."""
    if isinstance(fraction := context.config.selection.audit, float):
        return fraction
    with context.db.read() as tx:
        dev_sets = [info for info in catalog.list_sets(tx) if info.role == "dev"]
    has_dev = any(info.bonafide for info in dev_sets) and any(info.spoof for info in dev_sets)
    return 0.0 if has_dev else _AUDIT_FRACTION_WITHOUT_DEV


def interleave_randomly(first: list[T], second: list[T], rng: np.random.Generator) -> list[T]:
    """Merge two lists at random positions, preserving the order within each."""
    from_second = rng.permutation(len(first) + len(second)) < len(second)
    iterators = iter(first), iter(second)
    return [next(iterators[int(index)]) for index in from_second]


def select_trials(
    context: Context,
    model_name: str,
    model: Countermeasure,
    scope: SelectionScope,
    taken_classes: Mapping[str, int],
    budget: int,
    seed: int,
    training_trials: list[Trial] | None = None,
) -> WavePlan:
    """Select up to `budget` trials of `scope`: the random sample, interleaved with the strategy's picks.

    `taken_classes` maps the content key of each labelled or queued trial to its class index, `PENDING` or `UNUSABLE`.
    `training_trials` is the training data of a model that is not stored in the workspace.
    """
    strategy, taken_count = context.config.selection.strategy, len(taken_classes)
    selection.STRATEGIES[strategy]  # an unknown name fails before any audio is scored
    estimator = ModelConfidence(context, context.config.selection.estimator, model_name, model, training_trials)
    rng = np.random.default_rng([seed, taken_count])  # later rounds get a new random stream from the same seed
    selector = _TrialSelector(context, model, estimator, scope, taken_classes, rng)
    available_count = int(selector.get_available_mask().sum())
    count, fraction = min(budget, available_count), get_audit_fraction(context)
    # Round the cumulative count, so that small waves add up to the fraction too.
    sample = selector.select(round((taken_count + count) * fraction) - round(taken_count * fraction), "audit", "random")
    picks = selector.select(count - len(sample), "pick", strategy)
    if selector.leak_count:
        log_info(f"Skipped {format_count(selector.leak_count, 'pool trial')} with the same sound as dev or test audio.")
    elif available_count:
        require_scored_trials(len(sample) + len(picks), "the pool's free trials")
    return WavePlan(interleave_randomly(picks, sample, rng), available_count, selector.considered or available_count)


class _TrialSelector:
    """Runs a strategy repeatedly until enough of its proposals are usable and within their quotas."""

    def __init__(
        self,
        context: Context,
        model: Countermeasure,
        estimator: ModelConfidence,
        scope: SelectionScope,
        taken_classes: Mapping[str, int],
        rng: np.random.Generator,
    ) -> None:
        self._context, self._model, self._estimator, self._scope, self._rng = context, model, estimator, scope, rng
        self._keys, self._is_rejected = scope.index.trial_keys, np.zeros(len(scope.allowed), bool)
        self._classes, rows = np.full(len(scope.allowed), _NOT_TAKEN, np.int8), scope.index.find_rows(taken_classes)
        self._classes[rows[rows >= 0]] = np.array(list(taken_classes.values()), int)[rows >= 0]
        self.considered = self.leak_count = 0

    def get_available_mask(self) -> Bools:
        return (self._classes == _NOT_TAKEN) & ~self._is_rejected & self._scope.is_eligible()

    def select(self, count: int, kind: str, strategy: str) -> list[SelectedTrial]:
        selected, proposal_count = list[SelectedTrial](), count
        while len(selected) < count and (available := self.get_available_mask()).any():
            if strategy == "random":  # sample the whole pool, since a shortlist is biased; only the sample is scored
                rows = self._rng.choice(np.flatnonzero(available), min(proposal_count, available.sum()), replace=False)
                audit_reason = "part of the random sample, which measures error on the pool"
                reasons = dict.fromkeys(rows.tolist(), audit_reason if kind == "audit" else "drawn at random")
            else:
                reasons = self._propose_rows(available, proposal_count, count, strategy)
            selected += self._accept_proposals(reasons, count - len(selected), kind)
            # Request more in each pass, so that a pool of mostly rejected trials takes few passes.
            missing_count = count - len(selected)
            proposal_count = max(missing_count, 2 * (proposal_count if len(selected) < count / 2 else missing_count))
        return selected

    def _propose_rows(self, available: Bools, count: int, budget: int, strategy: str) -> dict[int, str]:
        """Run `strategy` on a shortlist of the `available` rows, and return the reason for each row that it picks."""
        context, model, taken_rows = self._context, self._model, np.flatnonzero(self._classes != _NOT_TAKEN)
        extractors = get_design_extractors(context, model, strategy=strategy, budget=budget)
        shortlist = available  # a review list must not miss a trial
        if strategy != "lowest-score":
            arguments = self._keys, available, len(taken_rows), budget, extractors
            shortlist = compute_shortlist_mask(context, model, *arguments)
        shortlist_rows = np.flatnonzero(shortlist)[: MAX_DESIGN_TRIALS if extractors else None]
        rows = np.concatenate([taken_rows[:_MAX_LABELLED_TRIALS], shortlist_rows])
        keys = self._keys[rows]
        if extractors:  # they include the model, so each clip is decoded once for all of them
            CachedFeatures(context, extractors, keys)
        lookup = compute_missing_outputs(context, model, keys)
        is_scored = lookup.positions >= 0
        self._is_rejected[rows[~is_scored]] = True
        is_candidate, is_taken = available[rows] & is_scored, ~available[rows] & is_scored
        if not is_candidate.any():
            return {}
        scores, taken_scores = (read_scores(lookup.select_rows(m), model, keys[m])[0] for m in (is_candidate, is_taken))
        confidence = self._estimator.estimate_confidence(scores, keys[is_candidate])
        if extractors:
            embeddings = compute_design_embeddings(context, extractors, keys)
            scores = replace(scores, extras={**scores.extras, "layers": embeddings[is_candidate]})
            taken_scores = replace(taken_scores, extras={**taken_scores.extras, "layers": embeddings[is_taken]})
        held_out, index = read_held_out_scores(context, model, keys.keys), self._scope.index
        pool_scores, labelled_scores = (
            np.where(np.isnan(held_out[mask]), plain.values, held_out[mask])
            for mask, plain in ((is_candidate, scores), (is_taken, taken_scores))
        )
        candidates, taken = rows[is_candidate], rows[is_taken]
        pool = selection.Pool(scores, confidence, index.speech[candidates], index.sides[candidates], pool_scores)
        classes = self._classes[taken].astype(int)
        labelled = selection.Labelled(taken_scores, classes, index.sides[taken], labelled_scores)
        picks, considered = selection.run_strategy(strategy, pool, labelled, count, self._rng)
        self.considered = max(self.considered, considered)
        picked_rows = self._scope.index.find_rows([pick.id.decode() for pick in picks])
        return {int(row): pick.reason for row, pick in zip(picked_rows, picks, strict=True)}

    def _accept_proposals(self, reasons: dict[int, str], max_count: int, kind: str) -> list[SelectedTrial]:
        trials, accepted_rows = self._load_usable_trials(np.array(list(reasons), int)), list[int]()
        for row in trials:
            if len(accepted_rows) < max_count and self._scope.is_eligible(row):
                accepted_rows.append(row)
                self._scope.consume_quota(row)
        rows = np.array(accepted_rows, int)
        scores, is_scored = score_trial_keys(self._context, self._model, self._keys[rows])
        self._is_rejected[rows[~is_scored]], rows = True, rows[is_scored]
        if not len(rows):
            return []
        self._classes[rows] = selection.PENDING
        confidences = self._estimator.estimate_confidence(scores, self._keys[rows])
        return [
            SelectedTrial(trials[row], kind, float(score), float(confidence), reasons[row])
            for row, score, confidence in zip(rows.tolist(), scores.values, confidences, strict=True)
        ]

    def _load_usable_trials(self, rows: Ints) -> dict[int, Trial]:
        """Return the trials by row. Reject those whose file is missing (cached scores outlive it) or in dev or test."""
        with self._context.db.read() as tx:
            trials = self._context.catalog.get_by_id(tx, self._keys.ids[rows].tolist())
        present_ids = np.array([trial.id for trial in filter_available_trials(self._context, trials)], int)
        usable_ids = set(present_ids[~compute_leakage_mask(self._context, present_ids)].tolist())
        self.leak_count += len(present_ids) - len(usable_ids)
        self._is_rejected[rows] = [trial.id not in usable_ids for trial in trials]
        return {row: trial for row, trial in zip(rows.tolist(), trials, strict=True) if trial.id in usable_ids}
