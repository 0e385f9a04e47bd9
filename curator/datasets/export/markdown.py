"""Markdown for data cards and model cards. Users' text stays text."""

import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!]|(?<!\w)_|_(?!\w)")


def escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def format_cell(cell: object) -> str:
        return "-" if cell is None else f"{cell:,}" if type(cell) is int else escape_markdown(str(cell))

    lines = [header, ["---"] * len(header), *([format_cell(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
