"""`explain`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import format_percent, print_result, print_table, print_text
from curator.errors import CuratorError

if TYPE_CHECKING:
    from curator.analysis.explanations import SetExplanation, TrialExplanation

commands = create_app()


@commands.command("explain")
def explain_trials(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[TRIAL_OR_FILE]...")] = None,
    set_name: Annotated[str | None, typer.Option("--set", help="Summarise a whole set instead.")] = None,
    by: Annotated[str, typer.Option(help="The column that groups the summary.")] = "attack",
    clips: Annotated[int, typer.Option(min=1, help="Clips for each group of the summary.")] = 10,
    model: Annotated[
        list[str] | None, typer.Option(help="A model other than the active one; repeat to compare.")
    ] = None,
    method: Annotated[str | None, typer.Option(help="path, gradient or masking.")] = None,
    steps: Annotated[int | None, typer.Option(help="Steps along the path from the background to the clip.")] = None,
    top: Annotated[bool, typer.Option("--top", help="Also draw the top 0.2 % of points.")] = False,
    bands: Annotated[bool, typer.Option("--bands", help="Also give Shapley values for 1 kHz sub-bands.")] = False,
    output: Annotated[
        Path | None, options.create_output_option("A directory. Default: explanations/ in the workspace.")
    ] = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Write SHAP figures and arrays."""
    workspace = open_workspace(device, engine, explain={"method": method, "steps": steps})
    if set_name is None:
        print_result(
            workspace.explain(targets or [], models=model or [], output=output, top=top, bands=bands),
            json,
            _print_explanations,
        )
    elif targets or len(model or []) > 1:
        raise CuratorError("--set summarises one model over a set. Leave out the trials, and name at most one model.")
    else:
        print_result(
            workspace.explain_set(set_name, model=model[0] if model else None, by=by, clips=clips, output=output),
            json,
            _print_summary,
        )


def _print_explanations(results: list[TrialExplanation]) -> None:
    rows = (
        (r.trial, r.model, f"{r.score:+.2f}", format_percent(r.speech_share, 0), format_percent(r.sum_error), r.figure)
        for r in results
    )
    print_table(
        ("Trial", "Model", "Score", "Evidence in speech", "Sum error", "Figure (arrays beside it, as .npz)"), rows
    )
    for result in results:
        if result.bands:
            print_text(f"{result.trial}, {result.model}, by kHz from 0 to 8: {_format_signed(result.bands)}")
    for path in dict.fromkeys(path for result in results for path in (result.top_figure, result.comparison) if path):
        print_text(f"Also: {path}")


def _format_signed(values: list[float]) -> str:
    return " ".join(f"{value:+6.2f}" for value in values)


def _print_summary(summary: SetExplanation) -> None:
    rows = (
        (
            name,
            g.clips,
            f"{g.score:+.2f}",
            format_percent(g.speech_share, 0),
            format_percent(g.speech_time, 0),
            _format_signed(g.bands),
        )
        for name, g in summary.groups.items()
    )
    print_table(
        ("Group", "Clips", "Score", "Evidence in speech", "Time in speech", "Shapley values by kHz, 0 to 8"), rows
    )
    print_text(f"Figure: {summary.figure}")
