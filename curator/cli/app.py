"""The Typer applications, and the global `-C` and `--version` options."""

from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import curator

if TYPE_CHECKING:
    from curator.workspace import Workspace

workspace_directory: ContextVar[Path] = ContextVar("workspace_directory", default=Path())


def create_app(help_text: str = "", name: str | None = None, is_root: bool = False) -> typer.Typer:
    # Typer's own tracebacks can print local variables, and those can hold a token.
    return typer.Typer(
        name=name,
        help=help_text,
        no_args_is_help=True,
        add_completion=is_root,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = create_app(
    "Choose the speech clips most worth labelling, and retrain a spoofing countermeasure on them.", is_root=True
)
model_commands = create_app("Import, list, switch, compress and export models.", "model")
set_commands = create_app("List, rename and remove sets.", "set")
round_commands = create_app("End a round, or ask for second opinions.", "round")
studio_commands = create_app("Run a local Label Studio, and sync with it or with your own.", "studio")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version  # slow to import

        typer.echo(version("curator"))
        raise typer.Exit


@app.callback()
def apply_global_options(
    directory: Annotated[Path, typer.Option("-C", metavar="DIR", help="Use the workspace in this directory.")] = Path(),
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    workspace_directory.set(directory)


def open_workspace(device: str | None = None, engine: str | None = None, **settings: dict[str, Any]) -> "Workspace":
    """Open the workspace that `-C` names, with the config overridden by the options that are not None."""
    return curator.Workspace(workspace_directory.get()).using(compute={"device": device, "engine": engine}, **settings)
