"""The directory layout and five-column protocols of ASVspoof 2019 LA, as the AASIST and RawNet2 recipes read them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from curator.datasets.export.clips import CLIP_TABLE, Clip, build_file_stems, write_clip
from curator.datasets.export.rows import TRAIN_SPLIT, ExportRow
from curator.datasets.export.splitting import get_speaker
from curator.datasets.export.tables import write_clip_table
from curator.files import write_file
from curator.manifests.protocols import escape_protocol_field

PROTOCOL = "protocol.txt"
_PROTOCOL_DIRECTORY = "ASVspoof2019_LA_cm_protocols"
_PROTOCOL_KINDS = {"train": "trn", "dev": "trl", "eval": "trl"}
ENTRIES = (CLIP_TABLE, _PROTOCOL_DIRECTORY, *(f"ASVspoof2019_LA_{part}" for part in _PROTOCOL_KINDS))


def write_dataset(staging: Path, directory: Path, rows: Sequence[ExportRow], clips: Iterable[Clip]) -> list[ExportRow]:
    """The recipes need an eval part, so it repeats the validation split. Its ids have a prefix to stay unique."""
    stems, written = build_file_stems(rows), []
    lines: dict[str, list[str]] = {part: [] for part in _PROTOCOL_KINDS}
    for clip in clips:
        stem = stems[clip.row.name]
        ids = {"train": stem} if clip.row.split == TRAIN_SPLIT else {"dev": stem, "eval": f"eval-{stem}"}
        paths = [f"ASVspoof2019_LA_{part}/flac/{id_}.flac" for part, id_ in ids.items()]
        for (part, id_), path in zip(ids.items(), paths, strict=True):
            write_clip(staging / path, clip)
            lines[part].append(_format_line(clip.row, id_))
        written.append((clip.row, paths[0]))
    for part, kind in _PROTOCOL_KINDS.items():
        write_file(staging / _PROTOCOL_DIRECTORY / f"ASVspoof2019.LA.cm.{part}.{kind}.txt", "".join(lines[part]))
    write_file(staging / PROTOCOL, "".join(_format_line(row, stems[row.name]) for row, _ in written))
    write_clip_table(staging / CLIP_TABLE, written)
    return [row for row, _ in written]


def _format_line(row: ExportRow, trial_id: str) -> str:
    attack = row.trial.attributes.get("attack", "") if row.label == "spoof" else ""
    speaker, attack = map(escape_protocol_field, (get_speaker(row.trial) or "", attack))
    return f"{speaker} {trial_id} - {attack} {row.label}\n"
