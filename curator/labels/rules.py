"""`label --where`: labels by rule, with dry run and undo."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import compress

from curator.context import Context
from curator.errors import CuratorError
from curator.labels.annotations import AnnotationCounts, withdraw_annotations
from curator.labels.label_import import LabelImportResult, count_overruled, describe_match, list_changes
from curator.labels.state import LabelState, read_label_state
from curator.labels.table_labels import ResolvedRow, compute_bag_key, record_rows
from curator.manifests.labels import LabelRow
from curator.store.database import Transaction
from curator.trials.columns import ScoreTrials, read_column_table
from curator.types import CLASS_NAMES, WITHDRAWN, Trial

RULE_ANNOTATOR = "rule"
MODEL_RULE_ANNOTATOR = "model-labelled"
"""The annotator of a rule that reads the model's `score`."""
_LABELS = (*CLASS_NAMES, "unusable")


def apply_rule(
    context: Context,
    where: Sequence[str],
    label: str,
    set_names: Sequence[str],
    score_trials: ScoreTrials,
    *,
    annotator: str | None,
    trusted: bool,
    dry_run: bool,
    undo: bool,
) -> LabelImportResult:
    """Label the pool trials that pass every condition in `where` now. Trials that are added later get no label."""
    if (verdict := "".join(filter(str.isalpha, label.lower()))) not in _LABELS:
        raise CuratorError(f"Invalid --as '{label}': expected bonafide, spoof or unusable.")
    options = [*(("--where", text) for text in where), ("--as", verdict), *(("--set", name) for name in set_names)]
    source = shlex.join(word for option in options for word in option)
    matches = [] if undo else _match_rule(context, where, verdict, set_names, score_trials, annotator, trusted)
    with context.db.write() as tx:
        before = read_label_state(context, tx)
        if undo:
            counts = _undo_rule(tx, before, source, annotator)
        else:
            counts = record_rows(context, tx, before, matches, source=source, trusted=trusted)
        after = read_label_state(context, tx)
        if dry_run:
            tx.rollback()
    return LabelImportResult(
        **asdict(counts),
        changes=list_changes(before, after),
        overruled=count_overruled(matches, after),
        rows=list(map(describe_match, matches)) if dry_run else [],
        dry_run=dry_run,
    )


def _match_rule(
    context: Context,
    where: Sequence[str],
    label: str,
    set_names: Sequence[str],
    score_trials: ScoreTrials,
    annotator: str | None,
    trusted: bool,
) -> list[ResolvedRow]:
    """Return one match for each manifest row. As in a table, `spoof` on a whole call or channel makes a bag."""
    table = read_column_table(context, set_names, where, score_trials)
    if table.uses_model and trusted:
        raise CuratorError(
            "A rule that reads `score` cannot be --trusted: the model's errors would become labels that no listener "
            "can correct. Omit --trusted, or review those trials with `curator select --strategy lowest-score`."
        )
    with context.db.read() as tx:
        trials = context.catalog.get_by_id(tx, list(compress(table.ids, table.passes_conditions)))
    if not trials:
        raise CuratorError(f'No pool trial passes --where "{" and ".join(where)}". Nothing was recorded.')
    by_parent: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        by_parent[trial.set, trial.parent].append(trial)
    annotator = annotator or (MODEL_RULE_ANNOTATOR if table.uses_model else RULE_ANNOTATOR)
    makes_bags = label == "spoof" and not table.varies_by_segment
    return [
        ResolvedRow(
            LabelRow(number, parent, label),
            annotator,
            segments,
            compute_bag_key(segments) if makes_bags and len(segments) > 1 else "",
        )
        for number, ((_, parent), segments) in enumerate(by_parent.items(), 1)
    ]


def _undo_rule(tx: Transaction, state: LabelState, source: str, annotator: str | None) -> AnnotationCounts:
    """Withdraw what the rule recorded. It is not evaluated again, since scores and columns may have changed."""
    sources = dict.fromkeys(old.source for old in state.history if old.source.startswith("--where "))
    if not (same_rule := {other for other in sources if _normalize_rule(other) == _normalize_rule(source)}):
        raise CuratorError(f"The rule {source} was never applied. The rules so far: {'; '.join(sources) or 'none'}.")
    recorded = [old for old in state.latest.values() if old.source in same_rule and old.verdict != WITHDRAWN]
    return withdraw_annotations(tx, state, [old for old in recorded if annotator in (None, old.annotator)], source)


def _normalize_rule(source: str) -> str:
    return "".join("".join(shlex.split(source)).casefold().split())
