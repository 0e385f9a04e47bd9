"""Parsing tables that have a header, with any common separator and optional title rows. All cells stay text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

from curator.errors import CuratorError
from curator.manifests.columns import (
    BOOLEAN_LABELS,
    HEADER_SEARCH_ROWS,
    MILLISECOND_UNITS,
    SAMPLE_UNITS,
    ColumnRoles,
    format_names,
)
from curator.manifests.protocols import split_fields, split_labelled_fields
from curator.manifests.records import RecordTable
from curator.manifests.tables import unescape_formula
from curator.manifests.text import Line, TableSource, TextFile, is_summary_row, normalize_token

Rows = Iterable[tuple[int, dict[str, str]]]
"""Pairs of a row number and that row's cells by column name."""
_Lines = Iterator[Line]

csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # the size limit of a table applies instead

_MAX_HEADER_LENGTH = 1 << 17  # bounds the time spent on a line that is no header
_SEPARATORS = ",;\t| "
_SAMPLE_ROWS = 200  # heuristic: rows that are inspected to guess what an unassigned column contains
_BOOLEAN_VALUES = {**dict.fromkeys(["0", "false", "no", "n"], 0), **dict.fromkeys(["1", "true", "yes", "y"], 1)}


@dataclass(frozen=True)
class Table:
    source: TableSource
    header: list[str]
    column_indices: dict[str, int]
    """The index in `header` for each assigned role."""
    roles: ColumnRoles
    iter_lines: Callable[[], _Lines]
    title_rows: list[int]

    @cached_property
    def columns(self) -> list[str]:
        """The role of each assigned column, and the lower-case name of each other column."""
        reserved = self.roles.aliases.keys() - {"offset", "duration"} | self.column_indices.keys()
        names = [f"other_{name}" if name in reserved else name for name in map(str.lower, self.header)]
        for role, index in self.column_indices.items():
            names[index] = role
        return names

    @property
    def has_duration(self) -> bool:
        return "duration" in self.column_indices

    def iter_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Count the rows, and yield those that are not titles, summaries or repeated headers."""
        source, columns, converters = self.source, self.columns, list(self._iter_converters())
        for row in self.title_rows:
            source.skip_row(row, "title")
        id_indices = [index for role, index in self.column_indices.items() if role in ("trial", "path")]
        for row, cells in source.filter_rows(self.iter_lines(), id_indices):
            if cells == self.header:
                source.counts.exclude_row(row, "repeated header")
                continue
            for role, index in self.column_indices.items() if source.invalid_cells else ():
                if cause := source.invalid_cells.get((row, index)):
                    raise source.build_error(row, f"the {role} {cause}")
            record = dict(zip(columns, cells, strict=True))
            record.pop("", None)
            for role, convert in converters:
                record[role] = record[role] and convert(record[role])
            yield row, record

    def _iter_converters(self) -> Iterator[tuple[str, Callable[[str], str]]]:
        """Yield (role, converter) for each column that has a unit or a label encoding."""
        for role, index in self.column_indices.items():
            name, is_time = normalize_token(self.header[index]), role in ("start", "end", "duration")
            if role == "label" and name in BOOLEAN_LABELS:
                yield role, partial(_convert_boolean_label, BOOLEAN_LABELS[name])
            elif is_time and name.endswith(MILLISECOND_UNITS):
                yield role, lambda cell: f"{cell} ms" if cell[-1].isdecimal() else cell
            elif is_time and self.roles.sample_rate:
                yield role, partial(_convert_samples, self.roles.sample_rate)
            elif is_time and any(unit in name for unit in SAMPLE_UNITS):
                raise CuratorError(f"{self.source}: '{self.header[index]}' counts samples. Pass --sample-rate HZ.")

    def sample_unassigned_columns(self) -> dict[str, list[str]]:
        """Return the first non-empty cells of each column that has no role, by its name in `header`."""
        lines = islice(self.iter_lines(), _SAMPLE_ROWS)
        rows = [cells for _, cells in lines if cells != self.header and not is_summary_row(cells)]
        unassigned = (index for index in range(len(self.header)) if index not in self.column_indices.values())
        samples = {self.header[index]: [cells[index] for cells in rows if cells[index]] for index in unassigned}
        return {name: cells for name, cells in samples.items() if name and cells}

    def is_unassigned(self, role: str) -> bool:
        """Return whether `role` has neither a column nor a `--column` override."""
        return role not in self.column_indices and role not in self.roles.overrides

    def require_column(self, *roles: str) -> None:
        """Raise unless at least one of `roles` has a column."""
        if not self.column_indices.keys() & set(roles):
            raise CuratorError(
                f"{self.source} has no '{roles[0]}' column among: {format_names(self.header)}. "
                f"Name it with --column {roles[0]}=NAME."
            )

    def build_ambiguity_error(self, name: str, role: str) -> CuratorError:
        return CuratorError(
            f"{self.source}: the column '{name}' looks like the {role}. If it is, pass --column '{role}={name}'; "
            f"if not, --column {role}= with no name."
        )


def _convert_samples(sample_rate: int, cell: str) -> str:
    return f"{float(cell) / sample_rate:.6f}" if re.fullmatch(r"\d+(\.\d*)?", cell) else cell


def _convert_boolean_label(labels: tuple[str, str], cell: str) -> str:
    value = _BOOLEAN_VALUES.get(re.sub(r"[.,]0+$", "", cell.lower()))
    return cell if value is None else labels[value]


def find_table(source: TextFile | RecordTable, roles: ColumnRoles) -> Table | None:
    """Return the table whose header is the line with the most known column names, or None if no line has any."""
    lines: Callable[[], _Lines]
    title_rows = []
    if isinstance(source, RecordTable):
        header = source.get_header()
        if not header:
            raise CuratorError(f"{source} has no rows.")
        lines = partial(source.iter_cells, header)
    elif match := _find_header(source, roles):
        row, separator, header = match
        lines = partial(_iter_body_lines, source, row, separator, header)
        title_rows = [number for number, _ in islice(source.iter_lines(), row) if number < row]
    elif roles.is_positional():
        width = max(len(split_labelled_fields(line)) for _, line in source.iter_lines())
        header, lines = list(map(str, range(1, width + 1))), partial(_iter_headerless_lines, source, width)
    elif any(roles.overrides.values()):
        raise CuratorError(f"{source} has no header with the column '{next(filter(None, roles.overrides.values()))}'.")
    else:
        return None
    try:
        return Table(source, header, roles.assign_columns(header), roles, lines, title_rows)
    except CuratorError as error:
        raise CuratorError(f"{source}: {error}") from error


def _find_header(file: TextFile, roles: ColumnRoles) -> tuple[int, str, list[str]] | None:
    """Return the header's row number, separator and cells, or None."""
    known_names, best, best_count = roles.get_known_names(), None, 0
    id_names = roles.get_known_names("trial", "path")
    numbered_lines = islice(enumerate(file.iter_raw_lines(), 1), HEADER_SEARCH_ROWS)
    lines = [(row, line) for row, line in numbered_lines if re.search(r"[^\W_]", line)]
    for (row, line), (_, next_line) in pairwise(lines + lines[-1:]):
        for separator in _SEPARATORS:
            cells = _split_header(line, separator)
            matches = known_names.intersection(map(normalize_token, cells))
            if len(matches) <= best_count:
                continue
            # A title may contain known names too, but seldom has as many cells as the next line.
            has_same_width = 1 < len(cells) == len(_split_header(next_line, separator))
            if separator == " ":
                has_blanks_below = len(matches) == len(cells) > len(split_fields(next_line)) == len(next_line.split())
                is_header = len(matches) > 1 and (has_same_width or (has_blanks_below and "\t" not in next_line))
            else:
                is_header = len(matches) > 1 or has_same_width or bool(matches & id_names)
            if is_header:
                best, best_count = (row, separator, cells), len(matches)
    return best


def _split_header(line: str, separator: str) -> list[str]:
    line = line[:_MAX_HEADER_LENGTH].lstrip("# ").rstrip()
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [unescape_formula(cell.strip().strip('"')) for cell in cells]


def _iter_body_lines(file: TextFile, header_row: int, separator: str, header: list[str]) -> _Lines:
    is_mlaad = separator == "|" and "transcript" in header  # MLAAD transcripts have unbalanced quotes
    reader = _create_csv_reader(islice(file.iter_raw_lines(), header_row, None), separator, quoted=not is_mlaad)
    row, has_escapes = header_row, "'" in file.text
    try:
        for raw in reader:
            row = header_row + reader.line_num
            cells = [unescape_formula(cell.strip()) for cell in raw] if has_escapes else list(map(str.strip, raw))
            if separator == "\t" and any(cells[len(header) :]):  # repeated tabs align the columns
                cells = list(filter(None, cells)) if sum(map(bool, cells)) == len(header) else cells
            yield row, _pad_cells(file, row, cells, len(header))
    except csv.Error as error:
        raise file.build_error(row + 1, f"a quote is not closed properly ({error}).") from error


def _iter_headerless_lines(file: TextFile, width: int) -> _Lines:
    return ((row, _pad_cells(file, row, split_labelled_fields(line), width)) for row, line in file.iter_lines())


def _pad_cells(file: TextFile, row: int, cells: list[str], width: int) -> list[str]:
    if len(cells) == width:
        return cells
    if any(cells[width:]):
        raise file.build_error(row, f"it has {len(cells)} cells, but the header has {width}.")
    return cells[:width] + [""] * (width - len(cells))


def _create_csv_reader(lines: Iterable[str], separator: str, *, quoted: bool) -> Any:
    # Spaces after a closing quote are an error for the strict parser.
    trailing_spaces = re.compile(rf'" +(?={re.escape(separator)}|$)')
    stripped_lines = (trailing_spaces.sub('"', line) if quoted and '" ' in line else line for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(stripped_lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=True)
