"""Commands that register, inspect and erase audio."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from curator.cli import options
from curator.cli.app import create_app, open_workspace, set_commands
from curator.cli.printing import print_next_step, print_result, print_set_table, print_table, print_text
from curator.errors import CuratorError
from curator.progress import format_count

if TYPE_CHECKING:
    from curator.datasets.erasure import ErasureResult
    from curator.datasets.merging import AddResult
    from curator.datasets.sets import SetRemovalResult
    from curator.datasets.trial_details import TrialDetails

commands = create_app()
_MAX_LISTED_FILES = 10
_SPAN_HEADER = ("Channel", "Start", "End", "Label", "From")


@commands.command("add")
def add_set(
    source: Annotated[str, typer.Argument(help="A directory, a table, an ASVspoof protocol or a Kaldi wav.scp.")],
    to: Annotated[
        Literal["pool", "train", "dev", "test"], typer.Option(case_sensitive=False, help="The set's role.")
    ] = "pool",
    name: Annotated[str | None, typer.Option(help="The set's name. Default: its role.")] = None,
    audio_root: Annotated[
        str | None, typer.Option(help="The directory or URL that listed paths and ids are relative to.")
    ] = None,
    unknown: Annotated[
        bool, typer.Option("--unknown", help="It comes from elsewhere than the base training set.")
    ] = False,
    channel: Annotated[
        int | None, typer.Option(help="Take only this channel (0 is left). Default: each that differs.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="bonafide or spoof, for every trial.")] = None,
    bonafide_is: options.BonafideIs = None,
    column: options.Columns = None,
    encoding: options.Encoding = None,
    sample_rate: options.SampleRate = None,
    restore: Annotated[bool, typer.Option("--restore", help="Also add recordings that `forget` erased.")] = False,
    engine: options.Engine = None,
    yes: options.Yes = False,
    json: options.Json = False,
) -> None:
    """Register audio as a set. Files are read, never changed or copied."""
    workspace = open_workspace(engine=engine)
    added = workspace.add(
        source,
        to,
        name=name,
        audio_root=audio_root,
        unknown=unknown,
        channel=channel,
        label=label,
        bonafide_is=bonafide_is,
        columns=options.parse_column_roles(column),
        encoding=encoding,
        sample_rate=sample_rate,
        restore=restore,
        confirm=options.get_confirmation(yes),
    )
    print_result(added, json, _print_add_result)
    print_next_step(workspace.status().next)


def _print_add_result(added: AddResult) -> None:
    counts = {
        "already present": added.already_present,
        "updated": added.updated,
        "with changed audio (earlier annotations no longer apply)": added.changed_audio,
        "unlisted files ignored": added.unlisted,
        "forgotten earlier, so left out (--restore adds them)": added.forgotten,
    }
    print_text(
        f"Set '{added.set}': {added.added:,} added"
        + "".join(f", {count:,} {description}" for description, count in counts.items() if count)
        + "."
    )
    if added.split:
        print_text(f"{format_count(added.split, 'recording')} had channels that differ, which are separate trials.")
    if added.cut:
        print_text(
            f"{format_count(added.cut, 'recording')} cut into segments. "
            "`score --by-recording` gives one score for each."
        )
    if added.passed_over:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in added.passed_over.items())
        print_text(f"{format_count(sum(added.passed_over.values()), 'other file')} passed over ({kinds}).")
    if added.set_aside:
        reasons = Counter(problem.reason for problem in added.set_aside)
        print_text(
            f"{len(added.set_aside):,} set aside: "
            + ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
            + "."
        )
        for problem in added.set_aside[:_MAX_LISTED_FILES]:
            print_text(f"  {problem.path}: {problem.reason} ({problem.detail})")
        if len(added.set_aside) > _MAX_LISTED_FILES:
            print_text("  `curator check --json` lists them all.")


@commands.command("assemble")
def assemble_sets(
    recipe: Annotated[str, typer.Argument(help="T1, T2, T3, E1 or E2.")],
    corpus: Annotated[
        list[str] | None, typer.Option(metavar="NAME=PATH", help="Where a corpus is; repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the trials, and add nothing.")] = False,
    yes: options.Yes = False,
    json: options.Json = False,
) -> None:
    """Add one of the confidence poster's sets from your copies of the corpora."""
    if malformed := [pair for pair in corpus or () if "=" not in pair]:
        raise CuratorError(f"Invalid --corpus '{malformed[0]}': expected NAME=PATH.")
    corpora = {name: Path(path) for name, path in (pair.split("=", 1) for pair in corpus or ())}
    parts = open_workspace().assemble(recipe, corpora, dry_run=dry_run, confirm=options.get_confirmation(yes))
    header = ("Set", "Bona fide", "Spoof", "Poster's bona fide", "Poster's spoof", "Added", "Set aside")
    rows = (
        (
            part.set,
            *part.listed.values(),
            *part.published.values(),
            part.added and part.added.added,
            part.added and len(part.added.set_aside),
        )
        for part in parts
    )
    print_result(parts, json, lambda _: print_table(header, rows))


@set_commands.command("list")
def list_sets(json: options.Json = False) -> None:
    """List the sets, with their roles and sizes."""
    print_result(open_workspace().sets(), json, print_set_table)


@set_commands.command("rename")
def rename_set(old: str, new: str, json: options.Json = False) -> None:
    """Give a set another name."""
    print_result(open_workspace().rename_set(old, new), json, lambda _: print_text(f"Renamed '{old}' to '{new}'."))


@set_commands.command("remove")
def remove_set(name: str, yes: options.Yes = False, json: options.Json = False) -> None:
    """Remove a set. Its audio is kept, and its annotations return if that audio is added to a pool again."""
    print_result(open_workspace().remove_set(name, confirm=options.get_confirmation(yes)), json, _print_set_removal)


def _print_set_removal(result: SetRemovalResult) -> None:
    print_text(f"Removed the set '{result.set}' of {format_count(result.trials, 'trial')}.")
    if result.labels_out:
        print_text(f"{format_count(result.labels_out, 'label')} left training.")
    if result.labels_back:
        print_text(f"{format_count(result.labels_back, 'label')} came back into training.")


@commands.command("show")
def show_trial(
    trial: Annotated[str, typer.Argument(help="A trial, a recording or a path.")], json: options.Json = False
) -> None:
    """Show a trial's audio, votes, label, scores by model and rounds; or a call's segments."""
    trials = open_workspace().show(trial)
    if len(trials) == 1:
        print_result(trials[0], json, _print_trial)
    else:
        print_result(trials, json, _print_segments)


def _print_trial(details: TrialDetails) -> None:
    channel = "" if details.audio_channel is None else f", channel {details.audio_channel}"
    print_text(f"{details.trial}, in the set '{details.set}'", bold=True)
    print_text(f"Audio: {details.path}{channel}, {details.start:.2f} to {details.end:.2f} s")
    facts = {"Set aside": details.problem, "Label": details.label or "none", **details.attributes}
    print_text("\n".join(f"{name}: {value}" for name, value in facts.items() if value))
    votes = [
        (vote.annotator, vote.said, f"{vote.said_at:%Y-%m-%d %H:%M}", notes, vote.source or None)
        for vote in details.votes
        for notes in [", ".join(["trusted"] * vote.trusted + ["superseded"] * (not vote.current))]
    ]
    tables: dict[tuple[str, ...], Sequence[Sequence[object]]] = {
        ("Annotator", "Said", "When (UTC)", "Notes", "From"): votes,
        ("Model", "Score"): [(model, _format_score(score)) for model, score in details.scores.items()],
        ("Round", "Kind", "Rank", "Status", "Reason"): list(map(astuple, details.rounds)),
        _SPAN_HEADER: list(map(astuple, details.spans)),
    }
    for header, rows in tables.items():
        if rows:
            print_text()
            print_table(header, rows)


def _format_score(score: float | None) -> str | None:
    return None if score is None else f"{score:+.2f}"


def _print_segments(segments: list[TrialDetails]) -> None:
    print_text(f"{segments[0].recording}, in the set '{segments[0].set}'", bold=True)
    print_text(f"Audio: {segments[0].path}")
    rows = (
        (
            segment.trial,
            segment.label,
            sum(vote.current for vote in segment.votes),
            *map(_format_score, segment.scores.values()),
        )
        for segment in segments
    )
    print_table(("Trial", "Label", "Votes", *segments[0].scores), rows)
    if spans := dict.fromkeys(astuple(span) for segment in segments for span in segment.spans):
        print_text()
        print_table(_SPAN_HEADER, spans)


@commands.command("relink")
def relink_audio(
    directory: Annotated[str, typer.Argument(help="Where the audio is now.")], json: options.Json = False
) -> None:
    """Find moved audio again, by its content."""
    print_result(
        open_workspace().relink(directory),
        json,
        lambda result: print_text(f"{result.relinked:,} trials relinked; {result.still_missing:,} still missing."),
    )


@commands.command("forget")
def forget_recordings(
    targets: Annotated[list[str], typer.Argument(metavar="TRIAL_OR_FILE...")],
    find_copies: Annotated[bool, typer.Option(help="Decode every recording to find copies in another coding.")] = True,
    yes: options.Yes = False,
    json: options.Json = False,
) -> None:
    """Erase recordings' features, heatmaps, labels and Label Studio tasks. The audio files are left."""
    workspace = open_workspace()
    if not yes:
        plan = workspace.forget(targets)
        erased = f"{format_count(len(plan.trials), 'trial')} and {format_count(plan.annotations, 'annotation')}"
        if not options.prompt_confirmation(f"This erases {erased} permanently."):
            raise CuratorError("Nothing was erased. Pass --yes to erase without being asked.")
    print_result(workspace.forget(targets, confirm=True, find_copies=find_copies), json, _print_erasure)


def _print_erasure(result: ErasureResult) -> None:
    print_text(f"Erased {len(result.trials):,} trials, {result.annotations:,} annotations and {result.tasks:,} tasks.")
    for item in result.remaining:
        print_text(f"Not erased: {item.description}\n  {item.remedy}")
