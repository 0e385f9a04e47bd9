"""Parquet shards with embedded audio, which Hugging Face `datasets` loads as an audio set."""

import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from curator.datasets.export.clips import Clip, build_file_stems
from curator.datasets.export.rows import SPLITS, ExportRow
from curator.datasets.export.tables import COLUMN_TYPES, MetadataColumns
from curator.extras import require_extra
from curator.types import CLASS_NAMES, SAMPLE_RATE

with require_extra("parquet", "Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

ENTRIES = ("data",)
_ROW_GROUP_BYTES = 16 * 2**20  # of audio; a reader loads a whole row group, so this limits its memory
_ROW_GROUPS_PER_SHARD = 32  # about 500 MB, the shard size that `datasets` writes
_VALUE_TYPES = {str: "string", float: "float64", int: "int64", bool: "bool"}


class _ShardWriter:
    """Writes one split. A split with no rows gets no file, since `datasets` rejects an empty one."""

    def __init__(self, directory: Path, split: str, schema: pa.Schema) -> None:
        self._directory, self._split, self._schema = directory, split, schema
        self._records: list[dict[str, object]] = []
        self._byte_count = self._row_group_count = 0
        self._writer: pq.ParquetWriter | None = None

    def add_record(self, record: dict[str, object], byte_count: int) -> None:
        self._records.append(record)
        self._byte_count += byte_count
        if self._byte_count >= _ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        if self._records:
            self._write_row_group()
        self._close_shard()

    def _close_shard(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _write_row_group(self) -> None:
        if not self._writer:
            self._directory.mkdir(exist_ok=True)
            name = f"{self._split}-{self._row_group_count // _ROW_GROUPS_PER_SHARD:05d}.parquet"
            self._writer = pq.ParquetWriter(self._directory / name, self._schema)
        self._writer.write_table(pa.Table.from_pylist(self._records, self._schema))
        self._records, self._byte_count, self._row_group_count = [], 0, self._row_group_count + 1
        if self._row_group_count % _ROW_GROUPS_PER_SHARD == 0:
            self._close_shard()


def write_dataset(staging: Path, directory: Path, rows: Sequence[ExportRow], clips: Iterable[Clip]) -> list[ExportRow]:
    columns, stems, written = MetadataColumns(rows), build_file_stems(rows), []
    schema = _build_schema(columns.names)
    writers = {split: _ShardWriter(staging / "data", split, schema) for split in SPLITS}
    with ExitStack() as stack:
        for writer in writers.values():
            stack.callback(writer.close)
        for row, flac, _ in clips:
            record = {
                "trial": row.name,
                "audio": {"bytes": flac, "path": f"{stems[row.name]}.flac"},
                "label": CLASS_NAMES.index(row.label) if row.label else None,
            }
            writers[row.split].add_record(record | columns.build_cells(row), len(flac))
            written.append(row)
    return written


def format_card_header(rows: Sequence[ExportRow]) -> str:
    """Return the YAML header of README.md, from which `load_dataset(directory)` finds the splits."""
    splits = [split for split in SPLITS if any(row.split == split for row in rows)]
    data_files = "".join(f"  - split: {split}\n    path: data/{split}-*.parquet\n" for split in splits)
    return f"---\nconfigs:\n- config_name: default\n  data_files:\n{data_files}---\n\n"


def _build_schema(column_names: Sequence[str]) -> pa.Schema:
    """The `huggingface` metadata declares the audio and the class names."""
    values = {name: _VALUE_TYPES[COLUMN_TYPES.get(name, str)] for name in column_names}
    features = {
        "trial": {"_type": "Value", "dtype": "string"},
        "audio": {"_type": "Audio", "sampling_rate": SAMPLE_RATE},
        "label": {"_type": "ClassLabel", "names": CLASS_NAMES},
        **{name: {"_type": "Value", "dtype": dtype} for name, dtype in values.items()},
    }
    audio_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    fields = {"trial": pa.string(), "audio": audio_type, "label": pa.int64()}
    fields |= {name: pa.type_for_alias(dtype) for name, dtype in values.items()}
    return pa.schema(fields, metadata={"huggingface": json.dumps({"info": {"features": features}})})
