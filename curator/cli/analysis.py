"""`check`, `similar` and `drift`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace
from curator.cli.printing import format_percent, print_next_step, print_result, print_table, print_text
from curator.cli.rounds import print_selection
from curator.progress import format_count

if TYPE_CHECKING:
    from curator.analysis.checks.findings import Finding
    from curator.analysis.drift import DriftReport
    from curator.analysis.similar_trials import SimilarityResult

commands = create_app()
_MAX_LISTED_EXAMPLES = 5


@commands.command("check")
def check_workspace(device: options.Device = None, engine: options.Engine = None, json: options.Json = False) -> None:
    """Check the workspace for damage, and its data for leaks, wrong labels and shortcuts.

    Exits with 1 if anything is an error.
    """
    findings = open_workspace(device, engine).check()
    print_result(findings, json, _print_findings)
    if any(finding.severity == "error" for finding in findings):
        raise typer.Exit(1)


def _print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        print_text(f"{finding.severity}: {finding.summary}", bold=True)
        for example in finding.examples[:_MAX_LISTED_EXAMPLES]:
            print_text(f"    {example}")
        if len(finding.examples) > _MAX_LISTED_EXAMPLES:
            print_text(f"    and {len(finding.examples) - _MAX_LISTED_EXAMPLES:,} more (see --json)")
        print_text(f"  {finding.advice}\n")
    if not findings:
        print_text("No findings.")


@commands.command("similar")
def find_similar_trials(
    target: Annotated[str, typer.Argument(metavar="TRIAL_OR_FILE")],
    count: Annotated[int, typer.Option("--count", "-n", help="How many to find.")] = 20,
    sets: options.PoolSets = None,
    where: options.Where = None,
    search: Annotated[int | None, typer.Option(help="How many to search, besides those already scored.")] = None,
    queue: Annotated[bool, typer.Option("--queue", help="Open a round of the nearest unlabelled trials.")] = False,
    heatmaps: options.Heatmaps = True,
    push: options.Push = True,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Find the pool trials that are most like a clip, such as one that fooled the model."""
    workspace = open_workspace(device, engine)
    result = workspace.similar(
        target, count=count, set=sets or [], where=where or [], search=search, queue=queue, heatmaps=heatmaps, push=push
    )
    print_result(result, json, _print_matches)
    print_next_step(workspace.status().next if queue else "To have them labelled, run this again with --queue.")


def _print_matches(result: SimilarityResult) -> None:
    rows = (
        (match.trial, match.set, f"{match.likeness:.2f}", f"{match.score:+.2f}", match.label)
        for match in result.matches
    )
    print_table(("Trial", "Set", "Similarity", "Score", "Label"), rows)
    if result.searched < result.available:
        print_text(f"\nSearched {result.searched:,} of {result.available:,} trials. Raise --search to include more.")
    if result.queued:
        print_text()
        print_selection(result.queued)


@commands.command("drift")
def detect_drift(
    set_name: Annotated[str, typer.Option("--set", help="The new batch.")],
    against: Annotated[
        list[str] | None, typer.Option(metavar="SET", help="Repeatable. Default: what the model has learnt from.")
    ] = None,
    device: options.Device = None,
    engine: options.Engine = None,
    json: options.Json = False,
) -> None:
    """Find clusters in a batch that are unlike anything that the model has learnt from."""
    result = open_workspace(device, engine).drift(set_name, against=against or [])
    print_result(result, json, _print_drift)
    if result.clusters:
        command = shlex.join(["curator", "similar", result.clusters[0].examples[0], "--queue"])
        print_next_step(f"Listen to the examples. `{command}` has the first cluster labelled.")


def _print_drift(result: DriftReport) -> None:
    headline = format_count(len(result.clusters), "new cluster") if result.clusters else "Nothing new"
    print_text(f"{headline} in '{result.set}'.", bold=True)
    print_text(
        f"Compared {result.compared:,} of its trials with {result.reference:,} from {', '.join(result.against)}."
    )
    for cluster in result.clusters:
        print_text(
            f"\n{cluster.name}: {cluster.size:,} trials, {format_percent(cluster.share)} of the batch", bold=True
        )
        print_text(f"  '{result.model}' takes {format_percent(cluster.accepted, 0)} of them for bona fide.")
        if cluster.columns:
            print_text(f"  Most have {', '.join(f'{column}={value}' for column, value in cluster.columns.items())}.")
        print_text(f"  Examples: {', '.join(cluster.examples)}")
