"""The exported audio: one 16 kHz mono FLAC clip for each row."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from curator.audio.encode import encode_audio
from curator.audio.trials import read_batch
from curator.context import Context
from curator.datasets.export.rows import ExportRow, compute_short_hash
from curator.errors import AudioError, CuratorError
from curator.progress import create_progress_bar, format_count, log_info
from curator.trials.audio_map import map_over_audio
from curator.trials.references import to_file_stem
from curator.types import Floats

CLIP_TABLE = "trials.csv"


class Clip(NamedTuple):
    row: ExportRow
    flac: bytes
    sample_count: int


def iter_clips(context: Context, rows: Sequence[ExportRow]) -> Iterator[Clip]:
    """Yield the clip of each readable row, and report the others."""
    unread = {row.name: row for row in rows}
    for clip in _iter_readable_clips(context, rows):
        del unread[clip.row.name]
        yield clip
    if unread:
        message = f"{format_count(len(unread), 'trial')} could not be decoded, such as {next(iter(unread))}."
        if len(unread) == len(rows):
            raise CuratorError(f"Nothing was exported: {message} `curator check` lists damaged files.")
        log_info(f"{message} They are left out.")


def _iter_readable_clips(context: Context, rows: Sequence[ExportRow]) -> Iterator[Clip]:
    """A bag's clip is its segments joined, without the rest of the call."""
    row_by_id = {row.trial.id: row for row in rows if not row.is_bag}
    for trial, encoded in map_over_audio(
        context, "Writing audio", _encode_flac, (row.trial for row in row_by_id.values())
    ):
        yield Clip(row_by_id[trial.id], *encoded)
    bags = [row for row in rows if row.is_bag]
    with create_progress_bar("Writing calls", len(bags), "call") as progress:
        for row in bags:
            waves = [wave for _, wave in read_batch(row.segments) if not isinstance(wave, AudioError)]
            if len(waves) == len(row.segments):
                yield Clip(row, *_encode_flac(np.concatenate(waves)))
            progress.update()


def build_file_stems(rows: Sequence[ExportRow]) -> dict[str, str]:
    """Return a file stem by row name. Some file systems ignore case, so names that differ only in it get a hash."""

    def fold(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    counts = Counter(fold(row.name) for row in rows)
    return {
        row.name: to_file_stem(row.name) + (f"~{compute_short_hash(row.name)}" if counts[fold(row.name)] > 1 else "")
        for row in rows
    }


def write_clip(path: Path, clip: Clip) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(clip.flac)


def _encode_flac(wave: Floats) -> tuple[bytes, int]:
    return encode_audio(wave), len(wave)
