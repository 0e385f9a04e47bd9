"""`export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import print_result, print_text

if TYPE_CHECKING:
    from curator.datasets.export.runner import ExportResult

commands = create_app()


@commands.command("export")
def export_dataset(
    output: Annotated[
        Path | None,
        options.create_output_option(
            "A table, whose extension chooses its format, or a directory for audio. "
            "Default: curated.csv, curated, curated-parquet, curated-lhotse or annotations.csv."
        ),
    ] = None,
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format", help="csv (any table); asvspoof, parquet or lhotse (with audio); or history (every annotation)."
        ),
    ] = None,
    with_base: Annotated[bool, typer.Option("--with-base", help="Include the train sets.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export exactly the data that trained this model.")
    ] = None,
    validation: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="The size of the validation split. Default: 0.2.")
    ] = None,
    group_by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Keep each of its values in one split; repeatable.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Write the curated set, with splits, a manifest and a data card."""
    result = open_workspace().export(
        output, format=format_name, with_base=with_base, model=model, validation=validation, group_by=group_by or ()
    )
    print_result(result, json, _print_export)


def _print_export(result: ExportResult) -> None:
    audio = f", with the audio in {result.audio}" if result.audio not in (None, result.path) else ""
    print_text(f"Wrote {result.rows:,} rows to {result.path}{audio}.")
    if result.card:
        splits = " and ".join(f"{count:,} {split}" for split, count in result.splits.items())
        print_text(f"Version {result.version} has {splits} rows. Its data card is {result.card}.")
