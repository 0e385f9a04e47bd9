"""Audio stored in a column of a Parquet file, as Hugging Face's `datasets` writes it."""

import io
import posixpath
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

from scipy.io import wavfile

from curator.audio.file_views import BLOCK_BYTES, ByteRange, create_spooled_file, open_view
from curator.audio.filenames import decode_path
from curator.errors import AudioError
from curator.extras import require_extra

with require_extra("parquet", "Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_ROW_GROUP_CACHE_SIZE = 2  # resource limit on the row groups of audio in temporary storage
_BATCH_BYTES = 32 << 20  # memory limit on a batch of rows, at their mean size
_MAX_BATCH_ROWS = 16  # the limit where the mean size is misleading, as with dictionary encoding
_NAME_COLUMNS = ("path", "file", "file_name", "filename")


def open_parquet(stream: IO[bytes]) -> pq.ParquetFile:
    """Open a file so that reading a batch does not load its whole row group."""
    return pq.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)


def _get_field_names(data_type: pa.DataType) -> set[str]:
    return {field.name for field in data_type} if pa.types.is_struct(data_type) else set()


def _is_audio_type(data_type: pa.DataType) -> bool:
    fields = _get_field_names(data_type)
    return data_type in (pa.binary(), pa.large_binary()) or "bytes" in fields or {"array", "sampling_rate"} <= fields


def find_audio_column(file: pq.ParquetFile) -> str | None:
    """Return the name of the column of encoded files or sample arrays, or None."""
    candidates = [field.name for field in file.schema_arrow if _is_audio_type(field.type)]
    if len(candidates) > 1 and "audio" not in candidates:
        raise AudioError(
            "unreadable", f"the columns {' and '.join(candidates)} could each be the audio; name one 'audio'"
        )
    return "audio" if "audio" in candidates else next(iter(candidates), None)


def read_original_paths(file: pq.ParquetFile, column: str) -> list[str | None]:
    """Return the source path of each row's audio, or None where the file does not store it."""
    paths: list[str | None] = [None] * file.metadata.num_rows
    if "path" in _get_field_names(file.schema_arrow.field(column).type):
        paths = [cell and cell["path"] for cell in file.read([f"{column}.path"])[column].to_pylist()]
    if name_columns := [name for name in _NAME_COLUMNS if name in file.schema_arrow.names and name != column]:
        names = file.read(name_columns[:1]).column(0).to_pylist()
        return [path or (name and str(name)) for path, name in zip(paths, names, strict=True)]
    return paths


def is_embedded(file: pq.ParquetFile, column: str) -> bool:
    """Return False if `column` only refers to external files."""
    if "bytes" not in _get_field_names(file.schema_arrow.field(column).type):
        return True
    cells = (cell for group in range(file.num_row_groups) for cell in _iter_cells(file, column, group))
    return any(cell.is_valid and cell["bytes"].is_valid for cell in cells)


def index_members(stream: IO[bytes]) -> dict[str, Callable[[], IO[bytes]]]:
    """Return an opener for each row, keyed `ROW/FILE` since the original names may be missing or repeated."""
    file = open_parquet(stream)
    column = find_audio_column(file)
    if column is None:
        return {}
    groups = range(file.num_row_groups)
    cell_indices = ((group, index) for group in groups for index in range(file.metadata.row_group(group).num_rows))
    openers: dict[str, Callable[[], IO[bytes]]] = {}
    paths, stem = read_original_paths(file, column), decode_path(Path(stream.name).stem)
    for row, (path, cell_index) in enumerate(zip(paths, cell_indices, strict=True), 1):
        name = posixpath.basename((path or "").replace("\\", "/")) or f"{stem}-{row}"
        openers[f"{row}/{name}"] = partial(_open_cell, file, column, *cell_index)
    return openers


def _iter_cells(file: pq.ParquetFile, column: str, group: int) -> Iterator[pa.Scalar]:
    """Read a row group in batches, since an Arrow array holds at most 2 GB."""
    metadata = file.metadata.row_group(group)
    batch_size = min(_MAX_BATCH_ROWS, 1 + _BATCH_BYTES * metadata.num_rows // max(1, metadata.total_byte_size))
    for batch in file.iter_batches(batch_size, [group], [column], use_threads=False):
        yield from batch[column]


@lru_cache(_ROW_GROUP_CACHE_SIZE)
def _spool_row_group(file: pq.ParquetFile, column: str, group: int) -> list[ByteRange]:
    """Return each row's audio as a range of one temporary file."""
    spool, ranges = create_spooled_file(), []
    for cell in _iter_cells(file, column, group):
        start = spool.tell()
        ranges.append(ByteRange(spool, start, start + spool.write(_encode_cell(cell))))
    return ranges


def _open_cell(file: pq.ParquetFile, column: str, group: int, index: int) -> IO[bytes]:
    return open_view([_spool_row_group(file, column, group)[index]], "")


def _encode_cell(cell: pa.Scalar) -> bytes:
    if not cell.is_valid or not _get_field_names(cell.type):
        return cell.as_py() or b""
    if "bytes" in _get_field_names(cell.type):
        return cell["bytes"].as_py() or b""
    wav, samples = io.BytesIO(), cell["array"].values
    if samples is not None:  # a wide integer column may hold 16-bit values; the decoder finds a float file's scale
        array = samples.to_numpy(zero_copy_only=False)
        array = array.astype("float32") if array.dtype.kind == "i" and array.itemsize > 2 else array
        wavfile.write(wav, cell["sampling_rate"].as_py() or 0, array)
    return wav.getvalue()
