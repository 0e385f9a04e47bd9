"""The command line: parse, call `Workspace`, print."""

import atexit
import gc
import sys

from curator.cli import (
    analysis,
    annotation,
    datasets,
    evaluation,
    explanations,
    export,
    labels,
    learners,
    lineage,
    loops,
    report,
    rounds,
    scoring,
    start,
)
from curator.cli.app import app, model_commands, round_commands, set_commands, studio_commands
from curator.cli.commands import add_command_groups
from curator.errors import CuratorError

# Importing `annotation` and `lineage` registers the `studio` and `model` subcommands.
__all__ = ["annotation", "app", "lineage", "main"]

add_command_groups(
    app,
    {
        "Getting started": [start.commands, report.commands],
        "Data": [datasets.commands, export.commands, set_commands],
        "Selection and labelling": [rounds.commands, labels.commands, loops.commands, round_commands, studio_commands],
        "Models": [learners.commands, scoring.commands, model_commands],
        "Evaluation and analysis": [evaluation.commands, explanations.commands, analysis.commands],
    },
)


def main() -> None:
    # At the default threshold, garbage collection takes a fifth of the run time, with few trials or a million.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="curator")
    except CuratorError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: out of memory. Finished work is kept; split the input or free some memory.")
    except OSError as error:  # a full disk, a read-only directory
        location = f": {error.filename}" if error.filename else ""
        sys.exit(
            f"Error: {error.strerror or error}{location}. Finished work is kept; fix this and run the command again."
        )
