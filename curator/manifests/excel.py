"""Excel workbooks. A sheet is converted to CSV text, so that its titles, header and totals are parsed as in CSV."""

import csv
import io
import warnings
import zipfile
import zlib
from collections import defaultdict
from datetime import time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.utils.exceptions import InvalidFileException

from curator.errors import CuratorError
from curator.manifests.columns import HEADER_SEARCH_ROWS, PATH_NAMES, TRIAL_NAMES
from curator.manifests.records import format_cell
from curator.manifests.text import TableSource, TextFile, normalize_token, read_bytes

_READ_ERRORS = (zipfile.BadZipFile, zlib.error, InvalidFileException, KeyError, ValueError, SyntaxError, OSError)
_UNCOMPUTED = "is a formula with no stored result. Open the workbook in a spreadsheet program and save it."
_CLOCK_TIME = "is stored as hours and minutes (h:mm), but may mean minutes and seconds. Type it as 0:00:30 or 30."


def read_sheet(workbook: Path, name: str | None = None) -> TextFile:
    """Return the sheet `name`, by default the one that lists audio, as CSV text."""
    content = io.BytesIO(read_bytes(workbook))
    try:
        # openpyxl warns about unsupported styles and extensions.
        with zipfile.ZipFile(content) as archive, warnings.catch_warnings(action="ignore"):
            TableSource(workbook).check_byte_count(sum(member.file_size for member in archive.infolist()))
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some writers store wrong dimensions
            is_uncomputed = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            return _convert_sheet(workbook, _select_sheet(workbook, book.worksheets, name), is_uncomputed)
    except _READ_ERRORS as error:
        raise CuratorError(f"{workbook} is damaged, locked or not an Excel workbook ({error}).") from error


def _convert_sheet(workbook: Path, sheet: Any, is_uncomputed: bool) -> TextFile:
    """Each row that a merged cell covers gets its value. In an uncomputed workbook, a result of 0 is a placeholder."""
    text, invalid_cells, merges = io.StringIO(), {}, defaultdict(list)
    with sheet._get_source() as xml:  # read-only mode has no public access to merges, nor to formulas with values
        for _, element in iterparse(xml):
            if (tag := element.tag.rpartition("}")[2]) == "mergeCell":
                column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merges[first_row].append((column - 1, last_row))
            elif tag == "row":
                for cell in element.iterfind("{*}c[@r][{*}f]"):
                    value = cell.findtext("{*}v")
                    if (is_uncomputed and value == "0") or not (value or cell.get("t") == "str"):
                        row, column = coordinate_to_tuple(cell.attrib["r"])
                        invalid_cells[row, column - 1] = _UNCOMPUTED
                element.clear()
    merged: dict[int, tuple[int, str]] = {}
    for row, cells in enumerate(sheet.iter_rows(), 1):
        values = {index: format_cell(cell.value).replace("\n", " ") for index, cell in enumerate(cells)}
        for index, cell in enumerate(cells):
            if (row, index) in invalid_cells:
                values[index] = "UNCOMPUTED-FORMULA"
            elif _is_ambiguous_time(cell):
                invalid_cells[row, index] = _CLOCK_TIME
        merged |= {index: (last_row, values.get(index, "")) for index, last_row in merges.get(row, ())}
        values |= {index: value for index, (last_row, value) in merged.items() if row <= last_row}
        csv.writer(text, lineterminator="\n").writerow(values.get(i, "") for i in range(max(values, default=-1) + 1))
    return TextFile(workbook, text.getvalue(), invalid_cells=invalid_cells)


def _is_ambiguous_time(cell: Any) -> bool:
    """Excel stores a typed 0:30 as half an hour with the format h:mm, and 25:30 as a duration of over a day."""
    if isinstance(cell.value, timedelta) and cell.value.days:
        return True
    return isinstance(cell.value, time) and ":s" not in cell.number_format.lower() and not cell.value.second


def _select_sheet(workbook: Path, sheets: list[Any], name: str | None) -> Any:
    if name:
        candidates = [sheet for sheet in sheets if sheet.title.lower() == name.lower()]
    else:
        tokens = {sheet: _read_leading_tokens(sheet) for sheet in sheets}
        non_empty = [sheet for sheet in sheets if tokens[sheet]]
        candidates = [sheet for sheet in non_empty if tokens[sheet] & {*PATH_NAMES, *TRIAL_NAMES}] or non_empty
        if not candidates:
            raise CuratorError(f"{workbook} is empty.")
    if len(candidates) != 1:
        titles = [sheet.title for sheet in candidates or sheets]
        raise CuratorError(f"{workbook} has the sheets {', '.join(titles)}. Name one, as in '{workbook}/{titles[0]}'.")
    return candidates[0]


def _read_leading_tokens(sheet: Any) -> set[str]:
    cells = (cell for row in islice(sheet.values, HEADER_SEARCH_ROWS) for cell in row)
    return {normalize_token(format_cell(cell)) for cell in cells} - {""}
