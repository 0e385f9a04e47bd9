"""Reading labels from a table, a protocol or a Label Studio export."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from curator.audio.directories import is_directory
from curator.audio.locations import is_url
from curator.errors import CuratorError
from curator.manifests import Tabular, kaldi, studio_exports
from curator.manifests.audio_lookup import join_location, strip_root_placeholder
from curator.manifests.columns import AUDIO_COLUMNS, ColumnRoles
from curator.manifests.entries import ManifestOptions, read_manifest
from curator.manifests.listings import AudioList, read_audio_list
from curator.manifests.records import RecordTable
from curator.manifests.row_counts import CountedRows, RowCounts
from curator.manifests.sources import open_source, to_absolute_path
from curator.manifests.spans import check_unassigned_span_columns, pop_span
from curator.manifests.text import TextFile
from curator.types import StudioSnapshot

_COLUMNS = {**AUDIO_COLUMNS, "set": ("set",), "annotator": ("annotator", "annotatedby", "labeller", "labeler", "rater")}
_RECORDING_NAMES = ("recording", "recordingid", "call", "callid")


@dataclass(frozen=True, slots=True)
class LabelRow:
    row: int
    trial: str
    """The id, or the path as written where the row has no id."""
    label: str
    attributes: dict[str, str] = field(default_factory=dict)
    path: str = ""
    """As written, with forward slashes."""
    location: str = ""
    """`path`, resolved against the table's directory. The file need not exist."""
    channel: int | None = None
    start: float = 0.0
    end: float | None = None

    @property
    def set(self) -> str:
        return self.attributes.get("set", "")

    @property
    def annotator(self) -> str:
        return self.attributes.get("annotator", "")


def read_keys(
    source: Tabular,
    bonafide_is: int | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sample_rate: int | None = None,
) -> CountedRows[LabelRow]:
    """Return the ground-truth labels in any source that `add` accepts. Listed audio need not exist."""
    path = to_absolute_path(source) if isinstance(source, str | os.PathLike) else None
    if not path or path.suffix.lower() == ".parquet" or kaldi.find_scp(path) or not is_directory(str(path)):
        roles = ColumnRoles.from_options(_COLUMNS, columns, sample_rate)
        return _parse_label_rows(_read_label_list(open_source(source, encoding), roles), bonafide_is)
    entries = read_manifest(path, ManifestOptions(bonafide_is=bonafide_is, columns=columns)).entries
    rows, counts = [], RowCounts(read=len(entries))
    for row, entry in enumerate(entries, 1):
        if entry.label:
            name = entry.name or entry.relative_path
            rows.append(LabelRow(row, name, entry.label, entry.attributes, entry.relative_path, *entry.span))
        else:
            counts.exclude_row(0, "with no label")
    return CountedRows(rows, counts)


def read_labels(
    source: Tabular, options: ManifestOptions | None = None
) -> tuple[list[LabelRow] | StudioSnapshot, RowCounts]:
    """Return a table's label rows, or a snapshot if `source` is an export of curator's Label Studio tasks."""
    options = options or ManifestOptions()
    file = open_source(source, options.encoding)
    roles = ColumnRoles.from_options(_COLUMNS, options.columns, options.sample_rate)
    labels = studio_exports.read_export(file, roles) or _read_label_list(file, roles)
    if isinstance(labels, StudioSnapshot):
        return labels, file.counts
    if labels.table:
        check_unassigned_span_columns(labels.table)
    return _parse_label_rows(labels, options.bonafide_is), file.counts


def _read_label_list(source: TextFile | RecordTable, roles: ColumnRoles) -> AudioList:
    audio_list = read_audio_list(source, roles, _RECORDING_NAMES)
    if audio_list.table and audio_list.table.is_unassigned("label"):
        audio_list.table.require_column("label")
    return audio_list


def _parse_label_rows(audio_list: AudioList, bonafide_is: int | None) -> CountedRows[LabelRow]:
    """Return the distinct rows that have a label."""
    label_rows: dict[tuple[object, ...], LabelRow] = {}
    source, directory = audio_list.source, str(audio_list.source.path.parent)
    for row, cells in audio_list.rows:
        trial, path = cells.pop("trial", ""), cells.pop("path", "").replace("\\", "/")
        if (cell := cells.pop("label", None)) is None:
            raise CuratorError(
                f"{source} has no labels. Add a header, or pass --column trial=NAME --column label=NAME."
            )
        if not cell:
            source.counts.exclude_row(row, "with a blank label")
            continue
        if not trial and not path:
            raise source.build_error(row, "it has a label but names no trial.")
        span = pop_span(source, row, cells, has_duration=audio_list.has_duration or audio_list.is_nemo)
        location = path and (path if is_url(path) else join_location(directory, strip_root_placeholder(path)))
        label_row = LabelRow(
            row, trial or path, source.parse_label(row, cell, bonafide_is), cells, path, location, *span
        )
        previous = label_rows.setdefault((trial, path, span, label_row.set, label_row.annotator), label_row)
        if previous.label != label_row.label:
            raise source.build_error(
                row, f"'{label_row.trial}' has another label in row {previous.row}. Keep one, or name the annotators."
            )
        if previous is not label_row:
            source.counts.exclude_row(row, "duplicate")
    return CountedRows(label_rows.values(), source.counts)
