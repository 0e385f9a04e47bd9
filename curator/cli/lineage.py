"""Commands that import, list, describe, compare, activate and export models."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from curator.cli import options
from curator.cli.app import model_commands, open_workspace
from curator.cli.printing import format_interval, format_percent, print_next_step, print_result, print_table, print_text
from curator.progress import log_info

if TYPE_CHECKING:
    from curator.lineage.diff import GroupDiff, ModelDiff
    from curator.lineage.model_card import ModelCard
    from curator.lineage.versions import ModelSummary
    from curator.store.lineage import ComparisonDetails

_MAX_PRINTED_CHANGES = 10  # for each outcome and level


@model_commands.command("import")
def import_model(
    source: Annotated[
        str,
        typer.Argument(
            help=(
                "An NII checkpoint, an exported model, an .onnx file, a score file, "
                "a Hugging Face directory or hf:NAME[@REVISION], or package.module:factory."
            )
        ),
    ],
    name: options.NewName = None,
    weights: Annotated[Path | None, typer.Option(help="A state dict for the factory's module.")] = None,
    gives: Annotated[
        str | None, typer.Option(help="Its outputs: logits, log-probabilities, probabilities or score.")
    ] = None,
    bonafide_is: Annotated[
        int | None, typer.Option(min=0, max=1, help="The bona fide column; for one output, 1 if higher is bona fide.")
    ] = None,
    score_by: Annotated[
        str | None, typer.Option(help="For two outputs: their difference (the default), or the bonafide one alone.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="Its operating point: a value of its one output or its bona fide probability, else a score."),
    ] = None,
    sample_rate: Annotated[int, typer.Option(min=1000, help="The rate that the model expects.")] = 16_000,
    window: Annotated[int, typer.Option(min=0, help="Its input length in samples, if that is fixed.")] = 0,
    first_window: Annotated[
        bool, typer.Option("--first-window", help="Score only a long clip's first window, as many recipes do.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Let an exported model run the factory that it names.")
    ] = False,
    trust_polarity: Annotated[
        bool, typer.Option("--trust-polarity", help="Keep its class order even if the labels contradict it.")
    ] = False,
    parent: Annotated[str | None, typer.Option(metavar="NAME", help="The model that it was fine-tuned from.")] = None,
    trained_on: Annotated[
        str | None,
        typer.Option(metavar="EXPORT", help="The path or version of its training export, or none. Default: all."),
    ] = None,
    adopt: Annotated[bool, typer.Option("--adopt", help="Activate it even if it fails the adoption test.")] = False,
    json: options.Json = False,
) -> None:
    """Import a countermeasure and make it active. With --parent or --trained-on, only if it is adopted."""
    workspace = open_workspace()
    model = workspace.import_model(
        source,
        name=name,
        weights=weights,
        gives=gives,
        bonafide_is=bonafide_is,
        score_by=score_by,
        threshold=threshold,
        sample_rate=sample_rate,
        window=window,
        first_window=first_window,
        trust_code=trust_code,
        trust_polarity=trust_polarity,
        parent=parent,
        trained_on=trained_on,
        adopt=adopt,
    )
    print_result(model, json, _print_import)
    print_next_step(workspace.status().next)


def _print_import(model: ModelSummary) -> None:
    _print_validation(model.details.get("comparisons", []))
    if reason := model.details.get("reason"):
        print_text(reason)
    if not model.active:
        print_text(f"'{model.name}' was not adopted, but is kept. To use it anyway: `curator model use {model.name}`.")
    else:
        exception = ", although it failed validation" if model.status == "overruled" else ""
        print_text(f"The active model is '{model.name}' ({model.kind}){exception}.")


def _print_validation(comparisons: list[ComparisonDetails]) -> None:
    from curator.lineage.model_card import VALIDATION_HEADER, format_comparison  # slow to import

    if comparisons:
        print_table(VALIDATION_HEADER, map(format_comparison, comparisons))


@model_commands.command("list")
def list_models(
    compare: Annotated[
        bool, typer.Option("--compare/--no-compare", help="Measure them all on dev, or else on held-out pool labels.")
    ] = True,
    json: options.Json = False,
) -> None:
    """List models and their lineage."""
    print_result(open_workspace().models(compare=compare), json, lambda models: _print_models(models, compare))


def _print_models(models: list[ModelSummary], compare: bool) -> None:
    def format_row(model: ModelSummary) -> tuple[object, ...]:
        threshold = model.details.get("threshold")
        return (
            "*" if model.active else "",
            model.name,
            model.kind,
            model.parent,
            model.details.get("labels"),
            threshold and f"{threshold['value']:.4g} ({threshold['source']})",
            format_percent(model.eer),
            format_interval(model.eer_interval),
            "activated despite failing validation" if model.status == "overruled" else model.status,
        )

    header = "", "Model", "Kind", "Parent", "Pool labels", "Threshold", "EER", "95 % interval", "Status"
    print_table(header, map(format_row, models))
    if measured := next((model for model in models if model.set), None):
        print_text(f"EER is on the same {measured.trials:,} trials of {measured.set}, against their labels as given.")
    if compare and any(model.eer is None for model in models):
        print_text("A model has no EER where too few labelled trials are held out from it.")
    for model in models:
        for note in model.notes:
            print_text(f"{model.name}: {note}")
    if better := [model for model in models if model.better_than_active]:
        name = min(better, key=lambda model: model.eer or 0).name
        print_text(f"On these trials '{name}' is better than the active model: `curator model use {name}`.")


@model_commands.command("show")
def show_model(
    name: Annotated[str | None, typer.Argument(help="Default: the active model.")] = None,
    output: Annotated[Path | None, options.create_output_option("A .md file for its model card.")] = None,
    json: options.Json = False,
) -> None:
    """Show what made a model: its parent, data, settings, threshold and validation."""
    print_result(open_workspace().show_model(name, output), json, _print_model_card)
    if output:
        log_info(f"Wrote {output}.")


def _print_model_card(card: ModelCard) -> None:
    print_table(("Model", card.name), (fact for fact in card.list_facts() if fact[1]))
    if card.training_rows:
        print_text()
        print_table(("Trained on (set, label, label source)", "Rows"), card.training_rows.items())
    if card.validation:
        print_text()
        _print_validation(card.validation)
    if card.settings:
        print_text("\nSettings: " + ", ".join(f"{key}={value}" for key, value in card.settings.items()))
    for note in card.notes:
        print_text(note)


@model_commands.command("diff")
def diff_models(
    old: str,
    new: str,
    output: Annotated[Path | None, options.create_output_option("A table of every changed decision.")] = None,
    sets: Annotated[
        list[str] | None, typer.Option("--set", help="A set or a role; repeatable. Default: pool, dev and test.")
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="A column to group by; repeatable. Default: label and attack.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List the trials and calls whose decision changed from OLD to NEW, as fixed, broken or unlabelled."""
    print_result(open_workspace().diff_models(old, new, output, sets=sets or (), by=by or ()), json, _print_diff)
    if output:
        log_info(f"Wrote {output}.")


def _print_diff(diff: ModelDiff) -> None:
    def format_group(group: GroupDiff) -> tuple[object, ...]:
        name = f"  {group.column} = {group.value}" if group.column else f"{group.set} ({group.level}s)"
        held_out = f"{group.held_out_fixed:,} fixed, {group.held_out_broken:,} broken of {group.held_out:,}"
        test = (None, None) if group.p_value is None else (held_out, f"{group.p_value:.2g}")
        return name, group.total, group.fixed, group.broken, group.unlabelled, *test

    print_table(("Group", "Total", "Fixed", "Broken", "Unlabelled", "Held out", "p"), map(format_group, diff.groups))
    counts: Counter[tuple[str, str]] = Counter()
    rows, call_sets = [], {change.set for change in diff.changes if change.level == "call"}
    for change in (change for change in diff.changes if change.level == "call" or change.set not in call_sets):
        counts[change.outcome, change.level] += 1
        if counts[change.outcome, change.level] <= _MAX_PRINTED_CHANGES:
            scores = f"{change.old_score:.2f}", f"{change.new_score:.2f}"
            outcome = change.outcome + " (trained on)" * change.trained_on
            rows.append((change.level, change.trial, change.set, outcome, change.new_decision, *scores))
    print_text()
    if rows:
        print_table(("Level", "Id", "Set", "Outcome", "Now", diff.old, diff.new), rows)
    else:
        print_text("No decision changed.")
    if len(rows) < len(diff.changes):
        print_text(f"These are {len(rows):,} of {len(diff.changes):,} changes. `-o FILE` writes them all.")
    for note in diff.notes:
        print_text(note)


@model_commands.command("use")
def use_model(name: str, json: options.Json = False) -> None:
    """Make a model active."""
    model = open_workspace().use_model(name)
    lines = f"The active model is '{model.name}'.", *model.notes
    print_result({"model": model.name, "notes": model.notes}, json, lambda _: print_text("\n".join(lines)))


@model_commands.command("remove")
def remove_model(name: str, yes: options.Yes = False, json: options.Json = False) -> None:
    """Delete a model that is not active. Labels, rounds and the models made from it stay."""
    open_workspace().remove_model(name, confirm=options.get_confirmation(yes))
    print_result({"removed": name}, json, lambda _: print_text(f"Removed the model '{name}'."))


@model_commands.command("export")
def export_model(
    name: Annotated[str | None, typer.Argument(help="Default: the active model.")] = None,
    output: Annotated[
        Path | None, options.create_output_option("A .onnx or .safetensors file. Default: NAME.safetensors.")
    ] = None,
    reject_real: options.RejectReal = None,
    windows: Annotated[
        bool, typer.Option("--windows/--no-windows", help="Calibrate the search for partial spoofs.")
    ] = True,
    json: options.Json = False,
) -> None:
    """Write a model as one file, for `curator predict`, ONNX Runtime or `curator.load_model`."""
    path = open_workspace().export_model(name, output, reject_real=reject_real, windows=windows)
    print_result({"path": path}, json, lambda _: print_text(f"Wrote {path}."))
