"""The rows of an export, and the rows of the current curated set."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from curator.context import Context
from curator.labels.splits import load_annotated_trials
from curator.labels.state import LabelState
from curator.progress import format_count, log_info
from curator.store import catalog
from curator.trials.leakage import compute_leakage_mask
from curator.trials.recordings import split_bags
from curator.types import Annotation, Span, Trial, format_channel_name

LabelSource = Literal["trusted", "listeners", "rule", "model"]
TRAIN_SPLIT, VALIDATION_SPLIT = SPLITS = "train", "validation"
_MODEL_ANNOTATOR = re.compile(r"model\b", re.IGNORECASE)
_RULE_SOURCE_PREFIX = "--where "
_SCORE_COLUMN = re.compile(r"\bscore\b")


@dataclass(frozen=True)
class ExportRow:
    """One trial, or one bag. A bag is not split, so that no segment inherits its label."""

    name: str
    segments: tuple[Trial, ...]
    label: str | None
    """None only in a model's training data, for a trial that it used without a label."""
    label_source: LabelSource | None
    probability: float | None
    is_base: bool
    """From a train set, not from a pool."""
    is_known: bool
    is_bag: bool = False
    votes: Sequence[Annotation] = ()
    weight: float | None = None
    """Its sample weight in a model's training data."""
    split: str = TRAIN_SPLIT

    @property
    def trial(self) -> Trial:
        return self.segments[0]

    @property
    def span(self) -> Span:
        """For a bag, its whole channel, or its whole file if it has segments in several channels."""
        if not self.is_bag:
            return self.trial.span
        channels = {segment.span.channel for segment in self.segments}
        return Span(self.trial.span.location, channels.pop() if len(channels) == 1 else None)


def classify_label_source(votes: Sequence[Annotation]) -> LabelSource:
    deciding_votes = [vote for vote in votes if vote.trusted and vote.verdict != "unsure"] or votes
    sources = set(map(_classify_vote, deciding_votes))
    strongest_first: tuple[LabelSource, ...] = ("trusted", "listeners", "rule")
    return next((source for source in strongest_first if source in sources), "model")


def _classify_vote(vote: Annotation) -> LabelSource:
    if _MODEL_ANNOTATOR.match(vote.annotator):
        return "model"
    if vote.trusted:
        return "trusted"
    if vote.source.startswith(_RULE_SOURCE_PREFIX):
        return "model" if _SCORE_COLUMN.search(vote.source) else "rule"
    return "listeners"


def build_base_row(trial: Trial, *, is_known: bool) -> ExportRow:
    if not trial.label:
        return ExportRow(trial.name, (trial,), None, None, None, is_base=True, is_known=is_known)
    return ExportRow(trial.name, (trial,), trial.label, "trusted", 1.0, is_base=True, is_known=is_known)


def build_pool_row(trial: Trial, state: LabelState) -> ExportRow:
    """`trial.label` is the label to export. It has a probability only if it is the consensus in `state`."""
    consensus = state.consensus.get(trial.content_key)
    votes = consensus.votes if consensus and trial.label else []
    probability = round(consensus.probability, 4) if consensus and votes and consensus.label == trial.label else None
    source = classify_label_source(votes)
    return ExportRow(trial.name, (trial,), trial.label, source, probability, is_base=False, is_known=False, votes=votes)


def build_base_bag_row(segments: Sequence[Trial], *, is_known: bool) -> ExportRow:
    return _convert_to_bag(build_base_row(segments[0], is_known=is_known), segments)


def build_pool_bag_rows(state: LabelState, trials_by_key: Mapping[str, Trial]) -> Iterator[ExportRow]:
    """Yield a row for each bag of `state` whose segments are all in `trials_by_key`."""
    claims_by_key = defaultdict(list)
    for claim in state.effective_votes.claims.values():
        for key, annotation in claim.items():
            claims_by_key[key].append(annotation)
    for bag in state.bags:
        if trials_by_key.keys() >= set(bag.contents):
            votes, probability = claims_by_key[bag.contents[0]], 1.0 if bag.trusted else None
            source = classify_label_source(votes)
            row = ExportRow("", (), "spoof", source, probability, is_base=False, is_known=False, votes=votes)
            yield _convert_to_bag(row, [trials_by_key[key] for key in bag.contents])


def _convert_to_bag(row: ExportRow, segments: Sequence[Trial]) -> ExportRow:
    ordered = sorted(segments, key=lambda segment: (segment.span.start, segment.span.channel or 0))
    row = replace(row, segments=tuple(ordered), is_bag=True)
    return replace(row, name=format_channel_name(row.trial.recording, row.span.channel))


def load_curated_rows(context: Context, state: LabelState, *, with_base: bool) -> list[ExportRow]:
    """Return the labelled trials that may be trained on."""
    with context.db.read() as tx:
        held_out, annotated = catalog.get_held_out_digests(tx), load_annotated_trials(context, tx, state)
        base, base_bags = split_bags(context.catalog.list_with_role(tx, "train") if with_base else [])
        segments = context.catalog.find_by_column(tx, "content", (key for bag in state.bags for key in bag.contents))
        is_known = {info.name: info.known for info in catalog.list_sets(tx)}
    by_key = {trial.content_key: trial for trial in reversed(segments) if not trial.problem}
    rows = [build_pool_row(trial, state) for trial in annotated]
    rows += [build_base_row(trial, is_known=is_known[trial.set]) for trial in base if trial.label]
    rows += [build_base_bag_row(bag, is_known=is_known[bag[0].set]) for bag in base_bags]
    rows += build_pool_bag_rows(state, by_key)
    ids = [trial.id for row in rows for trial in row.segments if trial.digest not in held_out]
    allowed = {id_ for id_, is_leaked in zip(ids, compute_leakage_mask(context, ids), strict=True) if not is_leaked}
    kept = [row for row in rows if allowed.issuperset(trial.id for trial in row.segments)]
    if len(kept) < len(rows):
        log_info(f"Excluded {format_count(len(rows) - len(kept), 'trial')} whose audio is also in dev or test.")
    return make_names_unique(kept)


def make_names_unique(rows: Sequence[ExportRow]) -> list[ExportRow]:
    """Merge the bags of one channel, and prefix a name with its set where two sets have it."""
    merged: dict[object, ExportRow] = {}
    for row in rows:
        key = row.span if row.is_bag else row.trial.id
        other = merged.get(key, row)
        merged[key] = replace(other, segments=tuple({t.id: t for t in other.segments + row.segments}.values()))
    counts = Counter(row.name for row in merged.values())
    return [replace(r, name=f"{r.trial.set}/{r.name}") if counts[r.name] > 1 else r for r in merged.values()]


def compute_version(rows: Sequence[ExportRow]) -> str:
    """Hash the audio, labels and splits. The result does not depend on the format, the output path or the ids."""

    def serialize(row: ExportRow) -> str:
        certainty = row.probability if row.weight is None else row.weight  # a weight is stored, and so cannot drift
        return json.dumps(
            [[trial.content_key for trial in row.segments], row.label, certainty, row.is_known, row.split]
        )

    return compute_short_hash("\n".join(sorted(map(serialize, rows))))


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
