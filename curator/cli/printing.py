"""Results on stdout, as text or JSON. Users' text is never read as markup or as terminal codes."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import typer
from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from curator.store.catalog import SetInfo

Result = TypeVar("Result")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNBOUNDED_WIDTH = 1_000_000  # Rich wraps cells at the console width
_NUMBER = re.compile(r"[-+]?[\d,.]+( ?%)?|-")


def print_text(text: str = "", *, bold: bool = False) -> None:
    typer.secho(_CONTROL.sub("?", text), bold=bold or None)


def print_result(result: Result, as_json: bool, print_plain: Callable[[Result], None]) -> None:
    if as_json:
        typer.echo(to_json(result, indent=2, inf_nan_mode="null").decode())
    else:
        print_plain(result)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print borderless columns that never wrap or truncate an id. Numeric columns align right."""
    cells = [["-" if cell is None else f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in rows]
    table = Table(box=None, pad_edge=False)
    for title, *values in zip(header, *cells, strict=True):
        table.add_column(Text(title), justify="right" if all(map(_NUMBER.fullmatch, values)) else "left")
    for row in cells:
        table.add_row(*(Text(_CONTROL.sub("?", cell)) for cell in row))
    console = Console(width=_UNBOUNDED_WIDTH, color_system=None)
    with console.capture() as capture:
        console.print(table)
    heading, *lines = map(str.rstrip, capture.get().splitlines())
    print_text(heading, bold=True)
    if lines:
        print_text("\n".join(lines))


def print_set_table(sets: "Sequence[SetInfo]") -> None:
    """A pool has no class counts, since its labels belong to the workspace and not to the set."""
    rows = (
        (
            info.name,
            info.role if info.known or info.role == "pool" else f"{info.role}, unknown",
            info.trials,
            f"{info.hours:.2f}",
            *((None, None) if info.role == "pool" else (info.bonafide, info.spoof)),
            info.set_aside,
        )
        for info in sets
    )
    print_table(("Set", "Role", "Trials", "Hours", "Bona fide", "Spoof", "Set aside"), rows)


def format_percent(fraction: float | None, decimals: int = 1) -> str:
    return "-" if fraction is None else f"{100 * fraction:.{decimals}f} %"


def format_interval(interval: Sequence[float] | None, sign: str = "") -> str:
    if interval is None or interval[0] != interval[0]:
        return "-"
    return f"{100 * interval[0]:{sign}.1f} to {100 * interval[1]:{sign}.1f}"


def print_next_step(next_step: str) -> None:
    typer.echo(f"Next: {next_step}", err=True)
