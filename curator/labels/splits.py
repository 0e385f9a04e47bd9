"""Training and validation splits."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Self

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.labels.spoofed_spans import find_partly_spoofed_keys
from curator.labels.state import LabelState, read_label_state
from curator.progress import format_count, log_info
from curator.store import catalog
from curator.store.catalog import SetInfo, TrialCatalog
from curator.store.database import Transaction
from curator.trials.leakage import compute_leakage_mask
from curator.trials.recordings import compute_recording_score, split_bags
from curator.types import CLASS_NAMES, Floats, Ints, Trial

HELD_OUT_BASE = "held-out base"
_HELD_OUT_FRACTION = 0.15  # of each class's base recordings, kept for validation; a heuristic
_MIN_HELD_OUT = 5  # recordings per class; a heuristic lower bound on a useful validation set
_MAX_HELD_OUT = 500  # recordings per class; limits the time that validation takes
_SINGLE_VOTE_MARGIN = 0.5  # 2p - 1 for one vote at the prior recall of 0.75; a label with this margin has weight 1
_MIN_RECORDING_GROUPS = 10  # with fewer recordings, group by time block instead; a heuristic
_BLOCK_SECONDS = 30  # the length of such a block; a heuristic

LabelUnit = list[Trial]
"""The trials that one label covers: a single trial, or the segments of a call."""


def get_class_indices(trials: Sequence[Trial]) -> Ints:
    return np.array([CLASS_NAMES.index(trial.label or "") for trial in trials], int)


def deduplicate_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trial with the lowest id for each content key, sorted by content key."""
    by_key = {trial.content_key: trial for trial in sorted(trials, key=lambda trial: trial.id, reverse=True)}
    return [by_key[key] for key in sorted(by_key)]


def sample_trials(trials: Iterable[Trial], max_count: int) -> list[Trial]:
    """Return a uniform sample. It needs no seed, since content keys are hashes."""
    return deduplicate_trials(trials)[:max_count]


def sample_per_class(trials: Sequence[Trial], max_count: int) -> list[Trial]:
    by_class = ([trial for trial in trials if trial.label == label] for label in CLASS_NAMES)
    return [trial for members in by_class for trial in sample_trials(members, max_count)]


def has_both_classes(trials: Iterable[Trial], min_count: int = 1) -> bool:
    labels = [trial.label for trial in trials]
    return all(labels.count(name) >= min_count for name in CLASS_NAMES)


def group_into_label_units(trials: Iterable[Trial]) -> list[LabelUnit]:
    """Group `trials` by manifest row. A segmented call that is labelled spoofed may have bona fide segments."""
    units = defaultdict(list)
    for trial in trials:
        units[trial.set, trial.parent].append(trial)
    return list(units.values())


def group_by_recording(trials: Sequence[Trial]) -> list[LabelUnit]:
    """Group `trials` as `compute_recording_groups` numbers them."""
    groups = defaultdict(list)
    for group, trial in zip(compute_recording_groups(trials).tolist(), trials, strict=True):
        groups[group].append(trial)
    return list(groups.values())


def take_whole_units(units: Sequence[LabelUnit], trial_count: int) -> list[LabelUnit]:
    """Return the shortest prefix of `units` that has at least `trial_count` trials, or all of them."""
    offsets = accumulate(map(len, units), initial=0)
    return [unit for unit, offset in zip(units, offsets, strict=False) if offset < trial_count]


def compute_unit_scores(units: Sequence[LabelUnit], scores: Mapping[str, float]) -> Floats:
    """Return one score per unit, from `scores` by content key. It is NaN if none of the unit's trials has a score."""

    def aggregate_scores(unit: LabelUnit) -> float:
        scored = [trial for trial in unit if trial.content_key in scores]
        values = np.array([scores[trial.content_key] for trial in scored])
        return compute_recording_score(values, [trial.span.channel for trial in scored]) if scored else np.nan

    return np.array(list(map(aggregate_scores, units)))


def compute_recording_groups(trials: Sequence[Trial]) -> Ints:
    """Return each trial's recording index. Few recordings are split into time blocks, so that some can be held out."""
    keys = [trial.digest for trial in trials]
    if len(set(keys)) < _MIN_RECORDING_GROUPS:
        keys = [f"{trial.digest} {trial.span.start // _BLOCK_SECONDS}" for trial in trials]
    return np.unique(np.array(keys, str), return_inverse=True)[1]


@dataclass(frozen=True)
class TrainingData:
    """The data that a learner may use. The mappings and sets hold content keys."""

    base: list[Trial]
    """T1: the known train sets, without the held-out recordings."""
    annotated: list[Trial]
    """Pool trials, with their consensus labels."""
    unknown: list[Trial]
    """Train sets added with --unknown, as in T2 and T3."""
    validation: dict[str, list[Trial]]
    """Never trained on: each dev set, and held-out base data."""
    bags: list[list[Trial]] = field(default_factory=list)
    """The segments of each recording labelled spoofed. At least one of them is spoofed."""
    probabilities: Mapping[str, float] = field(default_factory=dict)
    """Each annotated trial's consensus probability of bona fide."""
    votes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each annotator's verdict on an annotated trial."""
    trusted: frozenset[str] = frozenset()
    """Annotated trials whose label comes from their provenance, not from listening."""
    random_sample: frozenset[str] = frozenset()
    """Trials that were drawn at random from the pool. Their labels train like any others."""
    picked: frozenset[str] = frozenset()
    """Trials that a round queued. Other labels were imported, and may have been chosen for their class."""
    gold_answers: tuple[bool, ...] = ()
    """Whether each vote on a gold item was correct."""
    withheld: frozenset[str] = frozenset()
    """Pool trials that will validate this fit, or that enclose a spoofed span. It must not train on them at all."""

    def get_weight(self, trial: Trial) -> float:
        """Return the sample weight: proportional to 2p - 1 for a label that is correct with probability p, up to 1."""
        return min(1.0, abs(2 * self.probabilities.get(trial.content_key, 1.0) - 1) / _SINGLE_VOTE_MARGIN)

    @property
    def pool_trials(self) -> list[Trial]:
        """The annotated trials and the segments of the bags."""
        return [*self.annotated, *chain.from_iterable(self.bags)]

    @property
    def excluded_keys(self) -> set[str]:
        """The content keys that must not be used as unlabelled training data."""
        return {trial.content_key for trials in self.validation.values() for trial in trials} | self.withheld

    @property
    def dev(self) -> list[Trial]:
        """The trials for choosing between epochs: the dev sets, or else the held-out base data."""
        dev_trials = [trial for name, trials in self.validation.items() if name != HELD_OUT_BASE for trial in trials]
        return dev_trials or self.validation.get(HELD_OUT_BASE, [])

    def split_validation(self) -> tuple[Self, Self]:
        """Return copies with disjoint halves of each validation set: to choose an epoch, and to judge it."""
        halves: tuple[dict[str, list[Trial]], ...] = {}, {}
        for name, trials in self.validation.items():
            digests = list(dict.fromkeys(trial.digest for trial in sorted(trials, key=lambda t: (t.label, t.digest))))
            for half, selected in zip(halves, (set(digests[::2]), set(digests[1::2])), strict=True):
                half[name] = [trial for trial in trials if trial.digest in selected]
        return replace(self, validation=halves[0]), replace(self, validation=halves[1])

    def withhold_trials(self, content_keys: Collection[str]) -> Self:
        """Return a copy for a fit that must not see the pool trials with `content_keys`."""
        withheld = self.withheld.union(content_keys)
        return replace(
            self,
            annotated=[trial for trial in self.annotated if trial.content_key not in withheld],
            bags=[bag for bag in self.bags if withheld.isdisjoint(trial.content_key for trial in bag)],
            withheld=withheld,
        )

    def with_consensus_labels(self, trials: Iterable[Trial], state: LabelState) -> Self:
        """Return a copy in which `annotated` holds those pool `trials` that `state` labels, with their votes."""
        annotated = deduplicate_trials(_apply_consensus_labels(trials, state))
        by_key = {trial.content_key: state.consensus[trial.content_key] for trial in annotated}
        return replace(
            self,
            annotated=annotated,
            probabilities={
                key: consensus.probability if consensus.label == "bonafide" else 1 - consensus.probability
                for key, consensus in by_key.items()
            },
            votes={key: [vote.verdict for vote in consensus.votes] for key, consensus in by_key.items()},
            trusted=frozenset(key for key, consensus in by_key.items() if consensus.is_trusted),
            random_sample=state.random_sample_keys,
            picked=frozenset(item.content_key for item in state.items),
            gold_answers=tuple(state.grade_gold_answers()),
        )

    def compute_digest(self) -> str:
        def to_row(trial: Trial) -> tuple[object, ...]:
            probability = round(self.probabilities.get(trial.content_key, 1.0), 2)
            return trial.content_key, trial.label, probability, trial.content_key in self.trusted

        groups = (self.base, self.annotated, self.unknown, *self.validation.values(), *self.bags)
        return hashlib.sha256(json.dumps([list(map(to_row, group)) for group in groups]).encode()).hexdigest()


def _apply_consensus_labels(trials: Iterable[Trial], state: LabelState) -> list[Trial]:
    return [replace(trial, label=label) for trial in trials if (label := state.get_label(trial.content_key))]


def _load_pool_trials(trial_catalog: TrialCatalog, tx: Transaction, content_keys: Iterable[str]) -> list[Trial]:
    pool_names = {info.name for info in catalog.list_sets(tx) if info.role == "pool"}
    trials = trial_catalog.find_by_column(tx, "content", content_keys)
    return [trial for trial in trials if trial.set in pool_names and not trial.problem]


def load_annotated_trials(context: Context, tx: Transaction, state: LabelState) -> list[Trial]:
    """Return the labelled pool trials with `label` set. A trial whose audio was replaced since has no label."""
    return _apply_consensus_labels(_load_pool_trials(context.catalog, tx, state.consensus), state)


def _load_pool_bags(trial_catalog: TrialCatalog, tx: Transaction, state: LabelState) -> list[list[Trial]]:
    trials = _load_pool_trials(trial_catalog, tx, (key for bag in state.bags for key in bag.contents))
    by_key = {trial.content_key: trial for trial in trials}
    return [[by_key[key] for key in bag.contents if key in by_key] for bag in state.bags]


def load_training_data(context: Context) -> TrainingData:
    with context.db.read() as tx:
        state, sets = read_label_state(context, tx), catalog.list_sets(tx)
        dev_sets = {info.name: context.catalog.list_in_sets(tx, [info]) for info in sets if info.role == "dev"}
        train_sets = [info for info in sets if info.role == "train"]
        train = [(info.known, trial) for info in train_sets for trial in context.catalog.list_in_sets(tx, [info])]
        annotated, bags = load_annotated_trials(context, tx, state), _load_pool_bags(context.catalog, tx, state)
        evaluation_digests = catalog.get_held_out_digests(tx)
        partly_spoofed = find_partly_spoofed_keys(context, tx, state)
    known, known_bags = split_bags([trial for is_known, trial in train if is_known])
    unknown, unknown_bags = split_bags([trial for is_known, trial in train if not is_known])
    bags += [[replace(trial, label=None) for trial in bag] for bag in known_bags + unknown_bags]
    excluded_keys = _find_leaked_keys(context, [*known, *annotated, *unknown, *chain(*bags)], evaluation_digests)
    validation = _build_dev_sets(dev_sets)
    held_out = _select_held_out(deduplicate_trials(trial for trial in known if trial.content_key not in excluded_keys))
    if held_out:
        validation[HELD_OUT_BASE] = held_out
    held_out_digests = {trial.digest for trial in held_out}

    def is_allowed(trial: Trial) -> bool:
        return trial.digest not in held_out_digests and trial.content_key not in excluded_keys

    # A bag that loses a segment may no longer contain a spoof.
    bags = [bag for bag in bags if bag and all(map(is_allowed, bag))]
    for group in (known, annotated, unknown):  # a content key stays only in the first group that has it
        group[:] = deduplicate_trials(filter(is_allowed, group))
        excluded_keys.update(trial.content_key for trial in group)
    data = TrainingData(known, [], unknown, validation, bags, withheld=partly_spoofed)
    return data.with_consensus_labels(annotated, state)


def _find_leaked_keys(context: Context, trials: list[Trial], evaluation_digests: set[str]) -> set[str]:
    """Return the content keys of the `trials` that match a dev or test trial, by file digest or acoustically."""
    matches = zip(trials, compute_leakage_mask(context, [trial.id for trial in trials]), strict=True)
    keys = {trial.content_key for trial, is_match in matches if is_match or trial.digest in evaluation_digests}
    if keys:
        log_info(f"Left {format_count(len(keys), 'trial')} out of training: their recordings are also in dev or test.")
    return keys


def _build_dev_sets(trials_by_set: Mapping[str, list[Trial]]) -> dict[str, list[Trial]]:
    labelled = {name: [trial for trial in trials if trial.label] for name, trials in trials_by_set.items()}
    if not all(map(has_both_classes, labelled.values())):  # such as one set for each class
        labelled = {"dev": list(chain.from_iterable(labelled.values()))}
    return {name: deduplicate_trials(trials) for name, trials in labelled.items() if has_both_classes(trials)}


def _select_held_out(base: list[Trial]) -> list[Trial]:
    """Select whole recordings by digest, so that every round holds out the same ones."""
    selected_digests: set[str] = set()
    for label in CLASS_NAMES:
        digests = sorted({trial.digest for trial in base if trial.label == label})
        count = min(_MAX_HELD_OUT, max(_MIN_HELD_OUT, int(len(digests) * _HELD_OUT_FRACTION)))
        if len(digests) < 3 * count:
            return []
        selected_digests.update(digests[:count])
    return [trial for trial in base if trial.digest in selected_digests]


def resolve_evaluation_sets(context: Context, names: Sequence[str]) -> list[SetInfo]:
    """Return the sets in `names`. The default is the labelled test sets, or else the labelled dev sets."""
    with context.db.read() as tx:
        if names:
            return list(dict.fromkeys(info for name in names for info in catalog.find_sets(tx, name)))
        labelled = [info for info in catalog.list_sets(tx) if info.bonafide + info.spoof]
    for role in ("test", "dev"):
        if sets := [info for info in labelled if info.role == role]:
            return sets
    raise CuratorError(
        "There is nothing to evaluate on. Add a labelled set with `curator add FILE --to dev` (or test)."
    )
