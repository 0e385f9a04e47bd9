"""`status` and `report`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import format_interval, format_percent, print_result, print_set_table, print_table, print_text

if TYPE_CHECKING:
    from curator.annotation.team import AnnotatorProgress
    from curator.evaluation.summary import EvaluationSummary
    from curator.report.status import WorkspaceStatus

commands = create_app()


@commands.command("status")
def show_status(json: options.Json = False) -> None:
    """Summarise the workspace, and name the next step."""
    print_result(open_workspace().status(), json, _print_status)


def _print_status(status: WorkspaceStatus) -> None:
    print_text(f"Workspace {status.workspace}\nActive model: {status.model or 'none'}")
    if status.sets:
        print_text()
        print_set_table(status.sets)
    if status.rounds:
        print_text()
        print_table(
            ("Round", "State", "Model", "Picked by", "Items", "Labelled", "Pending", "Doubtful", "Unusable", "Freed"),
            (
                (r.round, r.state, r.model, r.strategy, r.items, r.labelled, r.pending, r.doubtful, r.unusable, r.freed)
                for r in status.rounds
            ),
        )
    for round_ in status.rounds:
        if audit := round_.audit:
            print_text(
                f"Round {round_.round}'s random sample: {round_.model} errs on "
                f"{format_percent(audit.error)} of the pool "
                f"({format_interval(audit.interval)}; {audit.labelled} trials)"
                + (", counting the listeners' own mistakes." if audit.by_ear else ".")
            )
    if status.annotators:
        print_text()
        header = ("Annotator", "Votes", "An hour", "Gold bona fide wrong", "Gold spoofs wrong", "Reliability")
        print_table(header, map(_format_annotator_row, status.annotators))
        calls = f", and {status.spoofed_calls:,} calls spoofed in part" if status.spoofed_calls else ""
        print_text("\nLabels: " + ", ".join(f"{count:,} {name}" for name, count in status.labels.items()) + f"{calls}.")
    if status.agreement is not None:
        print_text(f"Annotators agree in {format_percent(status.agreement, 0)} of pairs.")
    if status.seconds_left is not None:
        hours, minutes = divmod(math.ceil(status.seconds_left / 60), 60)
        print_text(f"About {f'{hours} h ' if hours else ''}{minutes} min left, for {status.votes_left:,} votes.")
    if status.evaluation:
        print_text(_format_evaluation(status.evaluation))
    if any(status.labels.values()) or status.spoofed_calls:
        print_text(f"More labels? {status.gain.answer.capitalize()}. {status.gain.why}")
    for warning in status.warnings:
        if warning != status.next:
            print_text(f"Warning: {warning}")
    print_text(f"\nNext: {status.next}")


def _format_evaluation(result: EvaluationSummary) -> str:
    subject = f"On {result.set} ({result.bonafide + result.spoof:,} {'calls' if result.by_recording else 'trials'})"
    if not result.is_conclusive:
        return f"{subject}: too few to tell the error rates."
    return (
        f"{subject}: EER {format_percent(result.eer)} ({format_interval(result.eer_interval)}). The model rejects "
        f"{format_percent(result.real_rejected)} of bona fide and accepts {format_percent(result.spoofs_accepted)} "
        "of spoofs."
    )


def _format_annotator_row(person: AnnotatorProgress) -> tuple[object, ...]:
    errors = (person.gold_errors[name] for name in ("bonafide", "spoof"))
    wrong = (f"{counts.wrong} of {counts.total}" if counts.total else None for counts in errors)
    pace = None if person.per_hour is None else round(person.per_hour)
    reliability = "not measured"
    if person.reliability is not None:
        reliability = f"{format_percent(person.reliability, 0)} ({format_interval(person.reliability_interval)})"
    return person.annotator, person.votes, pace, *wrong, "trusted" if person.trusted else reliability


@commands.command("report")
def write_report(
    output: Annotated[Path | None, options.create_output_option("Default: reports/report.html.")] = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Write an HTML report: is the model improving, where does it fail, and is another round worth it?"""
    path = open_workspace(device, engine).report(output)
    print_result({"path": path}, json, lambda _: print_text(f"Wrote {path}"))
