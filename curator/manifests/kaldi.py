"""Kaldi data directories: `wav.scp`, with optional `segments`, `utt2spk` and label files."""

import re
from collections.abc import Iterator
from pathlib import Path

from curator.audio.locations import is_file
from curator.errors import CuratorError
from curator.manifests.text import TableSource, TextFile

REJECTION_KEY = "\0refusal"
COMMAND_REJECTION = "commands in a manifest are never run; list the file itself"
_LABEL_FILES = [f"utt2{name}" for name in ("label", "labels", "lab", "class", "key", "spoof")]


def find_scp(path: Path) -> Path | None:
    """Return `path` if it is an .scp file, its `wav.scp` if it is a Kaldi data directory, or None."""
    return path if path.suffix.lower() == ".scp" else path / "wav.scp" if is_file(str(path / "wav.scp")) else None


def _read_pairs(scp: TextFile, name: str, *, is_counted: bool = False) -> Iterator[tuple[int, str, str]]:
    """Yield the row number, id and value of each line of the file `name` beside `scp`, if that exists."""
    if not is_file(str(path := scp.path.parent / name)):
        return
    file = scp if path == scp.path else TextFile.read(path, scp.encoding)
    for row, line in file.iter_lines():
        parts = line.split(None, 1)
        if line.startswith("#"):
            scp.skip_row(row, f"comment in {name}")
        elif len(parts) != 2:
            raise file.build_error(row, "expected an id, a space and a value.")
        else:
            scp.counts.read += is_counted
            yield row, parts[0], parts[1]


def _read_mapping(scp: TextFile, *names: str) -> dict[str, tuple[int, str]]:
    """Return the row number and value for each id in the files `names`."""
    mapping: dict[str, tuple[int, str]] = {}
    for name in names:
        for row, key, value in _read_pairs(scp, name):
            if (previous := mapping.setdefault(key, (row, value))[1]) != value:
                raise CuratorError(f"{scp.path.parent / name}, row {row}: '{key}' already has the value '{previous}'.")
    return mapping


def _parse_scp_value(value: str) -> dict[str, str]:
    if value.endswith("|"):
        return {"path": value, REJECTION_KEY: COMMAND_REJECTION}
    if re.search(r":\d+$", value):
        return {"path": value, REJECTION_KEY: "Kaldi archives are not read; extract the audio to files"}
    return {"path": value.strip('"')}


def iter_rows(scp: TextFile, label_file: str | None = None) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield a row for each utterance. An empty `label_file` gives no labels."""
    speakers = _read_mapping(scp, "utt2spk")
    labels = _read_mapping(scp, *(_LABEL_FILES if label_file is None else filter(None, [label_file])))
    unused = dict(labels)
    for row, cells in _iter_utterances(scp):
        unused.pop(name := cells["trial"], None)
        yield row, {**cells, "speaker": speakers.get(name, (0, ""))[1], "label": labels.get(name, (0, ""))[1]}
    for row, _ in unused.values():
        scp.skip_row(row, "label with no utterance")


def _iter_utterances(scp: TextFile) -> Iterator[tuple[int, dict[str, str]]]:
    if not is_file(str(path := scp.path.with_name("segments"))):
        for row, name, value in _read_pairs(scp, scp.path.name, is_counted=True):
            yield row, {"trial": name, **_parse_scp_value(value)}
        return
    recordings, segments = _read_mapping(scp, scp.path.name), TableSource(path)
    unused = dict(recordings)
    for row, name, fields_text in _read_pairs(scp, path.name, is_counted=True):
        parts = fields_text.split()
        if len(parts) not in (3, 4) or parts[0] not in recordings:
            raise segments.build_error(row, f"expected an utterance, a recording in {scp.path.name}, a start, an end.")
        start, end = segments.parse_number(row, parts[1], "start"), segments.parse_number(row, parts[2], "end")
        if start < 0 or (end != -1 and end <= start):  # Kaldi writes -1 for the end of the file
            raise segments.build_error(row, f"a segment cannot run from {parts[1]} to {parts[2]} seconds.")
        scp_row, value = unused.pop(parts[0], recordings[parts[0]])
        span = {"start": str(start), "end": "" if end == -1 else str(end), "audio_channel": "".join(parts[3:])}
        yield scp_row, {"trial": name, "recording": parts[0], **span, **_parse_scp_value(value)}
    for row, _ in unused.values():
        scp.skip_row(row, "recording with no segment")
