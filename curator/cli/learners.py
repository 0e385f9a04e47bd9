"""Commands that train and distil models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import create_app, model_commands, open_workspace
from curator.cli.printing import format_interval, format_percent, print_next_step, print_result, print_table, print_text

if TYPE_CHECKING:
    from curator.learners.distillation.compress import CompressionResult
    from curator.learners.training import TrainingResult

commands = create_app()
Adopt = Annotated[bool, typer.Option("--adopt", help="Make the new model active, regardless of validation.")]


@commands.command("train")
def train_model(
    epochs: Annotated[int | None, typer.Option(help="Maximum epochs.")] = None,
    seed: options.Seed = 0,
    name: options.NewName = None,
    adopt: Adopt = False,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Train a network from scratch on the train sets and any labelled rounds."""
    workspace = open_workspace(device, training={"epochs": epochs})
    print_result(workspace.train(seed=seed, name=name, adopt=adopt), json, print_training_result)
    print_next_step(workspace.status().next)


def print_training_result(result: TrainingResult) -> None:
    if not result.trained:
        print_text("Nothing has changed since these labels and settings last made a model.")
    print_text(f"Model '{result.model}': {result.description}")
    if result.comparisons:
        print_table(
            ("Set", "Trials", "EER before", "EER after", "Change in points (95 %)"),
            (
                (
                    c.set,
                    c.trials,
                    format_percent(c.before),
                    format_percent(c.after),
                    format_interval(c.change, "+") + " worse" * c.worse,
                )
                for c in result.comparisons
            ),
        )
    if noisy := [comparison.set for comparison in result.comparisons if comparison.noisy]:
        print_text(f"Wrong labels count as errors in the figures for {' and '.join(noisy)}.")
    print_text(result.reason)
    print_text(
        "It is the active model."
        if result.adopted
        else f"It was not adopted, but is kept. To use it anyway: `curator model use {result.model}`."
    )


@commands.command("retrain")
def retrain_model(
    seed: options.Seed = 0,
    name: options.NewName = None,
    adopt: Adopt = False,
    pull: Annotated[bool, typer.Option("--pull/--no-pull", help="Fetch labels from Label Studio first.")] = True,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Pull labels, train a candidate, and adopt it if it passes validation."""
    workspace = open_workspace(device, engine)
    print_result(workspace.retrain(seed=seed, name=name, pull=pull, adopt=adopt), json, print_training_result)
    print_next_step(workspace.status().next)


@model_commands.command("compress")
def compress_model(
    name: options.NewName = None,
    model: options.Model = None,
    steps: Annotated[int | None, typer.Option(help="Training steps. More take longer, and err less.")] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Distil the active model into a small, fast one, from the labels and the unlabelled pool."""
    workspace = open_workspace(device, engine, training={"compress_steps": steps})
    result = workspace.compress_model(name, teacher=model, seed=seed)
    print_result(result, json, _print_compression)
    print_next_step(f"curator model export {result.model} -o cm.onnx")


def _print_compression(result: CompressionResult) -> None:
    print_text(f"Model '{result.model}': {result.description}")
    if result.comparisons:
        print_table(
            ("Set", "Trials", "Teacher's EER", "Its EER", "Change in points (95 %)"),
            (
                (
                    comparison.set,
                    comparison.trials,
                    format_percent(comparison.before),
                    format_percent(comparison.after),
                    format_interval(comparison.change, "+"),
                )
                for comparison in result.comparisons
            ),
        )
    print_text(
        f"It disagrees with '{result.parent}' on {format_percent(result.decisions_changed)} of a sample of the pool."
    )
