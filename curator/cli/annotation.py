"""The `studio` commands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import open_workspace, studio_commands
from curator.cli.labels import print_annotation_counts
from curator.cli.printing import print_next_step, print_result, print_text

if TYPE_CHECKING:
    from curator.annotation.push import PushResult


@studio_commands.command("up")
def start_server(json: options.Json = False) -> None:
    """Start the local server on loopback, installing it on first use."""
    workspace = open_workspace()
    server = workspace.studio_up()
    print_result(
        server,
        json,
        lambda _: print_text(
            f"Label Studio is at {server.url}\nSign in as {server.email}, with the password in {server.credentials}"
        ),
    )
    print_next_step(f"{workspace.status().next} `curator studio invite` gives annotators a sign-up link.")


@studio_commands.command("down")
def stop_server(json: options.Json = False) -> None:
    """Stop the local server. Its data is kept."""
    stopped = open_workspace().studio_down()
    print_result(
        {"stopped": stopped},
        json,
        lambda _: print_text("Label Studio is stopped." if stopped else "Label Studio was not running."),
    )


@studio_commands.command("invite")
def print_invite_url(json: options.Json = False) -> None:
    """Print a sign-up link for annotators."""
    print_result({"url": open_workspace().studio_invite()}, json, lambda result: print_text(result["url"]))
    print_next_step(
        "Each person who signs up gets a queue of their own at the next `curator studio push`; with `--follow` "
        "or `curator watch`, within seconds. `curator studio practice` gives them clips to learn on."
    )


@studio_commands.command("practice")
def create_practice_set(
    clips: Annotated[int, typer.Option(help="How many, half of each class.")] = 10,
    heatmaps: options.Heatmaps = True,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Offer annotators labelled training clips, with the right answer after each."""
    result = open_workspace(device, engine).studio_practice(clips, heatmaps=heatmaps)
    print_result(result, json, lambda _: print_text(f"{result.clips} practice clips are at {result.url}"))


@studio_commands.command("push")
def push_tasks(
    follow: Annotated[
        bool, typer.Option("--follow", help="Continue until every trial has its required votes, refilling the queues.")
    ] = False,
    interval: Annotated[float, typer.Option(help="Seconds between pushes, with --follow.")] = 10.0,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Distribute the pending trials among the annotators' queues. Safe to repeat."""
    workspace = open_workspace(device, engine)
    if follow:
        print_result(
            workspace.studio_push(follow=True, interval=interval),
            json,
            lambda _: print_text("Every trial has its required votes."),
        )
        print_next_step(workspace.status().next)
    else:
        print_result(workspace.studio_push(), json, _print_push_results)


def _print_push_results(results: list[PushResult]) -> None:
    if not results:
        print_text("Nothing is pending. Open a round with `curator select --budget N`.")
        return
    for result in results:
        print_text(f"Round {result.round}: {result.pushed:,} tasks sent. Annotators work at {result.url}")
    for queue in results[0].queues:
        print_text(f"  {queue.annotator}: {queue.waiting:,} waiting at {queue.url}")


@studio_commands.command("pull")
def pull_annotations(json: options.Json = False) -> None:
    """Fetch annotations. Safe to repeat."""
    workspace = open_workspace()
    print_result(workspace.studio_pull(), json, print_annotation_counts)
    print_next_step(workspace.status().next)
