"""Detecting the format of a list of audio files, and the base directories of its relative paths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from curator.audio.locations import AUDIO_SUFFIXES
from curator.errors import CuratorError
from curator.manifests import kaldi
from curator.manifests.columns import ColumnRoles, format_names
from curator.manifests.header_tables import Rows, Table, find_table
from curator.manifests.protocols import find_protocol, split_fields
from curator.manifests.records import RecordTable
from curator.manifests.text import TableSource, TextFile, normalize_token

_ANTIDEEPFAKE_COLUMNS = {"audiochannel", "audioencoding"}
_MAX_TITLE_ROWS = 5  # heuristic: title rows allowed above a plain list
_ASVSPOOF_ID = re.compile(r"([A-Z]{2}_)?[TDE]_\d+")


@dataclass(frozen=True)
class AudioList:
    source: TableSource
    rows: Rows
    roots: list[Path]
    """Candidate base directories for relative paths, in order of priority."""
    table: Table | None = None
    """Set if its columns have names or numbers."""
    has_utterances: bool = False
    is_nemo: bool = False
    """Whether a duration ends a row's span even with no offset."""

    @property
    def has_duration(self) -> bool:
        return self.table is not None and self.table.has_duration


def read_audio_list(source: TextFile | RecordTable, roles: ColumnRoles, fallback: Sequence[str] = ()) -> AudioList:
    """In a table with neither a trial nor a path column, the `fallback` names are tried for the trial."""
    path, trial_number = source.path, roles.overrides.get("trial", "")
    if isinstance(source, TextFile) and path.suffix.lower() == ".scp":
        return AudioList(source, kaldi.iter_rows(source, roles.overrides.get("label")), _get_recipe_roots(path))
    table = find_table(source, roles)
    is_headerless = not table or (roles.overrides.keys() == {"trial"} and table.header[0] == "1")
    trial_index = int(trial_number) - 1 if trial_number.isdecimal() else None
    if isinstance(source, TextFile) and is_headerless and (protocol := find_protocol(source, trial_index)):
        rows = _override_label(protocol, "") if "label" in roles.overrides else protocol
        return AudioList(source, rows, _get_protocol_roots(path), has_utterances=True)
    if table:
        return _convert_table(table, fallback)
    assert isinstance(source, TextFile)  # records always have a header
    plain_rows = _read_plain_list(source)
    is_trial_list = all(_ASVSPOOF_ID.fullmatch(cells.get("trial", "")) for _, cells in plain_rows)
    return AudioList(source, plain_rows, _get_protocol_roots(path), has_utterances=is_trial_list)


def _convert_table(table: Table, fallback: Sequence[str]) -> AudioList:
    source, path, roles = table.source, table.source.path, table.roles
    if fallback and not {"trial", "path"} & table.column_indices.keys():
        roles = replace(roles, aliases={**roles.aliases, "trial": fallback})
    if set(map(normalize_token, table.header)) >= _ANTIDEEPFAKE_COLUMNS:  # its AudioChannel is the number of channels
        roles = replace(roles, overrides={"audio_channel": "", **roles.overrides})
    table = replace(table, roles=roles, column_indices=roles.assign_columns(table.header))
    table.require_column("path", "trial")
    if table.is_unassigned("label") and "original_file" in table.columns:  # MLAAD is all spoofed
        table = replace(table, roles=replace(roles, overrides={**roles.overrides, "label": ""}))
        return AudioList(source, _override_label(table.iter_rows(), "spoof"), list(path.parents[:4]), table)
    if not isinstance(source, RecordTable):
        return AudioList(source, table.iter_rows(), [path.parent], table)
    is_nemo = {"audio_filepath", "duration"} <= set(table.header) and "end" not in table.column_indices
    is_nemo = is_nemo and "duration" not in roles.overrides
    rows = (  # in NeMo, a duration of 0 means to the end of the file
        (row, cells | {"duration": ""} if is_nemo and cells["duration"] == "0" else cells)
        for row, cells in table.iter_rows()
    )
    roots = _get_recipe_roots(path) if source.is_from_recipe else [path.parent]
    return AudioList(source, rows, roots, table, is_nemo=is_nemo)


def _override_label(rows: Rows, label: str) -> Rows:
    return ((row, {**cells, "label": label}) for row, cells in rows)


def _get_recipe_roots(manifest: Path) -> list[Path]:
    """Kaldi and lhotse run from the recipe directory, two levels above data/<set>/."""
    return [*manifest.parents[:3], Path.cwd()]


def _get_protocol_roots(protocol: Path) -> list[Path]:
    if protocol.parent.name.endswith("protocols"):  # ASVspoof: the audio is in sibling directories
        return [protocol.parents[1], protocol.parent]
    if protocol.parent.name == "label":  # Codecfake: label/train.txt lists the files in train/
        return [protocol.parent, protocol.parents[1] / protocol.stem]
    return [protocol.parent]


def _read_plain_list(file: TextFile) -> Rows:
    """Read one path or id per line, as in ASVspoof 2021 trial lists. Lines above the first entry are titles."""
    rows: list[tuple[int, dict[str, str]]] = []
    lines = dict(file.iter_lines())
    for row, fields in file.filter_rows((row, split_fields(line)) for row, line in lines.items()):
        cell = lines[row].strip(' \t,;|"')
        is_audio = cell.lower().endswith(AUDIO_SUFFIXES) and "\t" not in cell
        is_entry = is_audio or len(split_fields(cell)) == 1
        if fields[0].startswith("#") or not (is_entry or rows or row > _MAX_TITLE_ROWS):
            file.counts.exclude_row(row, "title or comment")
        elif is_entry:
            rows.append((row, {"path" if is_audio or re.search(r"[/\\]", cell) else "trial": cell}))
        else:
            rows = []
            break
    if not rows:
        fields = split_fields(next(file.iter_lines(), (0, ""))[1])
        raise CuratorError(
            f"{file} is not a table with a 'path' column, a protocol or a Kaldi wav.scp. It begins: "
            f"{format_names(fields)}. Name its columns, or number them from 1: --column path=NAME --column label=NAME."
        )
    return rows
