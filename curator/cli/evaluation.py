"""`evaluate` and `prevalence`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import curator
from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import format_interval, format_percent, print_result, print_table, print_text
from curator.errors import CuratorError
from curator.progress import format_count

if TYPE_CHECKING:
    from curator.evaluation.estimators import EstimatorComparison
    from curator.evaluation.measures import Evaluation, OperatingPoint
    from curator.evaluation.prevalence import Prevalence

commands = create_app()
_ByRecording = Annotated[bool, typer.Option("--by-recording", help="Count whole recordings instead of trials.")]


@commands.command("evaluate")
def evaluate_model(
    sets: options.Sets = None,
    model: options.Model = None,
    scores: Annotated[Path | None, typer.Option(help="Measure this score file instead. Needs no workspace.")] = None,
    keys: Annotated[Path | None, typer.Option(help="The protocol or table of labels for --scores.")] = None,
    by: Annotated[list[str] | None, typer.Option(help="A column to break results down by; repeatable.")] = None,
    by_recording: _ByRecording = False,
    windows: options.Windows = True,
    reject_real: options.RejectReal = None,
    false_alarm: Annotated[
        float,
        typer.Option(metavar="FRACTION", help="The fraction of spoofs accepted at which to give bona fide rejected."),
    ] = 0.01,
    asv_scores: Annotated[Path | None, typer.Option(help="ASV scores, for min t-DCF.")] = None,
    asv_keys: Annotated[Path | None, typer.Option(help="Their keys, in the ASVspoof 2021 layout.")] = None,
    subset: Annotated[
        str | None, typer.Option(help="ASVspoof 2021's eval (the default), progress, hidden, or all.")
    ] = None,
    estimators: Annotated[
        bool, typer.Option("--estimators", help="Compare confidence estimators on known and unknown sets.")
    ] = False,
    estimator: Annotated[list[str] | None, typer.Option(help="Compare only these; repeatable.")] = None,
    output: Annotated[Path | None, options.create_output_option("The estimators' figure.")] = None,
    bonafide_is: options.BonafideIs = None,
    column: options.Columns = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Measure EER, DCF, Cllr and more."""
    arguments: dict[str, Any] = {
        "by": by or [],
        "by_recording": by_recording,
        "reject_real": reject_real,
        "false_alarm": false_alarm,
        "asv_scores": asv_scores,
        "asv_keys": asv_keys,
        "subset": subset,
    }
    if (scores and (sets or model or estimators or estimator)) or (
        (keys or column or encoding or sample_rate) and not scores
    ):
        raise CuratorError(
            "--scores and --keys measure a file; --set, --model and --estimators measure a workspace. Use one kind."
        )
    if scores:
        result = curator.evaluate_scores(
            scores,
            keys,
            bonafide_is=bonafide_is,
            columns=options.parse_column_roles(column),
            encoding=encoding,
            sample_rate=sample_rate,
            **arguments,
        )
        print_result(result, json, _print_evaluation)
    elif estimators or estimator:
        print_result(
            open_workspace(device, engine).compare_estimators(
                sets or [], model=model, estimators=estimator or [], output=output
            ),
            json,
            _print_estimators,
        )
    else:
        result = open_workspace(device, engine).evaluate(sets or [], model=model, windows=windows, **arguments)
        print_result(result, json, _print_evaluation)


def _print_evaluation(result: Evaluation) -> None:
    subject = f"'{result.model}' on {result.set}: " if result.model else ""
    unit = "recordings" if result.by_recording else "trials"
    sizes = f"{result.bonafide:,} bona fide and {result.spoof:,} spoofed {unit}"
    shared = f", from {result.recordings:,} recordings" if result.recordings < result.bonafide + result.spoof else ""
    print_text("\n".join([subject + sizes + shared, *result.notes, ""]))
    scale = f"calibrated on {result.calibrated_on}" if result.calibrated else "of the scores as they are"
    rows = [
        ("EER", format_percent(result.eer, 4), f"95 %: {format_interval(result.eer_interval)}"),
        ("minDCF", f"{result.min_dcf:.6f}", ""),
        ("actDCF", f"{result.act_dcf:.6f}", scale),
        ("Cllr", f"{result.cllr:.6f}", scale),
        (
            "Bona fide rejected",
            format_percent(result.miss_rate, 4),
            f"with {result.false_alarm_rate * 100:g} % of spoofs accepted",
        ),
    ]
    if result.reject_real:
        rows += _format_operating_point(result.reject_real, "a threshold of")
    if result.at_model_threshold:
        rows += _format_operating_point(result.at_model_threshold, "the model's threshold of")
    if result.min_tdcf is not None:
        rows.append(("min t-DCF", f"{result.min_tdcf:.6f}", f"2019 form; the 2021 form is {result.min_tdcf_2021:.6f}"))
    print_table(("Measure", "Value", ""), rows)
    for column, groups in result.breakdown.items():
        print_text()
        print_table(
            (column, "Bona fide", "Spoof", "EER", "95 %", "minDCF"),
            (
                (
                    name,
                    g.bonafide,
                    g.spoof,
                    format_percent(g.eer, 2),
                    format_interval(g.eer_interval),
                    f"{g.min_dcf:.4f}",
                )
                for name, g in groups.items()
            ),
        )
    if worst := result.worst_group:
        print_text(
            f"\nHighest EER: {worst.column} {worst.name}, {format_percent(worst.metrics.eer)} "
            f"(95 %: {format_interval(worst.metrics.eer_interval)})."
        )


def _format_operating_point(point: OperatingPoint, threshold: str) -> list[tuple[str, str, str]]:
    rates = {
        "Bona fide rejected": (point.real_rejected, point.real_rejected_interval),
        "Spoofs accepted": (point.spoofs_accepted, point.spoofs_accepted_interval),
    }
    return [
        (name, format_percent(rate, 4), f"at {threshold} {point.threshold:.4g}; 95 %: {format_interval(interval)}")
        for name, (rate, interval) in rates.items()
    ]


def _print_estimators(result: EstimatorComparison) -> None:
    print_text(
        f"'{result.model}' on {result.known:,} known and {result.unknown:,} unknown trials; "
        f"EER {format_percent(result.eer)} without abstention\n"
    )
    print_table(
        (
            "Estimator",
            "AUROC",
            "AUROC, unknown bona fide",
            "AUPR",
            "FPR at 95 % TPR",
            "Answered",
            "EER after abstention",
        ),
        (
            (
                name,
                f"{r.auroc:.3f}",
                r.auroc_bonafide and f"{r.auroc_bonafide:.3f}",
                f"{r.aupr:.3f}",
                format_percent(r.fpr_at_95_tpr),
                format_percent(r.coverage),
                format_percent(r.eer_after_abstention),
            )
            for name, r in result.estimators.items()
        ),
    )
    for name, reason in result.refused.items():
        print_text(f"No {name}: {reason}")
    print_text(f"Figure: {result.figure}")


@commands.command("prevalence")
def estimate_prevalence(
    sets: Annotated[list[str] | None, typer.Option("--set", help="A set or a role; repeatable. Default: pool.")] = None,
    by_recording: _ByRecording = False,
    model: options.Model = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Estimate the spoofed fraction of a set, with an interval."""
    result = open_workspace(device, engine).prevalence(sets or [], by_recording=by_recording, model=model)
    print_result(result, json, _print_prevalence)


def _print_prevalence(result: Prevalence) -> None:
    subject = f"of the {format_count(result.total, result.unit)} in {result.set} are spoofed"
    estimate, low, high = (format_percent(value, 2) for value in (result.estimate, result.low, result.high))
    if result.is_estimated:
        print_text(f"About {estimate} {subject} (95 %: {low} to {high}).")
        print_text(
            f"That is {result.low * result.total:,.0f} to {result.high * result.total:,.0f} {result.unit}s, from "
            f"labels on {result.labelled:,} and the ranking by '{result.model}'."
        )
    else:
        print_text(f"{low} {subject}." if result.low == result.high else f"Between {low} and {high} {subject}.")
    for note in result.notes:
        print_text(note)
