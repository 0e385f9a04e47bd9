"""`score` and `predict`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import curator
from curator import detection
from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import print_result, print_table, print_text

if TYPE_CHECKING:
    from curator.detection.reports import PredictionSummary
    from curator.evaluation.scoring import ScoringResult

commands = create_app()

_EXIT_FILES_FAILED = 3  # 1 is an error that stopped the job, and 2 an invalid command line
Rttm = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the spoofed regions as RTTM.")]
Audacity = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write them as an Audacity label track for each spoofed recording.")
]
Calibrated = Annotated[bool, typer.Option("--calibrated", help="Log-likelihood ratios, calibrated on dev.")]


@commands.command("score")
def score_trials(
    recordings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECORDING]...", help="Only these: ids, spans such as ID@1.0-1.7, or any audio files."),
    ] = None,
    set_name: Annotated[str | None, typer.Option("--set", help="A set or a role. Default: every set.")] = None,
    output: Annotated[Path | None, options.create_output_option("Write filename<TAB>cm-score.")] = None,
    by_recording: Annotated[
        bool, typer.Option("--by-recording", help="One row a recording, the most suspect first.")
    ] = False,
    timeline: Annotated[
        bool,
        typer.Option(
            "--timeline", help="Give each segment's times and most suspect region, and draw the lowest-scoring call."
        ),
    ] = False,
    windows: options.Windows = True,
    rttm: Rttm = None,
    audacity: Audacity = None,
    calibrated: Calibrated = False,
    decide: Annotated[
        bool, typer.Option("--decide", help="Add bonafide, spoof or abstain, at the model's threshold.")
    ] = False,
    reject_real: options.RejectReal = None,
    estimator: Annotated[str | None, typer.Option(help="The confidence that --decide abstains on.")] = None,
    model: options.Model = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Score what is not cached. A higher score is more bona fide."""
    workspace = open_workspace(device, engine, abstention={"estimator": estimator})
    result = workspace.score(
        set_name,
        recordings=recordings or (),
        model=model,
        output=output,
        by_recording=by_recording,
        timeline=timeline,
        windows=windows,
        rttm=rttm,
        audacity=audacity,
        calibrated=calibrated,
        decide=decide,
        reject_real=reject_real,
    )
    summary = {field.name: getattr(result, field.name) for field in fields(result) if field.name != "columns"}
    rows = None
    if not output and (timeline or recordings):
        rows = list(zip(*(column.tolist() for column in result.columns.values()), strict=True))
        summary["rows"] = [dict(zip(result.columns, row, strict=True)) for row in rows]
    print_result(summary | {"output": output}, json, lambda _: _print_scores(result, rows, output))


def _print_rows(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    print_table(header, ([f"{cell:.2f}" if type(cell) is float else cell for cell in row] for row in rows))


def _print_scores(result: ScoringResult, rows: list[tuple[object, ...]] | None, output: Path | None) -> None:
    if rows:
        _print_rows(list(result.columns), rows)
    print_text(
        f"{result.scored:,} trials have scores from '{result.model}' ({result.computed:,} computed now, "
        f"{result.left_out:,} left out)." + ("" if output or rows else " Write them with -o FILE.")
    )
    if result.thresholds:
        abstained = (result.columns["decision"] == "abstain").sum()
        print_text(
            f"Accepted scores above {result.thresholds.score:+.2f} (uncalibrated). "
            f"Abstained on {abstained:,}, by {result.thresholds.estimator} confidence."
        )
    if output and output != result.figure:
        print_text(f"Wrote {output}.")
    if result.figure:
        print_text(f"Drew '{result.pictured}' in {result.figure}.")


@commands.command("predict")
def predict_files(
    model: Annotated[Path, typer.Argument(help="A .onnx or .safetensors file from `curator model export`.")],
    audio: Annotated[list[str], typer.Argument(metavar="AUDIO...", help="Files, directories or archives.")],
    output: Annotated[Path | None, options.create_output_option("Write the rows to this table.")] = None,
    channel: Annotated[int | None, typer.Option(min=0, help="Score only this channel; 0 is the first.")] = None,
    timeline: Annotated[bool, typer.Option("--timeline", help="One row a segment, not a file.")] = False,
    windows: options.Windows = True,
    rttm: Rttm = None,
    audacity: Audacity = None,
    calibrated: Calibrated = False,
    device: options.Device = None,
    engine: options.Engine = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Local workers. Default: one for each core.")] = None,
    ray_address: Annotated[str | None, typer.Option(help="The cluster of --engine ray. Default: auto.")] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Let the model run the Python factory that it names.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Give each file a verdict, with no workspace. Exits with status 3 if some file is unreadable or has no speech."""
    compute = {"device": device, "engine": engine, "ray_address": ray_address}
    summary = detection.reports.write_predictions(
        curator.Detector(model, windows=windows, workers=workers, trust_code=trust_code, **compute),
        audio,
        output=output,
        channel=channel,
        timeline=timeline,
        calibrated=calibrated,
        rttm=rttm,
        audacity=audacity,
    )
    print_result(summary, json, _print_predictions)
    if summary.failed:
        raise typer.Exit(_EXIT_FILES_FAILED)


def _print_predictions(summary: PredictionSummary) -> None:
    if summary.rows:
        names = [name for name in summary.rows[0] if name != "problem" or summary.failed]
        _print_rows(names, ([row[name] for name in names] for row in summary.rows))
    failed = f", and {summary.failed:,} unreadable or without speech" if summary.failed else ""
    print_text(
        f"{summary.spoof:,} spoof and {summary.bonafide:,} bona fide{failed}. "
        f"'{summary.model}' accepts scores above {summary.threshold:+.2f}."
    )
    if summary.output:
        print_text(f"Wrote {summary.output}.")
