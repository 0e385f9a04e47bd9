"""Options that mean the same in every command, and their parsers."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from curator.errors import CuratorError

if TYPE_CHECKING:
    from curator.datasets.confirmation import Confirmation

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
Engine = Annotated[str | None, typer.Option(help="local or ray.")]
Model = Annotated[str | None, typer.Option(help="A model other than the active one.")]
Heatmaps = Annotated[bool, typer.Option("--heatmaps/--no-heatmaps", help="Draw a SHAP heatmap for each trial.")]
Push = Annotated[bool, typer.Option("--push/--no-push", help="Send the round to Label Studio, if one is set up.")]
BonafideIs = Annotated[int | None, typer.Option(min=0, max=1, help="Where labels are 0 and 1: which is bona fide.")]
Sets = Annotated[list[str] | None, typer.Option("--set", help="A set or a role; repeatable. Default: test, else dev.")]
NewName = Annotated[str | None, typer.Option(help="A name for the model.")]
Estimator = Annotated[str | None, typer.Option(help="max-prob, energy, mahalanobis, novelty, branch or supervised.")]
PoolSets = Annotated[list[str] | None, typer.Option("--set", help="Pick only from this pool set; repeatable.")]
Where = Annotated[
    list[str] | None, typer.Option(metavar="EXPR", help='Pick only where this holds, such as "day >= 2027-01-01".')
]
RoundNumber = Annotated[int | None, typer.Option("--round", help="Default: the latest.")]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Say which column is the path, label, start and so on, by name or number. Repeatable.",
    ),
]
Windows = Annotated[
    bool, typer.Option("--windows/--no-windows", help="Also score windows within segments, to find partial spoofs.")
]
RejectReal = Annotated[
    float | None,
    typer.Option(
        metavar="FRACTION", help="Set the threshold to reject this fraction of bona fide speech, such as 0.01."
    ),
]
Encoding = Annotated[
    str | None, typer.Option(help="A table's text encoding, such as cp1251, if not UTF-8, UTF-16 or Windows-1252.")
]
SampleRate = Annotated[
    int | None, typer.Option(min=1, help="The rate in Hz, if a table's start and end count samples.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def create_output_option(help_text: str) -> Any:
    return typer.Option("--output", "-o", help=help_text)


def _parse_quotas(max_per: list[str] | None) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in max_per or ()]
    for column, equals, count in pairs:
        if not column.strip() or not count.strip().isdecimal():
            raise CuratorError(f"Invalid --max-per '{column}{equals}{count}': expected COLUMN=N, such as caller=3.")
    return {column.strip(): int(count) for column, _, count in pairs}


def parse_column_roles(pairs: list[str] | None) -> dict[str, str]:
    """Return each role's column name, from `--column ROLE=NAME`."""
    roles: dict[str, str] = {}
    for pair in pairs or ():
        role, equals, name = pair.partition("=")
        if not equals or roles.setdefault(role, name) != name:
            raise CuratorError(
                f"Invalid --column '{pair}': expected ROLE=NAME, once for each role, such as label=Verdict."
            )
    return roles


def get_confirmation(yes: bool) -> "Confirmation":
    """Return True for `--yes`, and otherwise a function that prompts on the terminal."""
    return yes or prompt_confirmation


def prompt_confirmation(consequence: str) -> bool:
    try:
        return typer.confirm(f"{consequence} Go ahead?", err=True)
    except typer.Abort:  # stdin is closed
        typer.echo(err=True)
        return False


def _parse_round_options(
    strategy: Annotated[
        str | None,
        typer.Option(help="frontier, random, lowest-score, lowest-confidence, remove-confident, badge or herding."),
    ] = None,
    estimator: Estimator = None,
    seed: Seed = 0,
    votes: Annotated[int | None, typer.Option(help="Votes required for each trial.")] = None,
    known: Annotated[int | None, typer.Option(help="Gold items to add, in addition to the budget.")] = None,
    audit: Annotated[
        float | None,
        typer.Option(help="The fraction of the budget to draw as a random sample. Default: 0.1 with no dev set."),
    ] = None,
    set: PoolSets = None,
    where: Where = None,
    max_per: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=N", help="Pick at most N trials for each value; repeatable.")
    ] = None,
    heatmaps: Heatmaps = True,
) -> dict[str, Any]:
    return locals() | {"set": set or [], "where": where or [], "max_per": _parse_quotas(max_per)}


def add_round_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the options that `select` and `watch` share, and pass them to the command's `**round_options`."""
    shared = inspect.signature(_parse_round_options).parameters
    first, *others, _ = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        round_options = _parse_round_options(**{name: arguments.pop(name) for name in shared})
        command(**arguments, **round_options)

    run_command.__signature__ = inspect.Signature([first, *shared.values(), *others])  # type: ignore[attr-defined]
    return run_command
