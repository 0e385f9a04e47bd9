"""Commands that open and end rounds."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace, round_commands
from curator.cli.printing import print_next_step, print_result, print_table, print_text
from curator.progress import format_count

if TYPE_CHECKING:
    from curator.rounds.close import EndRoundResult
    from curator.rounds.queue import QueueEntry
    from curator.rounds.waves import SelectResult

commands = create_app()
_WATCH_ADVICE = (
    "Run `curator watch` while people label: it refits as answers come, "
    "and replaces the unanswered tail with better picks."
)


@commands.command("select")
@options.add_round_options
def select_trials(
    budget: Annotated[int, typer.Option(help="Distinct pool trials to queue.")],
    push: options.Push = True,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
    **round_options: Any,
) -> None:
    """Open a round: score the pool, pick trials, draw heatmaps, and send them to the annotators."""
    workspace = open_workspace(device, engine)
    result = workspace.select(budget, push=push, **round_options)
    print_result(result, json, print_selection)
    print_next_step(workspace.status().next)
    typer.echo(_WATCH_ADVICE, err=json)


def print_selection(result: SelectResult) -> None:
    known = f" and {result.known:,} gold items" if result.known else ""
    print_text(f"Round {result.round}: {result.selected:,} trials{known} queued by '{result.model}'.")
    if result.settings.get("considered", 0) < result.settings.get("available", 0) * (1 - result.settings["audit"]) - 1:
        print_text(
            f"They come from a shortlist of {result.settings['considered']:,} of the "
            f"{result.settings['available']:,} free trials."
        )
    if result.delivery.url:
        print_text(f"Annotators work at {result.delivery.url}")
    if len(result.delivery.queues) > 1:
        print_table(("Annotator", "Clips", "Queue"), ((q.annotator, q.waiting, q.url) for q in result.delivery.queues))


@commands.command("queue")
def list_queue(
    number: options.RoundNumber = None,
    output: Annotated[Path | None, options.create_output_option("Write a table with paths and time spans.")] = None,
    json: options.Json = False,
) -> None:
    """List a round's trials, most useful first."""

    def print_entries(entries: list[QueueEntry]) -> None:
        if not entries:
            return print_text("The queue is empty. Open a round with `curator select --budget N`.")
        if output:
            return print_text(f"Wrote {format_count(len(entries), 'trial')} to {output}.")
        first, models = entries[0], ", ".join(dict.fromkeys(entry.model for entry in entries))
        print_text(
            f"Round {first.round}: model {models}; strategy {first.strategy}; "
            f"seed {first.seed}; filters: {' '.join(first.filters) or 'none'}\n"
        )
        rows = (
            (e.rank, e.trial, e.kind, f"{e.score:+.2f}", f"{e.confidence:.2f}", e.label or e.status, e.reason)
            for e in entries
        )
        return print_table(("Rank", "Trial", "Kind", "Score", "Confidence", "Status", "Reason"), rows)

    print_result(open_workspace().queue(number, output=output), json, print_entries)


@round_commands.command("close")
def close_round(number: options.RoundNumber = None, json: options.Json = False) -> None:
    """Finish a round early, freeing its unanswered trials."""
    print_result(open_workspace().close_round(number), json, _print_round_end)


def _print_round_end(ended: EndRoundResult) -> None:
    print_text(
        f"Round {ended.round} is {ended.state}. Its labels are kept, "
        f"and {ended.freed:,} unanswered trials can be picked again."
    )


@round_commands.command("cancel")
def cancel_round(number: options.RoundNumber = None, json: options.Json = False) -> None:
    """Cancel a round, freeing its unanswered trials. Labels already given are kept."""
    print_result(open_workspace().cancel_round(number), json, _print_round_end)


@round_commands.command("second-opinion")
def request_second_opinions(
    trials: Annotated[list[str] | None, typer.Argument(help="Default: every doubtful trial.")] = None,
    heatmaps: options.Heatmaps = True,
    push: options.Push = True,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Open a round of trials that need one more vote, from someone who has not heard them."""
    workspace = open_workspace(device, engine)
    print_result(workspace.second_opinion(trials or [], heatmaps=heatmaps, push=push), json, print_selection)
    print_next_step(workspace.status().next)
