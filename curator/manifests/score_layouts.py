"""Score files with no header. Each column's role is inferred from all its values, and ambiguity is an error."""

import re
from collections.abc import Iterator
from itertools import islice

from curator.errors import CuratorError
from curator.manifests.columns import HEADER_SEARCH_ROWS
from curator.manifests.header_tables import Rows
from curator.manifests.protocols import ASV_KEYS, split_labelled_fields
from curator.manifests.text import Line, TextFile, is_summary_row, normalize_label

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_NII_LINE = re.compile(r"^Output,", re.MULTILINE)
_NII_LABELS = {"0": "spoof", "1": "bonafide", "-1": ""}
_BINARY = re.compile(r"[01](\.0+)?")
_MAX_FIELDS = 6  # heuristic: a line with more fields is not used to infer the layout

Column = tuple[str, ...]


def is_nii_log(file: TextFile) -> bool:
    return _NII_LINE.search(file.text) is not None


def iter_nii_log_rows(file: TextFile) -> Rows:
    """Yield the `Output, trial, label, score[, confidence]` lines of an inference log."""
    for row, line in file.iter_lines():
        cells = [cell.strip() for cell in line.split(",")]
        if not _NII_LINE.match(line):
            file.skip_row(row, "log message")
        elif len(cells) < 4 or cells[2] not in _NII_LABELS:
            raise file.build_error(row, "expected 'Output, trial, label, score'.")
        else:
            file.counts.read += 1
            yield row, {"trial": cells[1], "label": _NII_LABELS[cells[2]], "score": cells[3]}


def _split_score_line(line: str) -> list[str]:
    if "," in line and re.search(r"[^,][\s;]-?\d+,\d", line):  # another separator is in use: decimal comma
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    if "\t" in line and " " in line:  # an id may hold spaces
        cells = [cell.strip(' "') for cell in line.split("\t") if cell.strip()]
        if any(map(_NUMBER.fullmatch, cells)) and not any(map(normalize_label, cells[0].split()[1:])):
            return cells
    return split_labelled_fields(line)


def _get_numeric_mask(cells: list[str]) -> tuple[bool, ...]:
    return tuple(_NUMBER.fullmatch(cell) is not None for cell in cells[1:])


def iter_numeric_lines(file: TextFile) -> Iterator[Line]:
    """Yield rows of an id and at least one number. Lines above the first with the modal layout are titles."""
    sample = [(row, _split_score_line(line)) for row, line in islice(file.iter_lines(), HEADER_SEARCH_ROWS)]
    sample = [
        (row, cells) for row, cells in sample if len(cells) <= _MAX_FIELDS and not is_summary_row(cells)
    ] or sample
    masks = [(row, _get_numeric_mask(cells)) for row, cells in sample]
    candidates = [mask for _, mask in reversed(masks) if any(mask)]
    if not candidates:
        return
    modal_mask = max(candidates, key=candidates.count)
    first_row = next(row for row, mask in masks if mask == modal_mask)
    for row, cells in file.filter_rows((row, _split_score_line(line)) for row, line in file.iter_lines()):
        # Unlike a title, a malformed row begins with an id such as LA_E_1000147, and a valid one may be named "mean".
        is_row = len(cells) == len(modal_mask) + 1 and re.search(r"_\d|\.\w{3,4}$", cells[0])
        if cells[0].startswith("#") or (row < first_row and not is_row and _get_numeric_mask(cells) != modal_mask):
            file.counts.exclude_row(row, "title or comment")
        elif len(cells) != len(modal_mask) + 1:
            raise file.build_error(row, f"it has {len(cells)} fields, but the rows before have {len(modal_mask) + 1}.")
        else:
            yield row, cells


def read_headerless_rows(file: TextFile) -> tuple[Rows, str]:
    """Return the rows, and the options that confirm the layout if it is not a published one with keys."""
    if not (lines := list(iter_numeric_lines(file))):
        return [], ""
    columns = list(zip(*(cells for _, cells in lines), strict=True))
    is_nii = _is_nii_table(columns)
    roles = {"trial": 0, "label": 1, "score": 2} if is_nii else _infer_roles(file, columns)
    if "label" in roles:
        for _, cells in lines:
            cells[roles["label"]] = (_NII_LABELS if is_nii else ASV_KEYS).get(label := cells[roles["label"]], label)
    rows = ((row, {role: cells[index] for role, index in roles.items()}) for row, cells in lines)
    return rows, "" if is_nii or "attack" in roles else _format_options(roles)


def _is_number_column(column: Column) -> bool:
    sample = column[:HEADER_SEARCH_ROWS]
    return 2 * sum(_NUMBER.fullmatch(cell) is not None for cell in sample) >= len(sample)


def _is_label_column(column: Column) -> bool:
    """Require only a majority of labels, so that a misspelt label is reported with its row number."""
    non_labels = {cell for cell in set(column) if not normalize_label(cell) and cell not in ASV_KEYS}
    return 2 * sum(map(non_labels.__contains__, column)) < len(column)


def _is_binary(column: Column) -> bool:
    return all(map(_BINARY.fullmatch, set(column)))


def _is_nii_table(columns: list[Column]) -> bool:
    """Match the columns trial, label (-1 if unknown), score and confidence."""
    is_labelled = len(columns) == 4 and set(columns[1]) <= _NII_LABELS.keys()
    return is_labelled and all(map(_is_number_column, columns[2:])) and not _is_binary(columns[3])


def _is_asvspoof_2019(columns: list[Column]) -> bool:
    """Match the columns trial, attack, key and score. Bona fide rows may repeat their key as the attack."""
    if len(columns) != 4 or _is_number_column(columns[1]) or not _is_label_column(columns[2]):
        return False
    is_second_label = all(map(normalize_label, set(columns[1]))) and columns[1] != columns[2]
    return len(set(columns[0])) >= len(set(columns[1])) and not is_second_label


def _infer_roles(file: TextFile, columns: list[Column]) -> dict[str, int]:
    if _is_asvspoof_2019(columns):
        return {"trial": 0, "attack": 1, "label": 2, "score": 3}
    numbers = [index for index, column in enumerate(columns) if _is_number_column(column)]
    labels = [index for index, column in enumerate(columns) if _is_label_column(column)]
    texts = [index for index, column in enumerate(columns) if index not in numbers + labels]
    if 0 in numbers and _is_id_column(columns[0], [columns[index] for index in texts]):
        numbers, texts = numbers[1:], [0]
    if len(numbers) > 1 and not labels:
        labels = [index for index in numbers if _is_binary(columns[index])]
        numbers = [index for index in numbers if index not in labels] or labels
    distinct_counts = {index: len(set(columns[index])) for index in texts or [0] if set(columns[index]) != {"-"}}
    ids = [index for index, count in distinct_counts.items() if count == max(distinct_counts.values())] or [0]
    for role, candidates in (("score", numbers), ("label", labels), ("trial", ids)):
        if len(candidates) > 1:
            raise _build_ambiguity_error(file, role, candidates, {"trial": ids[0], "score": numbers[-1]})
    if not numbers:
        raise CuratorError(f"{file} holds no scores. Expected rows of 'trial score'.")
    return {"trial": ids[0], "score": numbers[0]} | ({"label": labels[0]} if labels else {})


def _is_id_column(numbers: Column, texts: list[Column]) -> bool:
    """Return whether a numeric first column holds the ids: true unless a text column has as many distinct values."""
    return all(len(set(text)) < len(set(numbers)) or set(text) == {"-"} for text in texts)


def _format_options(roles: dict[str, int]) -> str:
    return " ".join(f"--column {role}={index + 1}" for role, index in roles.items())


def _build_ambiguity_error(file: TextFile, role: str, candidates: list[int], defaults: dict[str, int]) -> CuratorError:
    example = _format_options(defaults | {role: candidates[0]})
    return CuratorError(
        f"{file} has no header, and its {role} could be column {' or '.join(str(n + 1) for n in candidates)}. "
        f"Add a header line (trial, score, label; or trial, logit0, logit1), or say which, as in: {example}"
    )
