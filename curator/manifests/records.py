"""Tables with typed cells and named columns: JSON, Parquet and DataFrames."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curator.audio import archives
from curator.audio.filenames import decode_path, resolve_disk_path
from curator.errors import CuratorError
from curator.manifests import DataFrame
from curator.manifests.text import TableSource, TextFile

Record = Mapping[str, Any]
_MAX_LIST_LENGTH = 32  # heuristic: a longer list is features or samples, not a trial attribute
_JSON_GAP = re.compile(r"(?:\s+|(?:#|//).*)*+")
_JSON_OPENING = re.compile(rf'{_JSON_GAP.pattern}(\[\s*[{{\]]|\{{\s*")')


@dataclass(frozen=True)
class RecordTable(TableSource):
    rows: list[tuple[int, Record]]
    is_in_memory: bool = False
    is_from_recipe: bool = False
    """Whether its paths are relative to the working directory of a toolkit's recipe."""

    def __str__(self) -> str:
        return "DataFrame" if self.is_in_memory else str(self.path)

    def get_header(self) -> list[str]:
        return list({name: None for _, record in self.rows for name in record})

    def iter_cells(self, header: list[str]) -> Iterator[tuple[int, list[str]]]:
        return ((row, [format_cell(record.get(name)) for name in header]) for row, record in self.rows)


def format_cell(value: Any) -> str:
    """Return a typed cell as it would appear in a CSV file."""
    if isinstance(value, str):
        return decode_path(value).strip()
    if isinstance(value, float):
        return "" if value != value else repr(float(value)).removesuffix(".0")  # NaN is pandas' missing value
    if isinstance(value, Mapping) and "path" in value:  # Hugging Face's audio cell
        return format_cell(value["path"])
    if isinstance(value, Sized) and len(value) > _MAX_LIST_LENGTH:
        return ""
    if hasattr(value, "tolist"):
        return format_cell(value.tolist())
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or isinstance(value, bytes) else decode_path(str(value))


def is_json(file: TextFile) -> bool:
    return file.path.suffix.lower() == ".jsonl" or _JSON_OPENING.match(file.text) is not None


def parse_json(file: TextFile) -> RecordTable:
    """Parse JSON lines, numbered by line, or one JSON list, numbered by item."""
    decoder, values = json.JSONDecoder(), []
    position, line = 0, 1
    try:
        while (gap := _JSON_GAP.match(file.text, position)) and gap.end() < len(file.text):
            value, position = decoder.raw_decode(file.text, gap.end())
            values.append((line + gap[0].count("\n"), value))
            line += file.text.count("\n", gap.start(), position)
    except json.JSONDecodeError as error:
        raise file.build_error(error.lineno, f"the JSON is cut short or damaged ({error.msg}).") from error
    except RecursionError as error:
        raise CuratorError(f"{file} is nested too deeply to be a table.") from error
    rows = _unwrap_items(values[0][1]) if len(values) == 1 else values
    for row, value in rows:
        if not isinstance(value, dict):
            raise file.build_error(row, "expected a JSON object, with a name for each value.")
    return RecordTable(file.path, rows)


def _unwrap_items(document: Any) -> list[tuple[int, Any]]:
    if isinstance(document, dict) and isinstance(document.get("tasks"), list):  # Label Studio's API
        document = document["tasks"]
    elif isinstance(document, dict) and all(isinstance(value, dict) for value in document.values()):  # SpeechBrain
        document = [{"id": name, **value} for name, value in document.items()]
    return list(enumerate(document if isinstance(document, list) else [document], 1))


def convert_dataframe(frame: DataFrame) -> RecordTable:
    """Return the rows of `frame`. Its relative paths are resolved against the current directory."""
    if not hasattr(frame, "itertuples"):
        raise CuratorError(f"Expected a path or a pandas DataFrame, not a {type(frame).__name__}.")
    table = RecordTable(Path.cwd() / "DataFrame", [], is_in_memory=True)
    table.check_row_count(len(frame))
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise CuratorError(f"{table} has the column '{frame.columns[frame.columns.duplicated()][0]}' twice.")
    nullable = frame.astype(object).where(frame.notna(), None)
    table.rows.extend(_enumerate_records(map(str, frame.columns), nullable.itertuples(index=False, name=None)))
    if any(isinstance(cell, Mapping) and cell.get("bytes") for _, row in table.rows[:1] for cell in row.values()):
        raise CuratorError(f"{table} holds the audio itself. Save it with to_parquet(), and add that file.")
    return table


def read_parquet(path: Path) -> RecordTable:
    """Return the file's rows. Embedded audio is not loaded; the path column gets each clip's location instead."""
    from curator.audio import parquet  # pyarrow is optional, and slow to import

    table = RecordTable(path, [])
    try:
        with open(resolve_disk_path(str(path)), "rb") as stream:
            file = parquet.open_parquet(stream)
            table.check_row_count(file.metadata.num_rows)
            audio_column = parquet.find_audio_column(file)
            columns = file.read([name for name in file.schema_arrow.names if name != audio_column]).to_pydict()
            if audio_column and parquet.is_embedded(file, audio_column):
                columns["original_path"] = columns.pop("path", None) or parquet.read_original_paths(file, audio_column)
                columns["path"] = [f"{path.name}/{name}" for name in archives.get_index(str(path))]
            elif audio_column:
                columns[audio_column] = parquet.read_original_paths(file, audio_column)
    except FileNotFoundError as error:
        raise CuratorError(f"{path} does not exist.") from error
    except (parquet.pa.ArrowException, OSError) as error:
        raise CuratorError(f"{path} is damaged, or not a Parquet file ({error}).") from error
    for name, classes in _read_class_names(file.schema_arrow.metadata or {}).items():
        if name in columns:
            columns[name] = [classes.get(number) for number in columns[name]]
    columns.pop("__index_level_0__", None)  # pandas' row numbers
    table.rows.extend(_enumerate_records(columns, zip(*columns.values(), strict=True)))
    return table


def _read_class_names(metadata: Mapping[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Return each Hugging Face `ClassLabel` column's class names by number. The number -1 means no label."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _enumerate_records(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Iterator[tuple[int, Record]]:
    names = list(header)
    return enumerate((dict(zip(names, row, strict=True)) for row in rows), 1)
