"""Consensus labels and queue statuses, derived from the annotation history on each read."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean

import numpy as np

from curator.context import Context
from curator.labels.consensus import ConsensusEstimate, estimate_consensus
from curator.labels.votes import EffectiveVotes
from curator.metrics.intervals import Interval, compute_balanced_accuracy_interval
from curator.store import annotations, catalog, rounds
from curator.store.database import Transaction
from curator.types import CLASS_NAMES, SPOOF_IN_PART, VERDICTS, Annotation, QueueItem, Round

DOUBTFUL, UNUSABLE = "doubtful", "unusable"
LABELLED, PENDING, FREED = "labelled", "pending", "freed"
_MIN_MEASURED_TRIALS = 5  # of evidence on an annotator; with less, the estimate is mostly the prior


@dataclass(frozen=True)
class ConsensusLabel:
    """The aggregate of the votes on one content key."""

    outcome: str
    """`bonafide`, `spoof`, `doubtful` or `unusable`."""
    probability: float
    """Of the more probable class."""
    votes: list[Annotation]
    """Each annotator's effective vote."""

    @property
    def label(self) -> str | None:
        return self.outcome if self.outcome in CLASS_NAMES else None

    @property
    def is_trusted(self) -> bool:
        return any(vote.trusted and vote.verdict != "unsure" for vote in self.votes)

    @property
    def trial_id(self) -> int:
        return self.votes[0].trial_id


@dataclass(frozen=True)
class Bag:
    """The segments of a call that was labelled spoofed as a whole. At least one of them is spoofed."""

    contents: tuple[str, ...]
    trusted: bool


@dataclass(frozen=True)
class AnnotatorStatistics:
    annotator: str
    votes: int
    known_items: int
    accuracy: float | None
    """On gold items."""
    reliability: float | None
    """The mean of the two recalls, by which votes are weighted. This and the next three are None if not measured."""
    reliability_interval: Interval | None
    spoof_recall: float | None
    bonafide_recall: float | None


@dataclass(eq=False, repr=False)
class LabelState:
    """A snapshot of all labelling. `read_label_state` builds it from the database, and a simulation from memory."""

    history: list[Annotation]
    """A later annotation with the same `origin` is an edit or a withdrawal."""
    rounds: Mapping[int, Round]
    items: list[QueueItem]
    certainty: float
    """The minimum consensus probability for a label."""
    train_gold_labels: Mapping[str, str] = field(default_factory=dict)
    """The label of each gold item from a train set, by content key."""
    removed_keys: Collection[str] = frozenset()
    """The content keys of removed sets, which get no label."""
    pinned_probabilities: Mapping[str, float] = field(default_factory=dict)
    """Of bona fide, by content key. These override the estimate, so that a format upgrade changes no label."""

    def __post_init__(self) -> None:
        self.latest = {annotation.origin: annotation for annotation in self.history}
        """The current version of each annotation, by origin."""
        self.effective_votes = EffectiveVotes(self.latest.values())
        self._votes = self.effective_votes.votes
        self._class_votes = [
            vote for votes in self._votes.values() for vote in votes.values() if vote.verdict in CLASS_NAMES
        ]
        self._annotator_indices = {
            name: index for index, name in enumerate(sorted({vote.annotator for vote in self._class_votes}))
        }
        self._estimate = self._estimate_consensus()
        self.spoof_prior = self._estimate.spoof_prior
        """The spoofed fraction of the trials with several votes. Picks hold more spoofs than the pool does."""
        self.log_likelihood_ratios = dict(zip(self._votes, self._estimate.log_likelihood_ratio.tolist(), strict=True))
        """By content key: the untrusted votes' evidence for bona fide, without a class prior."""
        probabilities = dict(zip(self._votes, self._estimate.bonafide_probability.tolist(), strict=True))
        probabilities.update(self.pinned_probabilities)
        self.consensus: dict[str, ConsensusLabel] = {
            key: decide_consensus_label(list(votes.values()), probabilities[key], self.certainty)
            for key, votes in self._votes.items()
            if key not in self.train_gold_labels and key not in self.removed_keys
        }
        """By content key, for pool trials that have at least one vote."""
        self.bags = self._find_unresolved_bags()
        """Spoofed calls in which no segment is labelled spoofed yet."""
        trusted_labels = {key: consensus.label for key, consensus in self.consensus.items() if consensus.is_trusted}
        gold_keys = (item.content_key for item in self.items if item.kind == "known")
        self.gold_labels = {key: label for key in gold_keys if (label := trusted_labels.get(key))}
        """The true label of each gold item, by content key: a train trial's, or a pool trial's trusted one."""
        self.gold_labels.update(self.train_gold_labels)

    def _estimate_consensus(self) -> ConsensusEstimate:
        keys, names = {key: index for index, key in enumerate(self._votes)}, self._annotator_indices
        rows = [
            (keys[vote.content_key], names[vote.annotator], CLASS_NAMES.index(vote.verdict), vote.trusted)
            for vote in self._class_votes
        ]
        trial, annotator, vote, trusted = np.array(rows, int).reshape(-1, 4).T
        gold_classes = {key: CLASS_NAMES.index(label) for key, label in self.train_gold_labels.items()}
        truth = np.array([gold_classes.get(key, -1) for key in keys], int)
        # The strata: trials that were never queued, the random sample, and the picks of each round.
        stratum_by_key = {item.content_key: 2 + item.round for item in reversed(self.items) if item.kind == "pick"}
        stratum_by_key |= dict.fromkeys(self.random_sample_keys, 1)
        strata = np.array([stratum_by_key.get(key, 0) for key in keys], int)
        return estimate_consensus(trial, annotator, vote, truth, trusted.astype(bool), strata=strata)

    @cached_property
    def random_sample_keys(self) -> frozenset[str]:
        """The content keys that were drawn uniformly from the whole pool."""
        return frozenset(
            item.content_key
            for item in self.items
            if self.is_drawn_at_random(item) and not self.rounds[item.round].settings.get("filters")
        )

    def is_drawn_at_random(self, item: QueueItem) -> bool:
        """Return whether `item` was drawn uniformly from the trials that pass its round's filters."""
        is_random_round = self.rounds[item.round].settings.get("strategy") == "random"
        return item.kind == "audit" or (item.kind == "pick" and is_random_round)

    def get_recall(self, annotator: str) -> tuple[float, float] | None:
        """Return the annotator's recall on spoof and on bona fide, or None if too few of their votes can be checked."""
        index = self._annotator_indices.get(annotator)
        if index is None or self._estimate.evidence[index].sum() < _MIN_MEASURED_TRIALS:
            return None
        on_spoof, on_bonafide = self._estimate.recall[index].tolist()
        return on_spoof, on_bonafide

    def _find_unresolved_bags(self) -> list[Bag]:
        claims_by_bag = defaultdict(list)
        for (bag_key, _), claim in self.effective_votes.claims.items():
            claims_by_bag[bag_key].append(claim)
        bags = []
        for claims in claims_by_bag.values():
            trusted_count = sum(any(segment.trusted for segment in claim.values()) for claim in claims)
            keys = sorted(key for key in claims[0] if key not in self.removed_keys)
            if candidates := self._find_candidate_segments(keys, bool(trusted_count), trusted_count or len(claims)):
                bags.append(Bag(tuple(candidates), bool(trusted_count)))
        return bags

    def _find_candidate_segments(self, keys: list[str], trusted: bool, claim_count: int) -> list[str]:
        """Return those of a bag's `keys` that may be spoofed. If `trusted`, only trusted labels can exclude one."""
        decided = {
            key: consensus
            for key in keys
            if (consensus := self.consensus.get(key)) and consensus.outcome != DOUBTFUL
            if consensus.is_trusted or not trusted
        }
        if any(consensus.label == "spoof" for consensus in decided.values()):
            return []
        if len(decided) < len(keys):
            return [key for key in keys if key not in decided]
        # The votes exclude every segment, so compare their number with `claim_count`. On a tie, neither trains.
        vote_counts = {
            key: sum(vote.verdict == "bonafide" and vote.trusted == trusted for vote in consensus.votes)
            for key, consensus in decided.items()
            if consensus.label and consensus.is_trusted == trusted
        }
        for key in (key for key, count in vote_counts.items() if count <= claim_count):
            self.consensus[key] = replace(decided[key], outcome=DOUBTFUL)
        return [key for key, count in vote_counts.items() if count < claim_count]

    @property
    def labelled_keys(self) -> set[str]:
        """The content keys that train: those with a label, and those in a bag."""
        bag_keys = {key for bag in self.bags for key in bag.contents}
        return bag_keys | {key for key, consensus in self.consensus.items() if consensus.label}

    def count_labels(self, content_keys: set[str]) -> int:
        """Count the labels on `content_keys`. A bag counts as one."""
        bag_count = sum(not content_keys.isdisjoint(bag.contents) for bag in self.bags)
        return bag_count + sum(self.get_label(key) is not None for key in content_keys)

    def is_current(self, annotation: Annotation) -> bool:
        """Return whether `annotation`, an element of `history`, is neither superseded nor withdrawn."""
        is_vote = annotation.verdict in (*VERDICTS, SPOOF_IN_PART)
        current = self.effective_votes.get_effective(annotation) if is_vote else self.latest[annotation.origin]
        return current is annotation

    def get_votes(self, content_key: str) -> list[Annotation]:
        return list(self._votes.get(content_key, {}).values())

    def get_label(self, content_key: str) -> str | None:
        return self.consensus[content_key].label if content_key in self.consensus else None

    def get_status(self, item: QueueItem) -> str:
        """Return `pending`, `labelled`, `doubtful`, `unusable`, or `freed` if the round ended without a vote."""
        votes, label = self.get_votes(item.content_key), self.get_label(item.content_key)
        is_settled = item.kind != "known" and any(vote.trusted for vote in votes)
        has_enough_votes = len(votes) >= item.required_votes or is_settled
        is_resolved = item.kind == "second-opinion" and label is not None
        if self.rounds[item.round].is_open and not (has_enough_votes or is_resolved or item.stale):
            return PENDING
        if label or (votes and item.content_key in self.gold_labels):
            return LABELLED
        return self.consensus[item.content_key].outcome if item.content_key in self.consensus else FREED

    def list_pending_items(self, number: int | None = None) -> list[QueueItem]:
        """Return the pending items of round `number`, or of all rounds."""
        return [item for item in self.items if number in (None, item.round) and self.get_status(item) == PENDING]

    def compute_agreement(self) -> float | None:
        """Return the fraction of pairs of class votes on the same trial that agree."""
        pairs = [
            first.verdict == second.verdict
            for votes in self._votes.values()
            for first, second in combinations((vote for vote in votes.values() if vote.verdict in CLASS_NAMES), 2)
        ]
        return fmean(pairs) if pairs else None

    def grade_gold_answers(self, annotator: str | None = None) -> list[bool]:
        """Return whether each vote on a gold item is correct, for `annotator` or for all annotators."""
        return [
            vote.verdict == true_label
            for key, true_label in self.gold_labels.items()
            for vote in self.get_votes(key)
            if vote.verdict in CLASS_NAMES and annotator in (None, vote.annotator)
            if key in self.train_gold_labels or not vote.trusted
        ]

    def compute_annotator_statistics(self) -> list[AnnotatorStatistics]:
        statistics = []
        for name, count in sorted(Counter(name for by_name in self._votes.values() for name in by_name).items()):
            grades = self.grade_gold_answers(name)
            counts = name, count, len(grades), fmean(grades) if grades else None
            if recall := self.get_recall(name):
                evidence = self._estimate.evidence[self._annotator_indices[name]].tolist()
                interval = compute_balanced_accuracy_interval(recall, evidence)
                statistics.append(AnnotatorStatistics(*counts, fmean(recall), interval, *recall))
            else:
                statistics.append(AnnotatorStatistics(*counts, None, None, None, None))
        return statistics

    def find_stale_pins(self, new_annotations: Collection[Annotation]) -> set[str]:
        """Return the pinned keys that `new_annotations` annotate, or whose voters they measure on a gold item."""
        remeasured = {new.annotator for new in new_annotations if new.content_key in self.gold_labels}
        reweighted = [vote for vote in self._class_votes if vote.annotator in remeasured]
        return self.pinned_probabilities.keys() & {vote.content_key for vote in (*new_annotations, *reweighted)}


def decide_consensus_label(votes: list[Annotation], bonafide_probability: float, certainty: float) -> ConsensusLabel:
    deciding_votes = [vote for vote in votes if vote.trusted and vote.verdict != "unsure"] or votes
    unusable_count = sum(vote.verdict == UNUSABLE for vote in deciding_votes)
    class_count = sum(vote.verdict in CLASS_NAMES for vote in deciding_votes)
    probability = max(bonafide_probability, 1 - bonafide_probability)
    if unusable_count > class_count:
        return ConsensusLabel(UNUSABLE, probability, votes)
    if unusable_count == class_count or probability < certainty:
        return ConsensusLabel(DOUBTFUL, probability, votes)
    return ConsensusLabel(CLASS_NAMES[bonafide_probability > 0.5], probability, votes)


def read_label_state(context: Context, tx: Transaction | None = None) -> LabelState:
    """Read the label state in `tx`, or in a new transaction."""
    with nullcontext(tx) if tx else context.db.read() as tx:
        items = rounds.list_items(tx)
        gold_keys = [item.content_key for item in items if item.kind == "known"]
        return LabelState(
            history=annotations.read_history(tx),
            rounds={round_.number: round_ for round_ in rounds.list_rounds(tx)},
            items=items,
            certainty=context.config.labels.certainty,
            train_gold_labels=catalog.get_manifest_labels(tx, gold_keys),
            removed_keys=annotations.get_removed_content_keys(tx),
            pinned_probabilities=annotations.read_pinned_consensus(tx),
        )
