"""Label tables: resolving rows to trials, recording them as annotations, and withdrawing them."""

import filecmp
import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from curator.audio.locations import is_url
from curator.context import Context
from curator.errors import CuratorError
from curator.labels.annotations import AnnotationCounts, save_annotations, withdraw_annotations
from curator.labels.state import LabelState
from curator.manifests.labels import LabelRow
from curator.manifests.row_counts import RowCounts
from curator.progress import format_count
from curator.store.database import Transaction
from curator.trials.references import AudioReference
from curator.trials.resolver import NameResolver, UnknownNameError, load_resolver
from curator.trials.spans import save_excerpts
from curator.types import SPOOF_IN_PART, WITHDRAWN, Annotation, Trial

DEFAULT_ANNOTATOR = "unnamed"
_ORIGIN_PREFIX = "table:"


@dataclass(frozen=True)
class ResolvedRow:
    row: LabelRow
    annotator: str
    """Empty if neither the row nor the caller gave one."""
    trials: list[Trial]
    bag: str
    """The bag key, if the row says only that at least one of `trials` is spoofed."""

    @property
    def verdict(self) -> str:
        return SPOOF_IN_PART if self.bag else self.row.label


def resolve_rows(
    context: Context,
    tx: Transaction,
    state: LabelState,
    rows: Sequence[LabelRow],
    counts: RowCounts,
    *,
    table: str,
    annotator: str,
    undo: bool,
) -> list[ResolvedRow]:
    """Match `rows` to pool trials or gold items. `table` is the table's name in error messages.

    With `undo`, a row that matches no trial is left out, since its audio may have been forgotten or removed.
    """
    references = [AudioReference.from_row(row) for row in rows]
    pool = load_resolver(context, tx, references, roles=["pool"])
    gold = NameResolver(context.catalog.get_by_id(tx, [item.trial_id for item in state.items if item.kind == "known"]))
    pool.checks_spans = gold.checks_spans = not undo
    matches = []
    for row, reference in zip(rows, references, strict=True):
        try:
            trials = pool.resolve_or_empty(reference) or gold.resolve_or_empty(reference) or pool.resolve(reference)
        except CuratorError as error:
            if undo and isinstance(error, UnknownNameError):
                counts.exclude_row(row.row, "with no pool trial", was_used=True)
                continue
            raise CuratorError(f"{table}, row {row.row}: {error} Nothing was recorded.") from None
        if not (trials := [trial for trial in trials if trial.content_key]):
            counts.exclude_row(row.row, "with unreadable audio", was_used=True)
            continue
        is_bag = row.label == "spoof" and len(trials) > 1 and not _is_partial_span(pool, reference, trials)
        matches.append(ResolvedRow(row, row.annotator or annotator, trials, compute_bag_key(trials) if is_bag else ""))
    if not undo:
        _check_distinct_urls(matches, table)
        _check_contradictions(matches, table)
    return matches


def _check_distinct_urls(matches: list[ResolvedRow], table: str) -> None:
    """A URL may match a local file by its name alone, so two that match one file are not both that file."""
    first_rows: dict[str, LabelRow] = {}
    for match in (match for match in matches if is_url(match.row.path) and match.row.trial == match.row.path):
        row, location = match.row, match.trials[0].span.location
        if (first := first_rows.setdefault(location, row)).path != row.path:
            raise CuratorError(
                f"{table}, row {row.row}: both '{row.path}' and '{first.path}' match {location}. Nothing was recorded."
            )


def _is_partial_span(resolver: NameResolver, reference: AudioReference, trials: list[Trial]) -> bool:
    """Return whether `reference` is a span within one channel of a call, so that its label covers all `trials`."""
    if len({trial.span.channel for trial in trials}) > 1:
        return False
    first = trials[0]
    channel = AudioReference(location=first.span.location, channel=first.span.channel, set=first.set)
    channel_keys = {trial.content_key for trial in resolver.resolve_or_empty(channel)}
    has_span = reference.has_span or "@" in reference.name.removeprefix(first.parent)
    return has_span and channel_keys != {trial.content_key for trial in trials}


def compute_bag_key(trials: list[Trial]) -> str:
    return hashlib.sha256("".join(sorted(trial.content_key for trial in trials)).encode()).hexdigest()[:32]


def _check_contradictions(matches: list[ResolvedRow], table: str) -> None:
    first_rows: dict[tuple[str, str], LabelRow] = {}
    for match in sorted(matches, key=lambda match: bool(match.bag)):
        row, keys = match.row, [(trial.content_key, match.annotator) for trial in match.trials]
        earlier_rows = [first_rows.get(key, row) if match.bag else first_rows.setdefault(key, row) for key in keys]
        conflicts = [earlier for earlier in earlier_rows if earlier.label != row.label]
        if conflicts and (not match.bag or len(conflicts) == len(keys)):
            raise CuratorError(
                f"{table}, row {row.row}: '{row.trial}' is the same audio as '{conflicts[0].trial}' in row "
                f"{conflicts[0].row}, but has another label ({row.label}, not {conflicts[0].label}). "
                "Nothing was recorded."
            )


def record_rows(
    context: Context, tx: Transaction, state: LabelState, matches: list[ResolvedRow], *, source: str, trusted: bool
) -> AnnotationCounts:
    """Append annotations for `matches`. Each has a unique origin, so withdrawing it restores the previous one."""
    excerpts = save_excerpts(context, tx, (trial for match in matches for trial in match.trials if trial.excerpt))
    latest_round = {item.content_key: item.round for item in state.items}
    now, batch_id = datetime.now(UTC), secrets.token_hex(8)
    from_source = {_get_vote_key(old): old for old in state.latest.values() if old.source == source}
    counts, seen_keys, new_annotations = AnnotationCounts(), set(), list[Annotation]()
    for match in matches:
        for index, trial in enumerate(match.trials):
            new = Annotation(
                trial=trial.name,
                annotator=match.annotator or DEFAULT_ANNOTATOR,
                verdict=match.verdict,
                said_at=now,
                origin=f"{_ORIGIN_PREFIX}{batch_id}:{len(new_annotations)}",
                round=latest_round.get(trial.content_key),
                content_key=trial.content_key,
                trusted=trusted,
                trial_id=excerpts[trial.content_key].id if trial.excerpt else trial.id,
                source=source,
                bag=match.bag,
            )
            if (key := _get_vote_key(new)) in seen_keys:
                continue
            seen_keys.add(key)
            previous = state.effective_votes.get_effective(new)
            if previous and previous.trusted > trusted:  # `new` cannot supersede it, so compare with this file's
                previous = from_source.get(key)
            is_unchanged = _is_same_vote(previous, new)
            # An identical vote from another file is recorded too, so that undoing either file leaves the other.
            if not (is_unchanged and _is_same_vote(from_source.get(key), new)):
                new_annotations.append(new)
            if not (match.bag and index):  # a bag counts once
                counts.unchanged += is_unchanged
                counts.changed += not is_unchanged and previous is not None
                counts.new += previous is None
    save_annotations(tx, state, new_annotations)
    return counts


def check_overwrites(before: LabelState, after: LabelState, source: str) -> None:
    """Raise if `source` replaced a label from another file, of equal trust, where neither names an annotator."""
    recorded = [new for new in after.history[len(before.history) :] if new.annotator == DEFAULT_ANNOTATOR]
    trust_by_key = {new.content_key: new.trusted for new in recorded}
    replaced = [
        old
        for old in before.latest.values()
        if (old.annotator, old.trusted) == (DEFAULT_ANNOTATOR, trust_by_key.get(old.content_key))
        and old.source != source
        and before.effective_votes.get_effective(old) == old
        and not _is_same_vote(after.effective_votes.get_effective(old), old)
    ]
    if replaced:
        raise CuratorError(
            f"{source} contradicts {replaced[0].source or 'an earlier file'} on {format_count(len(replaced), 'trial')},"
            f" such as '{replaced[0].trial}', and neither names an annotator. Nothing was recorded. Pass "
            "--annotator NAME to count both as votes, or --yes (confirm=True in Python) to replace the earlier labels."
        )


def _get_vote_key(annotation: Annotation) -> tuple[str, str, str]:
    return annotation.content_key, annotation.bag, annotation.annotator


def _is_same_vote(old: Annotation | None, new: Annotation) -> bool:
    return old is not None and (old.verdict, old.trusted) == (new.verdict, new.trusted)


def undo_rows(tx: Transaction, state: LabelState, matches: list[ResolvedRow], *, source: str) -> AnnotationCounts:
    """Withdraw what `matches` recorded. A file that was moved, copied or stored without a path is matched by rows."""
    from_tables = [old for old in state.history if old.origin.startswith(_ORIGIN_PREFIX) and old.verdict != WITHDRAWN]
    from_source = [old for old in from_tables if old.source == source]
    paths = {old.source for old in from_tables if not old.source.startswith("--where ")}
    aliases = {path for path in paths if _is_possibly_same_file(path, source)}
    by_key = defaultdict(list)
    for old in from_source or (old for old in from_tables if old.source in aliases):
        by_key[old.content_key].append(old)
    by_origin: dict[str, Annotation] = {}
    for match in matches:
        for trial in match.trials:
            candidates = [old for old in by_key[trial.content_key] if match.annotator in ("", old.annotator)]
            matching = [old for old in candidates if old.verdict in (match.verdict, match.row.label)]
            if not matching and from_source:  # the row was edited after it was recorded
                matching = candidates
            by_origin |= {old.origin: old for old in matching if old.annotator == matching[-1].annotator}
    targets = [old for old in by_origin.values() if state.latest[old.origin].verdict != WITHDRAWN]
    return withdraw_annotations(tx, state, targets, source)


def _is_possibly_same_file(old_path: str, path: str) -> bool:
    return not os.path.isfile(old_path) or (os.path.isfile(path) and filecmp.cmp(old_path, path, shallow=False))
