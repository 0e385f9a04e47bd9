"""Assembly of the root application: the panels of `--help`, and the parsing rule that all commands share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import typer
from typer.core import TyperCommand


class _SingleValueCommand(TyperCommand):
    """Refuses a repeated option that takes one value. The parser would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False) or ctx.resilient_parsing):
                ctx.fail(f"{parameter.opts[0]} takes one value, but was given {count} times.")
        return super().parse_args(ctx, args)


def add_command_groups(app: typer.Typer, groups_by_panel: Mapping[str, Sequence[typer.Typer]]) -> None:
    """Add each group to `app` under its panel. The commands of a group without a name become top-level commands."""
    for panel, groups in groups_by_panel.items():
        for group in groups:
            for command in group.registered_commands:
                command.cls = _SingleValueCommand
                if not isinstance(group.info.name, str):
                    command.rich_help_panel = panel
            app.add_typer(group, rich_help_panel=panel)
