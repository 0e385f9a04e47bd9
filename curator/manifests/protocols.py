"""Protocols: rows with an id and a label, and no header. The layout is inferred from the fields."""

import re
from collections.abc import Iterator
from itertools import islice
from statistics import mode
from urllib.parse import quote, unquote

from curator.audio.locations import AUDIO_SUFFIXES
from curator.errors import CuratorError
from curator.manifests.text import TextFile, normalize_label

_DF_2021 = "speaker trial compression source attack label trim subset"
_LAYOUTS = [
    layout.split()
    for layout in (
        "trial label",
        "trial label attack",
        "speaker trial attack label",
        "speaker trial environment attack label",
        "trial label speaker phrase environment playback recorder",
        "speaker trial gender codec attack label",
        "corpus speaker trial environment attack label",
        "speaker trial codec transmission attack label trim subset",
        f"{_DF_2021} vocoder task team gender_pair language",
        "speaker trial asv_room asv_mic asv_distance attack_room attack_mic attack attack_distance label trim subset",
        "speaker trial gender codec codec_quality codec_source condition attack label spare",
    )
]
# In speaker verification trials the speaker field is the claimed identity, and a clip may have several.
ASV_KEYS = {"target": "bonafide", "nontarget": "bonafide"}
_SAMPLE_LINES = 200  # heuristic: leading lines from which the layout is inferred
_TIME_OR_SCORE = re.compile(r"-?\d+[.:][\d.:]+")
_NUMERIC = re.compile(r"[-\d.:]*\d(m?s)?|left|right")
_SEGMENT = re.compile(r"[\d.]+-[\d.]+-\w+")  # start-end-label, which follows an utterance's duration and label
_NOT_AN_ID = re.compile(f"-|{_NUMERIC.pattern}|{_SEGMENT.pattern}")
_PUNCTUATED = re.compile(r'[,;|"]')
_SEPARATOR = re.compile(r"\s*[,;|]\s*|\s+")


def split_fields(line: str) -> list[str]:
    if not _PUNCTUATED.search(line):
        return line.split()
    cells = _SEPARATOR.split(line.strip(" \t,;|"))
    return [cell.strip('"') for cell in cells] if '"' in line else cells


def split_labelled_fields(line: str) -> list[str]:
    """Split `line` into fields, keeping "bona fide" as one."""
    return split_fields(re.sub(r"(?i)\bbona fide\b", "bonafide", line) if " fide" in line.lower() else line)


def _detect_layout(cells: list[str]) -> list[str] | None:
    """Return the published layout that `cells` fit. None has a time or a score, and the short ones no two numbers."""
    for layout in (layout for layout in _LAYOUTS if len(layout) == len(cells)):
        row = dict(zip(layout, cells, strict=True))
        numbers = [name for name, cell in row.items() if cell.isdecimal() and name != "speaker"]
        is_numeric = (3 <= len(row) <= 6 and len(numbers) > 1) or (len(row) in (3, 4) and "trial" in numbers)
        is_label = normalize_label(row["label"]) or row["label"].lower() in ("0", "1", *ASV_KEYS)
        has_time = any(map(_TIME_OR_SCORE.fullmatch, cells))
        if is_label and not (is_numeric or has_time) and row.get("gender", "-").lower() in ("f", "m", "-"):
            return _DF_2021.split() if len(cells) == 8 and cells[1].startswith("DF_") else layout
    return None


def _find_label_indices(cells: list[str]) -> set[int]:
    """Return the label's indices from both ends. The set is empty unless the row labels one whole file."""
    indices = [index for index, cell in enumerate(cells) if normalize_label(cell)]
    has_span = any(map(_NUMERIC.fullmatch, cells)) and not any(map(_SEGMENT.fullmatch, cells))
    if layout := _detect_layout(cells):
        indices = [layout.index("label")]
    elif has_span or len({normalize_label(cells[index]) for index in indices}) > 1:
        return set()
    is_one_path = [cell for cell in cells if cell.lower().endswith(AUDIO_SUFFIXES)] == cells[-1:]  # "a fake call.wav"
    return set() if is_one_path or len(cells) == 1 else {*indices, *(index - len(cells) for index in indices)}


def _infer_trial_index(file: TextFile, rows: list[list[str]], layouts: list[list[str]]) -> int:
    """Return the index of the field with the most distinct values. A published layout or a file name breaks a tie."""
    published = mode(layout.index("trial") for layout in layouts) if layouts else None
    if published is not None and any(cell.lower() in ASV_KEYS for cells in rows for cell in cells):
        return published
    ranks = {
        index: (len(set(column)), column[0].lower().endswith(AUDIO_SUFFIXES), index == published)
        for index, column in enumerate(zip(*rows, strict=False))
        if index == published or not any(normalize_label(cell) or _NOT_AN_ID.fullmatch(cell) for cell in column)
    }
    if len(best := [index for index, rank in ranks.items() if rank == max(ranks.values())]) != 1:
        raise CuratorError(f"{file} has no header, and its id field is ambiguous. Pass --column trial=NUMBER.")
    return best[0]


def find_protocol(file: TextFile, trial_index: int | None = None) -> Iterator[tuple[int, dict[str, str]]] | None:
    """Return numbered rows by column name, or None if `file` is not a protocol. Rows may differ in length."""
    sample = {row: split_labelled_fields(line) for row, line in islice(file.iter_lines(), _SAMPLE_LINES)}
    positions = {row: indices for row, cells in sample.items() if (indices := _find_label_indices(cells))}
    if 2 * len(positions) < len(sample) and not any(_detect_layout(sample[row]) for row in positions):
        return None
    modal_positions = mode(map(frozenset, reversed(positions.values())))
    body = {row: sample[row] for row, indices in positions.items() if indices & modal_positions}
    layouts = [layout for cells in body.values() if (layout := _detect_layout(cells))]
    index = _infer_trial_index(file, list(body.values()), layouts) if trial_index is None else trial_index
    return _iter_rows(file, {len(names): names for names in layouts if names.index("trial") == index}, index, min(body))


def _iter_rows(
    file: TextFile, layouts: dict[int, list[str]], trial_index: int, first_row: int
) -> Iterator[tuple[int, dict[str, str]]]:
    for row, cells in file.filter_rows((row, split_labelled_fields(line)) for row, line in file.iter_lines()):
        is_title = row < first_row and not (len(cells) in layouts and re.search(r"_\d", " ".join(cells)))
        if is_title or cells[0].startswith("#"):
            file.counts.exclude_row(row, "title or comment")
            continue
        if layout := layouts.get(len(cells)):
            record = dict(zip(layout, map(unquote, cells), strict=True))
        elif (indices := _find_label_indices(cells)) and trial_index not in indices and trial_index < len(cells):
            record = {"trial": unquote(cells[trial_index]), "label": cells[max(indices)]}
        else:
            raise file.build_error(row, f"it has {len(cells)} fields, which are not an id and one label.")
        if record["label"].lower() in ASV_KEYS:
            record["label"] = ASV_KEYS[record["label"].lower()]
            record.pop("speaker", None)
        yield row, record


def escape_protocol_field(text: str) -> str:
    """Percent-encode `text` so that it is one field and a valid file name. `find_protocol` decodes it."""
    encoded = re.sub(r'[\s,;|"%/\\#:*?<>=+@]', lambda match: quote(match[0], safe=""), text)
    return re.sub(r"^[.-](?=.)", lambda match: f"%{ord(match[0]):02X}", encoded) or "-"
