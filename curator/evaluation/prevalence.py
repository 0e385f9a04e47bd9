"""`prevalence`: the spoofed fraction of a set, by segment or by recording."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from curator.context import Context
from curator.errors import CuratorError
from curator.inference.stored_models import load_stored_model
from curator.labels.state import UNUSABLE, LabelState, read_label_state
from curator.learners.baselines import read_compared_model
from curator.metrics.prevalence import BY_OUTCOME, PICKED, RANDOM, ChannelLabels, estimate_prevalence
from curator.progress import format_count
from curator.store import catalog
from curator.trials.recordings import aggregate_by_recording, split_bags
from curator.types import BONAFIDE, CLASS_NAMES, SPOOF, SPOOF_IN_PART, Floats, Trial

_NOISY_ERROR_RATE = 0.2  # from this upper bound, annotators' errors get a note; a heuristic
_SAMPLE_ADVICE = "Label a round: `curator select --budget 100`, then `curator retrain`."


@dataclass(frozen=True)
class Prevalence:
    set: str
    model: str | None
    """The model whose ranking was used. None if the labels alone gave the result."""
    unit: str
    """`trial` or `recording`."""
    total: int
    labelled: int
    """The number of units with a label or a vote on some part."""
    estimate: float
    """The spoofed fraction. If `is_estimated` is False, this is `low`."""
    low: float
    high: float
    is_estimated: bool
    """True if `low` and `high` are a 95 % interval. False if they are the bounds that the known labels imply."""
    notes: list[str]


class _Evidence:
    """What the labels say of each of `trials`."""

    def __init__(self, state: LabelState, trials: Sequence[Trial], excerpts: Sequence[Trial]) -> None:
        self.trials, self._rows = trials, {trial.content_key: row for row, trial in enumerate(trials)}
        self.trusted, self.answers = np.zeros((len(trials), 2), int), np.zeros((len(trials), 2))
        self.design = np.full(len(trials), -1)
        """`RANDOM`, `PICKED` or `BY_OUTCOME` for a labelled trial, and otherwise -1."""
        self.bags: list[list[int]] = []
        """Rows of which at least one is spoofed."""
        self._read_manifest_labels()
        self._read_votes(state, excerpts)

    def _read_manifest_labels(self) -> None:
        singles, bags = split_bags(self.trials)
        self.bags += [[self._rows[trial.content_key] for trial in bag] for bag in bags]
        for trial in singles:
            if trial.label:
                self.trusted[self._rows[trial.content_key], CLASS_NAMES.index(trial.label)] = 1

    def _read_votes(self, state: LabelState, excerpts: Sequence[Trial]) -> None:
        designs = _infer_designs(state)
        rows_by_key = {key: [row] for key, row in self._rows.items() if key in state.consensus}
        # A spoofed excerpt makes the trials that contain it spoofed, so excerpts come last.
        for key, rows in (rows_by_key | self._find_enclosing_rows(state, excerpts)).items():
            consensus = state.consensus[key]
            if consensus.is_trusted and consensus.label:
                self.trusted[rows], self.answers[rows] = [name == consensus.label for name in CLASS_NAMES], 0
            elif (answer := _compute_majority(state, key)).any():
                self.answers[rows] = answer * ~self.trusted[rows].any(1, keepdims=True)
            else:
                continue
            self.design[rows] = designs[key]
        for bag in state.bags:
            if rows := [self._rows[key] for key in bag.contents if key in self._rows]:
                self.bags.append(rows)
                self.design[rows] = np.where(self.design[rows] < 0, designs[bag.contents[0]], self.design[rows])

    def _find_enclosing_rows(self, state: LabelState, excerpts: Sequence[Trial]) -> dict[str, list[int]]:
        spoofed = defaultdict(list)
        for excerpt in excerpts:
            if state.get_label(excerpt.content_key) == "spoof":
                spoofed[excerpt.digest, excerpt.span.channel].append(excerpt)
        rows_by_key = defaultdict(list)
        for row, trial in enumerate(self.trials):
            for excerpt in spoofed.get((trial.digest, trial.span.channel), ()):
                if excerpt.span.start < trial.end and trial.span.start < excerpt.end:
                    rows_by_key[excerpt.content_key].append(row)
        return rows_by_key


def _compute_majority(state: LabelState, content_key: str) -> Floats:
    """Return the untrusted votes' majority as counts in class order. The consensus would apply a prior twice."""
    verdicts = [vote.verdict for vote in state.get_votes(content_key) if not vote.trusted]
    counts = np.array([verdicts.count(name) for name in CLASS_NAMES])
    return (1 + np.sign(counts - counts[::-1])) / 2 * counts.any()


def _infer_designs(state: LabelState) -> dict[str, int]:
    """Return how each annotated content key was chosen. A file or rule that gives one class chose by that class."""
    annotations = [old for old in state.latest.values() if old.verdict in (*CLASS_NAMES, SPOOF_IN_PART)]
    classes_by_source = defaultdict(set)
    for annotation in annotations:
        classes_by_source[annotation.source].add(annotation.verdict == "bonafide")
    designs = dict.fromkeys((annotation.content_key for annotation in annotations), BY_OUTCOME)
    designs |= {old.content_key: PICKED for old in annotations if len(classes_by_source[old.source]) == 2}
    for item in reversed(state.items):
        if item.kind in ("pick", "audit"):
            designs[item.content_key] = RANDOM if state.is_drawn_at_random(item) else PICKED
    return designs


def _count_checked_answers(state: LabelState) -> Floats:
    """Return the majority votes on audio of known class, by true class and answer."""
    known = {key: consensus.label for key, consensus in state.consensus.items() if consensus.is_trusted}
    counts = np.zeros((2, 2))
    for key, label in {**known, **state.gold_labels}.items():
        if label:
            counts[CLASS_NAMES.index(label)] += _compute_majority(state, key)
    return counts


def _group_by_channel(evidence: _Evidence, scores: Mapping[str, float]) -> ChannelLabels:
    """A trial that has no score gets the median. A bag counts towards the channel of its lowest score."""
    trials, default = evidence.trials, float(np.median(list(scores.values()) or [0.0]))
    values = np.array([scores.get(trial.content_key, default) for trial in trials])
    indices: dict[tuple[str, int | None], int] = {}
    channels = np.array([indices.setdefault((trial.digest, trial.span.channel), len(indices)) for trial in trials])
    channel_scores = aggregate_by_recording(channels.tolist(), values)[1]
    has_known_spoof = np.zeros(len(indices), bool)
    for rows in evidence.bags:
        has_known_spoof[min(channels[rows], key=channel_scores.__getitem__)] = True
    trusted, answers = np.zeros((len(indices), 2), int), np.zeros((len(indices), 2))
    np.add.at(trusted, channels, evidence.trusted)
    np.add.at(answers, channels, evidence.answers)
    design = np.full(len(indices), RANDOM)
    np.maximum.at(design, channels, evidence.design)
    recordings = np.unique([digest for digest, _ in indices], return_inverse=True)[1]
    return ChannelLabels(channel_scores, recordings, np.bincount(channels), trusted, answers, has_known_spoof, design)


def _count_units(labels: ChannelLabels, by_recording: bool) -> tuple[int, int, int, int]:
    """Return the number of units: in all, with some label, certainly spoofed, and possibly spoofed."""
    certain = np.maximum(labels.trusted[:, SPOOF], labels.has_known_spoof)
    labelled = np.maximum(labels.trusted.sum(1) + labels.answers.sum(1), certain)
    counts = labels.sizes, labelled, certain, labels.sizes - labels.trusted[:, BONAFIDE]
    total, labelled_count, certain_count, possible_count = (
        int(np.count_nonzero(np.bincount(labels.recordings, count)) if by_recording else count.sum())
        for count in counts
    )
    return total, labelled_count, certain_count, possible_count


def estimate_set_prevalence(
    context: Context, set_names: Sequence[str] = (), model_name: str | None = None, by_recording: bool = False
) -> Prevalence:
    """Estimate the spoofed fraction of the named sets, or of the pool. Unusable trials and copies do not count."""
    with context.db.read() as tx:
        sets = list(dict.fromkeys(info for name in set_names or ["pool"] for info in catalog.find_sets(tx, name)))
        state, listed = read_label_state(context, tx), context.catalog.list_in_sets(tx, sets, usable_only=False)
    name, unit = ", ".join(info.name for info in sets), "recording" if by_recording else "trial"
    unusable_keys = {key for key, consensus in state.consensus.items() if consensus.outcome == UNUSABLE}
    usable = {trial.content_key: trial for trial in listed if not (trial.problem or trial.content_key in unusable_keys)}
    if not (trials := [trial for trial in usable.values() if not trial.excerpt]):
        raise CuratorError(f"{name} has no usable trials. Add audio with `curator add`.")
    evidence = _Evidence(state, trials, [trial for trial in usable.values() if trial.excerpt])
    unscored = _group_by_channel(evidence, {})
    total, labelled_count, certain_count, possible_count = _count_units(unscored, by_recording)
    if not labelled_count:
        raise CuratorError(f"{name} has no labels, and scores alone cannot tell its prevalence. {_SAMPLE_ADVICE}")
    if certain_count == possible_count or not np.isin(evidence.design, (RANDOM, PICKED)).any():
        low, high = certain_count / total, possible_count / total
        note = f"These are bounds, since the labels are no sample: each source gave one class. {_SAMPLE_ADVICE}"
        return Prevalence(name, None, unit, total, labelled_count, low, low, high, False, [note] * (low < high))
    record, model = load_stored_model(context, model_name)
    scores = read_compared_model(context, record.name, model).compute_held_out_scores(context, trials)
    labels, checked_answers = _group_by_channel(evidence, scores), _count_checked_answers(state)
    result, notes = estimate_prevalence(labels, by_recording=by_recording, checked_answers=checked_answers), []
    if unscored_count := len(trials) - len(scores):
        notes.append(f"{format_count(unscored_count, 'trial')} had no held-out score, and got the median.")
    if result.max_error_rate >= _NOISY_ERROR_RATE and evidence.answers.any():
        notes.append(
            f"Annotators may call up to {result.max_error_rate:.0%} of bona fide speech spoofed, which widens the "
            "interval, so rely on it and not on the estimate. Trusted labels on the picks would narrow it."
        )
    return Prevalence(name, record.name, unit, total, labelled_count, *result[:3], True, notes)
