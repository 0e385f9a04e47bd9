"""Simulated annotators. Only this module reads the labels of trials that were not selected."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from curator.context import Context
from curator.manifests.labels import LabelRow
from curator.trials.resolver import AudioReference, load_resolver
from curator.types import CLASS_NAMES


class Answer(NamedTuple):
    annotator: str
    label: str


class SimulatedAnnotators(Protocol):
    """Answers depend on the trial and the seed but not on the strategy, so runs with one seed can be paired."""

    def draw_answers(self, content_key: str, *, votes: int, seed: int) -> list[Answer]: ...


def group_answers_by_content_key(context: Context, rows: Sequence[LabelRow]) -> dict[str, list[Answer]]:
    """Return each annotator's answer for each pool trial that `rows` reference. Rows for other audio are ignored."""
    references = [AudioReference.from_row(row) for row in rows]
    with context.db.read() as tx:
        resolver = load_resolver(context, tx, references, roles=("pool",))
    trials = {reference: resolver.resolve_or_empty(reference) for reference in set(references)}
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    for row, reference in zip(rows, references, strict=True):
        # A call's spoof label does not determine which of its segments an annotator would label spoofed.
        if row.label != "spoof" or len(trials[reference]) == 1:
            for trial in trials[reference]:
                labels[trial.content_key][row.annotator] = row.label
    return {key: list(map(Answer._make, sorted(by_annotator.items()))) for key, by_annotator in labels.items()}


@dataclass(frozen=True)
class ReplayAnnotators:
    """Replays recorded answers. A trial's annotators are sampled without replacement."""

    answers: Mapping[str, list[Answer]]

    def draw_answers(self, content_key: str, *, votes: int, seed: int) -> list[Answer]:
        recorded = self.answers[content_key]
        order = np.random.default_rng([seed, int(content_key, 16)]).permutation(len(recorded))
        return [recorded[index] for index in order[:votes]]


@dataclass(frozen=True)
class LabelNoiseAnnotators:
    """Each annotator gives the true class, flipped with probability `noise`."""

    truth: Mapping[str, list[Answer]]
    noise: float

    def draw_answers(self, content_key: str, *, votes: int, seed: int) -> list[Answer]:
        label = self.truth[content_key][0].label
        flipped = CLASS_NAMES[1 - CLASS_NAMES.index(label)] if label in CLASS_NAMES else label
        flips = np.random.default_rng([seed, int(content_key, 16)]).random(votes) < self.noise
        return [Answer(f"annotator {number}", flipped if flip else label) for number, flip in enumerate(flips, 1)]
