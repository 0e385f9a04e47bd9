"""One lhotse cut manifest for each split. They are JSON lines, so writing them does not need lhotse."""

import gzip
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from curator.datasets.export.clips import CLIP_TABLE, Clip, build_file_stems, write_clip
from curator.datasets.export.rows import SPLITS, ExportRow
from curator.datasets.export.splitting import get_speaker
from curator.datasets.export.tables import MetadataColumns, write_clip_table
from curator.files import write_file
from curator.types import SAMPLE_RATE

_MANIFEST_NAMES = {split: f"cuts_{split}.jsonl.gz" for split in SPLITS}
ENTRIES = ("audio", CLIP_TABLE, *_MANIFEST_NAMES.values())


def write_dataset(staging: Path, directory: Path, rows: Sequence[ExportRow], clips: Iterable[Clip]) -> list[ExportRow]:
    """Audio paths are absolute, because lhotse resolves a relative one against the working directory."""
    columns, stems, written = MetadataColumns(rows), build_file_stems(rows), []
    lines: dict[str, list[str]] = {}
    for clip in clips:
        path = f"audio/{stems[clip.row.name]}.flac"
        write_clip(staging / path, clip)
        cut = _build_cut(clip, directory / path, {"label": clip.row.label, **columns.build_cells(clip.row)})
        lines.setdefault(clip.row.split, []).append(f"{json.dumps(cut)}\n")
        written.append((clip.row, path))
    for split, split_lines in lines.items():
        write_file(staging / _MANIFEST_NAMES[split], gzip.compress("".join(split_lines).encode(), mtime=0))
    write_clip_table(staging / CLIP_TABLE, written)
    return [row for row, _ in written]


def _build_cut(clip: Clip, path: Path, custom: dict[str, object]) -> dict[str, object]:
    name, duration = clip.row.name, clip.sample_count / SAMPLE_RATE
    span = {"id": name, "start": 0.0, "duration": duration, "channel": 0}
    recording = {
        "id": name,
        "sources": [{"type": "file", "channels": [0], "source": str(path)}],
        "sampling_rate": SAMPLE_RATE,
        "num_samples": clip.sample_count,
        "duration": duration,
        "channel_ids": [0],
    }
    supervision = span | {"recording_id": name, "speaker": get_speaker(clip.row.trial), "custom": custom}
    return span | {"supervisions": [supervision], "recording": recording, "type": "MonoCut"}
