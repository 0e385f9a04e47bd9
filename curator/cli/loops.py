"""`watch` and `simulate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import format_interval, format_percent, print_next_step, print_result, print_table, print_text

if TYPE_CHECKING:
    from curator.loops.simulate import LearningCurve, SimulationResult

commands = create_app()


@commands.command("watch")
@options.add_round_options
def watch_round(
    budget: Annotated[
        int | None, typer.Option(help="Distinct pool trials in all. Omit it to take over the open round.")
    ] = None,
    wave: Annotated[int | None, typer.Option(help="Answers between refits.")] = None,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between polls for new labels.")] = 10.0,
    once: Annotated[bool, typer.Option("--once", help="Take one step and exit, as from cron.")] = False,
    until_plateau: Annotated[
        bool, typer.Option("--until-plateau", help="Stop early once more labels bring no gain.")
    ] = False,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
    **round_options: Any,
) -> None:
    """Refit while people label, and pick each wave with the newest model."""
    workspace = open_workspace(device, engine)
    result = workspace.watch(
        budget, wave=wave, interval=interval, once=once, until_plateau=until_plateau, **round_options
    )
    state = "is finished" if result.finished else f"has {result.pending:,} pending"
    text = f"Round {result.round} {state}: {result.picked:,} of {result.budget:,} picked, up to wave {result.waves}."
    print_result(result, json, lambda _: print_text(f"{text} The active model is '{result.model}'."))
    if result.finished:
        print_next_step(workspace.status().next)


@commands.command("simulate")
def simulate_rounds(
    truth: Annotated[
        Path | None, typer.Option(help="The pool's true labels. Only the simulated annotator reads them.")
    ] = None,
    answers: Annotated[
        Path | None, typer.Option(help="Replay this table of votes (trial, annotator, label) instead.")
    ] = None,
    votes: Annotated[int, typer.Option(help="Answers for each trial. They all count against the budget.")] = 1,
    strategy: Annotated[list[str] | None, typer.Option(help="Repeatable. Random always runs too.")] = None,
    estimator: options.Estimator = None,
    rounds: Annotated[int, typer.Option(help="Rounds in each run.")] = 5,
    budget: Annotated[int, typer.Option(help="Answers in each round.")] = 100,
    seeds: Annotated[int, typer.Option(help="Runs of each strategy, paired by seed.")] = 5,
    noise: Annotated[float, typer.Option(help="The fraction of labels that the simulated annotator gets wrong.")] = 0.0,
    extend: Annotated[
        bool, typer.Option("--extend/--no-extend", help="Continue the random strategy to four times the labels.")
    ] = True,
    sets: options.Sets = None,
    model: options.Model = None,
    output: Annotated[Path | None, options.create_output_option("The figure. Default: reports/simulation.png.")] = None,
    bonafide_is: options.BonafideIs = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Draw learning curves with a simulated annotator. Rounds, labels and models are left alone."""
    result = open_workspace(device, engine, selection={"estimator": estimator}).simulate(
        truth,
        answers=answers,
        votes=votes,
        strategies=strategy or [],
        rounds=rounds,
        budget=budget,
        seeds=seeds,
        noise=noise,
        set=sets or [],
        model=model,
        extend=extend,
        output=output,
        bonafide_is=bonafide_is,
    )
    print_result(result, json, _print_simulation)


def _print_simulation(result: SimulationResult) -> None:
    print_text(f"EER on {result.set} by number of answers, from '{result.model}', with simulated annotators\n")

    def format_row(name: str, curve: LearningCurve) -> tuple[object, ...]:
        if curve.against_random is None:
            return name, *map(format_percent, curve.eer), None, None
        random_label_count = (
            f"over {result.random_ran_to:,}" if curve.labels_random_needs is None else curve.labels_random_needs
        )
        return (
            name,
            *map(format_percent, curve.eer),
            f"{100 * curve.against_random:+.1f} ({format_interval(curve.against_random_interval, '+')})",
            random_label_count,
        )

    header = ("Strategy", *map(str, result.labels), "Points against random (95 %)", "Labels that random needs")
    print_table(header, (format_row(name, curve) for name, curve in result.strategies.items()))
    print_text(f"Figure: {result.figure}")
