"""The columns that all formats share, the table of source spans, and the annotation history."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from curator.datasets.export.rows import ExportRow
from curator.labels.state import LabelState
from curator.manifests.tables import write_table

COLUMN_TYPES: dict[str, type] = {
    "probability": float,
    "votes": int,
    "round": int,
    "regions": str,
    "split": str,
    "known": bool,
    "label_source": str,
    "bag": bool,
    "source_set": str,
    "weight": float,
}
_SPAN_COLUMNS = ("start", "end", "audio_channel")
_RESERVED_COLUMNS = {"trial", "path", "audio", "label", *_SPAN_COLUMNS, *COLUMN_TYPES}


class MetadataColumns:
    """The columns after a row's id, audio and label. A user's column with a reserved name gets the prefix `other_`."""

    def __init__(self, rows: Sequence[ExportRow]) -> None:
        attributes = sorted({column for row in rows for column in row.trial.attributes})
        self._attribute_by_column = {f"other_{a}" if a in _RESERVED_COLUMNS else a: a for a in attributes}
        self.names = [name for name in COLUMN_TYPES if name != "weight" or rows[0].weight is not None]
        self.names += self._attribute_by_column

    def build_cells(self, row: ExportRow) -> dict[str, object]:
        cells = {
            "probability": row.probability,
            "votes": len(row.votes) or None,
            "round": row.votes[0].round if row.votes else None,
            "regions": _format_regions(region for vote in row.votes for region in vote.regions),
            "split": row.split,
            "known": row.is_known,
            "label_source": row.label_source,
            "bag": row.is_bag,
            "source_set": row.trial.set,
            "weight": row.weight,
            **{column: row.trial.attributes.get(name) for column, name in self._attribute_by_column.items()},
        }
        return {name: cells[name] for name in self.names}


def write_span_table(path: Path, rows: Sequence[ExportRow]) -> None:
    """Write a table that refers to the source audio."""
    columns = MetadataColumns(rows)

    def build_row(row: ExportRow) -> list[object]:
        location, channel, start, end = row.span
        span_cells = start if start or end else None, end, channel
        return [row.name, location, row.label, *span_cells, *columns.build_cells(row).values()]

    write_table(path, ["trial", "path", "label", *_SPAN_COLUMNS, *columns.names], map(build_row, rows))


def write_clip_table(path: Path, clips: Sequence[tuple[ExportRow, str]]) -> None:
    """Write a table that refers to exported clips, each given with its path relative to the table."""
    columns = MetadataColumns([row for row, _ in clips])
    cells = ([row.name, clip_path, row.label, *columns.build_cells(row).values()] for row, clip_path in clips)
    write_table(path, ["trial", "path", "label", *columns.names], cells)


def write_history_table(path: Path, state: LabelState) -> None:
    rows = []
    for vote in state.history:
        answer = vote.trial, vote.annotator, vote.verdict, vote.said_at.isoformat(), vote.round
        rows.append((*answer, _format_regions(vote.regions), state.is_current(vote), vote.trusted, vote.source))
    write_table(
        path, ("trial", "annotator", "said", "said_at", "round", "regions", "current", "trusted", "source"), rows
    )


def _format_regions(regions: Iterable[tuple[float, float]]) -> str | None:
    return json.dumps(ordered) if (ordered := sorted(regions)) else None
