"""Writing tables, in the format that the output's extension selects."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from curator.errors import CuratorError
from curator.extras import require_extra
from curator.files import write_atomically

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".jsonl", ".json", ".xlsx", "")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,10}")
_FORMULA = re.compile(r"'*(?:[=+@\t\r]|-(?![\d.]*(?:e-?\d+)?$))")
_MAX_EXCEL_ROWS = 1_048_576  # the limit of the .xlsx format


def check_output_path(path: Path | None, *suffixes: str) -> None:
    """Raise unless `path` has one of `suffixes` or is a device or pipe. Call it before any slow work."""
    if path is not None and path.suffix.lower() == ".parquet" and ".parquet" in suffixes:
        with require_extra("parquet", "Parquet"):
            import pyarrow  # noqa: F401
    if path is None or path.suffix.lower() in suffixes or (path.exists() and not (path.is_file() or path.is_dir())):
        return
    *others, last = filter(None, suffixes)
    choices = f"{', '.join(others)} or {last}" if others else last
    raise CuratorError(f"Cannot write {path}: give it the extension {choices}.")


def check_output_directory(path: Path | None) -> None:
    """Raise if `path` is a file or is named like one."""
    if path is not None and not path.is_dir() and (path.exists() or _FILE_SUFFIX.fullmatch(path.suffix.lower())):
        raise CuratorError(f"Cannot write {path}: this output is several files, so name a directory.")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]], separator: str = ",") -> None:
    """Write a table in which no text can run as a formula. `separator` applies if the extension implies none."""
    check_output_path(path, *TABLE_SUFFIXES)
    suffix = path.suffix.lower()
    convert = _to_builtin if suffix in (".parquet", ".xlsx", ".json", ".jsonl") else _escape_formula
    header, body = [str(convert(name)) for name in columns], (list(map(convert, row)) for row in rows)
    with write_atomically(path) as temporary_path:
        if suffix == ".parquet":
            import pandas as pd  # slow to import

            # The object dtype keeps integers as integers in a column with missing values.
            pd.DataFrame(list(body), columns=header, dtype=object).to_parquet(temporary_path, index=False)
        elif suffix == ".xlsx":
            _write_workbook(temporary_path, [header, *body])
        else:
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                if suffix in (".json", ".jsonl"):
                    file.writelines(_iter_json_lines(header, body, as_list=suffix == ".json"))
                else:
                    writer = csv.writer(file, delimiter=_SEPARATORS.get(suffix, separator), lineterminator="\n")
                    writer.writerows(chain([header], body))


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `write_table` puts before a formula-like cell of a text table."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) else cell
    return str(cell) if cell is not None and cell == cell else ""  # NaN is a missing value


def _to_builtin(cell: object) -> object:
    """Convert a NumPy scalar to its Python type, and a non-finite float to None."""
    cell = cell.item() if hasattr(cell, "item") else cell
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def _iter_json_lines(header: list[str], rows: Iterable[list[object]], *, as_list: bool) -> Iterator[str]:
    yield "[" * as_list
    for index, row in enumerate(rows):
        line = json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False, default=str)
        yield f"{',' * bool(index)}\n{line}" if as_list else f"{line}\n"
    yield "\n]\n" * as_list


def _write_workbook(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """`DataFrame.to_excel` is not used, because it writes text such as "=1+1" as a formula."""
    from openpyxl import Workbook  # slow to import
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(rows) > _MAX_EXCEL_ROWS:
        raise CuratorError(f"An Excel sheet holds {_MAX_EXCEL_ROWS:,} rows, not {len(rows):,}. Write .parquet or .csv.")
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("curator")

    def create_text_cell(value: str) -> object:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", value))
        cell.data_type = "s"  # never a formula
        return cell

    for row in rows:
        sheet.append([create_text_cell(value) if isinstance(value, str) else value for value in row])
    workbook.save(path)
