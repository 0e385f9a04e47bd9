"""`init` and `demo`."""

from __future__ import annotations

import pkgutil
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

import curator
from curator.cli import options
from curator.cli.app import create_app, workspace_directory
from curator.cli.learners import print_training_result
from curator.cli.printing import format_percent, print_next_step, print_result, print_text

commands = create_app()


@commands.command("init")
def create_workspace(
    directory: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
    preset: Annotated[str, typer.Option(help="probe, probe-offline, lcnn, or another file in configs/.")] = "probe",
    json: options.Json = False,
) -> None:
    """Create a workspace, with a commented curator.toml."""
    workspace = curator.Workspace.init(workspace_directory.get() / directory, preset)
    learner = workspace.config.describe_learner()
    print_result(
        {"workspace": workspace.root, "preset": preset, "learner": learner},
        json,
        lambda _: print_text(f"Made the workspace {workspace.root}.\n{learner}"),
    )
    print_next_step(
        ("" if workspace.root == Path.cwd() else f"`cd {workspace_directory.get() / directory}`. ")
        + workspace.status().next
    )


@commands.command("demo")
def run_demo(
    directory: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Default: curator-demo, numbered if that is taken.")
    ] = None,
    budget: Annotated[int, typer.Option(help="Trials for the simulated annotator.")] = 100,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Run the whole loop on built-in speech, with a simulated annotator. Needs no server and no download."""
    defaults = (workspace_directory.get() / f"curator-demo{f'-{number}' * (number > 1)}" for number in count(1))
    target = (
        workspace_directory.get() / directory if directory else next(path for path in defaults if not path.exists())
    )
    result = pkgutil.resolve_name("curator.demo.run:run_demo")(target, budget, seed)  # it imports torch

    def print_summary(_: object) -> None:
        print_training_result(result.retrained)
        print_text(
            f"\nTest EER, on a speaker heard nowhere else: {format_percent(result.eer_before)} before, "
            f"{format_percent(result.eer_after)} after.",
            bold=True,
        )
        print_text(f"Report: {result.report}\n\nTo label a round yourself in Label Studio:")
        print_text(f"  cd {result.workspace}\n  curator studio up\n  curator select --budget 20")

    print_result(result, json, print_summary)
