"""Writes the pages that are derived from the code. Run by `make docs`; a test fails if they are out of date."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import typer.main

from curator import config
from curator.cli import app

NOTE = "<!-- Written by docs/generate.py. Change the code, then run `make docs`. -->\n\n"


def _format_option_row(option: Any) -> str:
    names = (
        " / ".join([*option.opts, *option.secondary_opts])
        if option.param_type_name == "option"
        else option.name.upper()
    )
    plain_default = option.default is None or option.default is False
    default = "required" if option.required else "" if plain_default else f"`{option.default}`"
    return f"| `{names}` | {default} | {(option.help or '').replace('<TAB>', ' (tab) ')} |"


def _iter_sections(command: Any, name: str) -> Iterator[str]:
    rows = [_format_option_row(option) for option in command.params if option.name != "json"]
    table = "\n".join(["\n\n| Argument | Default | Meaning |\n|---|---|---|", *rows]) if rows else ""
    yield f"## {name}\n\n{command.help}{table}\n"
    for word, child in getattr(command, "commands", {}).items():
        yield from _iter_sections(child, f"{name} {word}")


def render_commands() -> str:
    introduction = (
        "Every command takes `--json`. Results go to stdout, and progress and notices to stderr. A mistake gives one "
        "message and a non-zero exit. An option with no default here takes its value from `curator.toml`, "
        "if it has one there."
    )
    return f"# Commands\n\n{introduction}\n\n" + "\n".join(_iter_sections(typer.main.get_command(app), "curator"))


def render_configuration() -> str:
    comments = {
        name: " ".join(line[2:] for line in path.read_text().splitlines() if line.startswith("# "))
        for name, path in config.list_packaged_configs().items()
    }
    presets = "\n".join(f"| `{name}` | {comment} |" for name, comment in comments.items())
    return (
        "# Configuration\n\n`curator init --preset NAME` writes `curator.toml`. Edit it at any time.\n\n"
        f"## Presets\n\n| Preset | What it is |\n|---|---|\n{presets}\n\n"
        f"## Settings and their defaults\n\n```toml\n{config.Config().to_toml()}```\n"
    )


def render_pages() -> dict[str, str]:
    guide = resources.files("curator.annotation").joinpath("annotators.md").read_text(encoding="utf-8")
    texts = {"commands.md": render_commands(), "configuration.md": render_configuration(), "annotators.md": guide}
    return {name: NOTE + text for name, text in texts.items()}


if __name__ == "__main__":
    for page, text in render_pages().items():
        Path(__file__).with_name(page).write_text(text, encoding="utf-8")
