"""`label`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import print_next_step, print_result, print_table, print_text
from curator.progress import format_count

if TYPE_CHECKING:
    from curator.labels.annotations import AnnotationCounts
    from curator.labels.label_import import LabelImportResult

commands = create_app()
_MAX_LISTED_CHANGES = 20
_MAX_LISTED_TRIALS = 3


@commands.command("label")
def import_labels(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="A table (trial or path, label; perhaps audio_channel, start, end) or a Label Studio export."
        ),
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="EXPR", help='Label by rule instead, such as "audio_channel = 0".')
    ] = None,
    label: Annotated[
        str | None, typer.Option("--as", metavar="LABEL", help="The rule's label: bonafide, spoof or unusable.")
    ] = None,
    sets: Annotated[
        list[str] | None, typer.Option("--set", help="Apply the rule to this pool set; repeatable.")
    ] = None,
    annotator: Annotated[str | None, typer.Option(help="Who gave these, where the table does not say.")] = None,
    trusted: Annotated[
        bool, typer.Option("--trusted", help="They come from knowing the audio's origin. No listener overrides them.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the trials that each row matches; record nothing.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Withdraw the labels that this file or rule gave.")] = False,
    bonafide_is: options.BonafideIs = None,
    column: options.Columns = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    yes: options.Yes = False,
    json: options.Json = False,
) -> None:
    """Label pool trials, spans or whole calls, from a file or by rule."""
    workspace = open_workspace()
    result = workspace.label(
        file,
        where=where or [],
        label=label,
        set=sets or [],
        annotator=annotator,
        trusted=trusted,
        bonafide_is=bonafide_is,
        columns=options.parse_column_roles(column),
        encoding=encoding,
        sample_rate=sample_rate,
        confirm=yes,
        dry_run=dry_run,
        undo=undo,
    )
    print_result(result, json, _print_label_result)
    print_next_step("Run it without --dry-run." if dry_run else workspace.status().next)


def _print_label_result(result: LabelImportResult) -> None:
    if result.rows:
        rows = ((row.row, row.label, row.path, _summarize_trials(row.trials)) for row in result.rows)
        print_table(("Row", "Label", "File", "Matches"), rows)
    if result.dry_run:
        print_text("Nothing was recorded. This would be the result.")
    print_annotation_counts(result)
    moves = Counter((change.before, change.after) for change in result.changes)
    for (before, after), count in moves.items():
        print_text(f"{format_count(count, 'trial')}: {before or 'unlabelled'} -> {after or 'unlabelled'}")
    replaced = [change for change in result.changes if change.before and change.after]
    if replaced:
        print_table(
            ("Trial", "Was", "Now"), ((row.trial, row.before, row.after) for row in replaced[:_MAX_LISTED_CHANGES])
        )
    if len(replaced) > _MAX_LISTED_CHANGES:
        print_text("--json lists them all.")
    if any(change.after == "spoof-in-part" for change in result.changes):
        print_text("spoof-in-part: the call holds a spoof somewhere, and training finds the segments.")
    if result.overruled:
        print_text(
            f"{format_count(result.overruled, 'trial')} kept a trusted label. Only --trusted or --undo changes one."
        )


def print_annotation_counts(result: AnnotationCounts) -> None:
    print_text(
        f"Annotations: {result.new:,} new, {result.changed:,} changed, {result.withdrawn:,} withdrawn, "
        f"{result.skipped:,} skipped, {result.unchanged:,} unchanged."
    )


def _summarize_trials(trials: list[str]) -> str:
    if len(trials) <= _MAX_LISTED_TRIALS:
        return ", ".join(trials)
    return f"{len(trials):,} trials, from {trials[0]} to {trials[-1]}"
