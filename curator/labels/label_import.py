"""`label`: importing labels from a table or a Label Studio export, with dry run and undo."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from curator.context import Context
from curator.errors import AudioError, CuratorError
from curator.labels.annotations import AnnotationCounts, apply_snapshot, undo_snapshot
from curator.labels.state import LabelState, read_label_state
from curator.labels.table_labels import ResolvedRow, check_overwrites, record_rows, resolve_rows, undo_rows
from curator.manifests import Tabular
from curator.manifests.entries import ManifestOptions
from curator.manifests.labels import read_labels
from curator.manifests.row_counts import RowCounts
from curator.manifests.sources import get_source_name, to_absolute_path
from curator.store.catalog import TrialCatalog
from curator.store.database import Transaction
from curator.store.files import record_input_table
from curator.types import SPOOF_IN_PART, WITHDRAWN, StudioSnapshot


@dataclass(frozen=True)
class RowMatch:
    row: int
    label: str
    """`spoof-in-part` if the row says only that at least one of `trials` is spoofed."""
    set: str
    path: str
    trials: list[str]


@dataclass(frozen=True)
class LabelChange:
    trial: str
    before: str | None
    after: str | None


@dataclass
class LabelImportResult(AnnotationCounts):
    """The annotation counts, and the resulting `changes` to consensus labels."""

    changes: list[LabelChange] = field(default_factory=list)
    overruled: int = 0
    """The number of trials that keep a trusted label which differs from the file's."""
    rows: list[RowMatch] = field(default_factory=list)
    """Filled only in a dry run."""
    dry_run: bool = False
    row_counts: RowCounts | None = None
    """The rows of the file that were read, used and left out."""


def import_labels(
    context: Context,
    table: Tabular,
    *,
    annotator: str | None,
    trusted: bool,
    bonafide_is: int | None,
    columns: Mapping[str, str] | None,
    dry_run: bool,
    undo: bool,
    encoding: str | None = None,
    sample_rate: int | None = None,
    confirm: bool = False,
) -> LabelImportResult:
    options = ManifestOptions(bonafide_is=bonafide_is, columns=columns, encoding=encoding, sample_rate=sample_rate)
    (labels, row_counts), table_name = read_labels(table, options), get_source_name(table)
    source = str(to_absolute_path(table)) if isinstance(table, str | os.PathLike) else table_name
    if not labels:
        raise CuratorError(f"{table_name} has no filled-in labels.")
    with context.db.write() as tx:
        before, matches = read_label_state(context, tx), []
        if isinstance(labels, StudioSnapshot) and undo:
            counts = undo_snapshot(tx, before, labels, source)
        elif isinstance(labels, StudioSnapshot):
            counts = apply_snapshot(context, tx, before, labels, source=source, trusted=trusted, row_counts=row_counts)
        else:
            matches = resolve_rows(
                context, tx, before, labels, row_counts, table=table_name, annotator=annotator or "", undo=undo
            )
            if undo:
                counts = undo_rows(tx, before, matches, source=source)
            else:
                counts = record_rows(context, tx, before, matches, source=source, trusted=trusted)
        after = read_label_state(context, tx)
        if undo:
            _withdraw_unlabelled_excerpts(context.catalog, tx, before, after)
        elif not confirm and not dry_run:
            check_overwrites(before, after, source)
        if dry_run:
            tx.rollback()
        elif not undo:
            record_input_table(tx, context.root, table)
    row_counts.log_summary(table_name)
    return LabelImportResult(
        **asdict(counts),
        changes=list_changes(before, after),
        overruled=0 if undo else count_overruled(matches, after),
        rows=list(map(describe_match, matches)) if dry_run else [],
        dry_run=dry_run,
        row_counts=row_counts,
    )


def describe_match(match: ResolvedRow) -> RowMatch:
    first, names = match.trials[0], [trial.name for trial in match.trials]
    return RowMatch(match.row.row, match.verdict, first.set, first.span.location, names)


def _get_outcomes(state: LabelState) -> dict[str, str]:
    bag_outcomes = {key: SPOOF_IN_PART for bag in state.bags for key in bag.contents}
    return bag_outcomes | {key: consensus.outcome for key, consensus in state.consensus.items()}


def list_changes(before: LabelState, after: LabelState) -> list[LabelChange]:
    old, new = _get_outcomes(before), _get_outcomes(after)
    names = {annotation.content_key: annotation.trial for annotation in after.history}
    return [
        LabelChange(name, old.get(key), new.get(key)) for key, name in names.items() if old.get(key) != new.get(key)
    ]


def count_overruled(matches: list[ResolvedRow], state: LabelState) -> int:
    return sum(
        consensus.is_trusted and consensus.outcome != match.verdict
        for match in matches
        if not match.bag
        for trial in match.trials
        if (consensus := state.consensus.get(trial.content_key))
    )


def _withdraw_unlabelled_excerpts(
    catalog: TrialCatalog, tx: Transaction, before: LabelState, after: LabelState
) -> None:
    """Set aside the excerpts that lost their last annotation, since an excerpt exists only to carry a label."""
    annotated_keys = {annotation.content_key for annotation in after.latest.values() if annotation.verdict != WITHDRAWN}
    withdrawn_keys = {annotation.content_key for annotation in after.history[len(before.history) :]} - annotated_keys
    problem = AudioError(WITHDRAWN, "its label was undone")
    excerpts = [trial for trial in catalog.find_by_column(tx, "content", withdrawn_keys) if trial.excerpt]
    catalog.update_trials(tx, [replace(trial, problem=problem) for trial in excerpts])
