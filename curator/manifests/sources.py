"""Opening a table in any supported format."""

import os
from pathlib import Path

from curator.audio.filenames import decode_path
from curator.errors import CuratorError
from curator.manifests import Tabular, kaldi, lhotse, records
from curator.manifests.records import RecordTable
from curator.manifests.text import TextFile

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_SUGGESTED_FORMATS = {
    **dict.fromkeys([".xls", ".xlsb", ".ods", ".numbers"], ".xlsx or CSV"),
    **dict.fromkeys([".arrow", ".feather", ".pkl"], "Parquet"),
    **dict.fromkeys([".yaml", ".yml"], "JSON lines"),
}


def get_source_name(source: Tabular) -> str:
    return decode_path(os.fspath(source)) if isinstance(source, str | os.PathLike) else "DataFrame"


def to_absolute_path(source: str | os.PathLike[str]) -> Path:
    return Path(decode_path(os.path.abspath(os.path.expanduser(source))))


def open_source(source: Tabular, encoding: str | None = None) -> TextFile | RecordTable:
    if not isinstance(source, str | os.PathLike):
        return records.convert_dataframe(source)
    path = to_absolute_path(source)
    path = kaldi.find_scp(path) or path
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return records.read_parquet(path)
    if suffix in _WORKBOOK_SUFFIXES or path.parent.suffix.lower() in _WORKBOOK_SUFFIXES:
        from curator.manifests.excel import read_sheet  # openpyxl is slow to import

        return read_sheet(path) if suffix in _WORKBOOK_SUFFIXES else read_sheet(path.parent, path.name)
    if suffix in _SUGGESTED_FORMATS:
        raise CuratorError(f"{path}: {suffix} files are not read. Save it as {_SUGGESTED_FORMATS[suffix]}.")
    file = TextFile.read(path, encoding)
    if not records.is_json(file):
        return file
    table = records.parse_json(file)
    return lhotse.flatten_manifest(table) if lhotse.is_manifest(table) else table
