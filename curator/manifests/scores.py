"""Reading CM and ASV score files, and tables of a model's precomputed outputs."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from curator.errors import CuratorError
from curator.manifests import Tabular
from curator.manifests.columns import LABEL_NAMES, PATH_NAMES, TRIAL_NAMES, ColumnRoles
from curator.manifests.header_tables import Rows, find_table
from curator.manifests.protocols import split_fields
from curator.manifests.records import RecordTable
from curator.manifests.row_counts import CountedRows
from curator.manifests.score_layouts import is_nii_log, iter_nii_log_rows, iter_numeric_lines, read_headerless_rows
from curator.manifests.sources import open_source
from curator.manifests.text import Line, TableSource, TextFile, normalize_token
from curator.types import CLASS_NAMES, Floats

_TRIAL_ALIASES = (*TRIAL_NAMES, *PATH_NAMES, "name")
_COLUMNS = {"trial": _TRIAL_ALIASES, "score": ("cmscore", "score", "scores", "llr"), "label": LABEL_NAMES}
_LOGIT_COLUMNS = {"trial": _TRIAL_ALIASES, "logit0": ("logit0", "output0"), "logit1": ("logit1", "output1")}
_LOGIT_PAIR = re.compile(r"\[+\s*([^\s,\]]+)[\s,]+([^\s,\]]+)\s*\]+")
_ASV_COLUMNS = {
    "speaker": ("spk", "speaker"),
    "trial": _TRIAL_ALIASES,
    "key": ("asvlabel",),
    "score": ("asvscore", "score"),
}
_ASV_KINDS = ("target", "nontarget", "spoof")
_SUBSETS = {"eval", "progress", "hidden", "hidden_track"}
_DECISION_NAMES = ("label", "labels", "class", "classlabel", "verdict", "isfake", "isspoof", "isreal", "isbonafide")
_MIN_SEPARATED_ROWS, _MIN_SEPARATED_ROWS_WITH_HEADER = 4, 20  # heuristic: fewer keys often separate by chance


@dataclass(frozen=True, slots=True)
class ScoreRow:
    trial: str
    score: float
    label: str | None
    attributes: dict[str, str]
    row: int = field(default=0, compare=False)


def read_scores(
    source: Tabular,
    bonafide_is: int | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    key_ids: Container[str] | None = None,
) -> CountedRows[ScoreRow]:
    """Return one row for each trial. With `key_ids`, from a file of keys, the labels in `source` are ignored."""
    file = replace(open_source(source, encoding), known_ids=key_ids or ())
    score_rows: dict[tuple[str, str], ScoreRow] = {}
    rows, confirming_options = _read_score_rows(file, columns)
    for row, cells in rows:
        trial, label, score = cells.pop("trial"), cells.pop("label", ""), cells.pop("score")
        if not trial:
            raise file.build_error(row, "it has a score but names no trial.")
        if not score and cells.get("problem"):  # as `predict` writes an unreadable file
            file.counts.exclude_row(row, "with no score")
            continue
        parsed_label = file.parse_label(row, label, bonafide_is) if label and key_ids is None else None
        score_row = ScoreRow(trial, _parse_score(file, row, score, bonafide_is), parsed_label, cells, row)
        previous = score_rows.setdefault((trial, cells.get("set", "")), score_row)
        if previous is not score_row:
            if (previous.score, previous.label) != (score_row.score, score_row.label):
                raise file.build_error(row, f"'{trial}' appears twice, with different values.")
            file.counts.exclude_row(row, "duplicate")
    if not score_rows:
        raise CuratorError(f"{file} holds no scores. Expected rows of 'trial score'.")
    if confirming_options and "label" not in (columns or {}):
        _check_labels_are_keys(file, list(score_rows.values()), confirming_options)
    return CountedRows(score_rows.values(), file.counts)


def _check_labels_are_keys(file: TableSource, rows: list[ScoreRow], confirming_options: str) -> None:
    """Raise if a threshold on the score gives every label, as it would if they were the system's own decisions."""
    spoof, bonafide = ([row.score for row in rows if row.label == label] for label in CLASS_NAMES)
    min_row_count = _MIN_SEPARATED_ROWS if confirming_options[-1].isdecimal() else _MIN_SEPARATED_ROWS_WITH_HEADER
    is_separated = spoof and bonafide and (max(spoof) <= min(bonafide) or max(bonafide) <= min(spoof))
    if is_separated and len(rows) >= min_row_count and len({*spoof, *bonafide}) > 1:
        hint = "" if max(spoof) <= min(bonafide) else " The polarity is reversed: bona fide must score higher."
        raise CuratorError(
            f"{file}: the score alone determines every label, so these may be decisions and not keys. "
            f"Pass the ground truth as --keys or, if they are the ground truth, {confirming_options}.{hint}"
        )


def _read_score_rows(source: TextFile | RecordTable, columns: Mapping[str, str] | None) -> tuple[Rows, str]:
    """Return the rows, and the options that confirm the label column if it could hold decisions."""
    if isinstance(source, TextFile) and is_nii_log(source):
        return iter_nii_log_rows(source), ""
    roles = ColumnRoles.from_options(_COLUMNS, columns)
    if roles.is_positional() and "trial" not in roles.overrides and not find_table(source, ColumnRoles(_COLUMNS)):
        roles = ColumnRoles(_COLUMNS, {"trial": "1", **roles.overrides})
    if not (table := find_table(source, roles)):
        assert isinstance(source, TextFile)  # records always have a header
        return read_headerless_rows(source)
    table.require_column("trial")
    table.require_column("score")
    name = normalize_token(table.header[table.column_indices.get("label", 0)])
    is_ambiguous = name in _DECISION_NAMES and {"attack", "decision", "prediction"}.isdisjoint(table.columns)
    return table.iter_rows(), f"--column label={name}" if is_ambiguous else ""


def _parse_score(source: TableSource, row: int, cell: str, bonafide_is: int | None) -> float:
    if cell == "-":  # ASVspoof 5, track 2, from a system with no CM of its own
        raise source.build_error(row, "its CM score is '-'. To measure another column, pass --column score=NAME.")
    if not (pair := _LOGIT_PAIR.fullmatch(cell)):
        return source.parse_number(row, cell, "score")
    if bonafide_is not in (0, 1):
        raise source.build_error(row, "its score is two logits. Say which is bona fide: --bonafide-is 1 (or 0).")
    logits = [source.parse_number(row, logit, "logit") for logit in pair.groups()]
    return logits[bonafide_is] - logits[1 - bonafide_is]


def _find_asv_kind(cells: list[str], subset: str | None = None) -> str | None:
    is_in_subset = subset in (None, "all", *cells) or _SUBSETS.isdisjoint(cells)
    return next((cell.lower() for cell in reversed(cells) if cell.lower() in _ASV_KINDS and is_in_subset), None)


def _iter_asv_lines(file: TextFile, headerless_lines: Iterable[Line]) -> Iterable[Line]:
    """Return rows that start with the speaker and the trial, and end with the ASV score or key."""
    if not (table := find_table(file, ColumnRoles(_ASV_COLUMNS))):
        return headerless_lines
    return (
        (
            row,
            [
                cells.pop("speaker", ""),
                cells.pop("trial", ""),
                *cells.values(),
                cells.get("key", ""),
                cells.get("score", ""),
            ],
        )
        for row, cells in table.iter_rows()
    )


def read_asv_scores(path: Path, keys: Path | None = None, subset: str | None = None) -> dict[str, Floats]:
    """Return the target, nontarget and spoof scores in `subset`. They are joined to `keys` by speaker and trial."""
    file, kinds = TextFile.read(path), dict[tuple[str, ...], str]()
    if key_file := keys and TextFile.read(keys):
        for row, cells in _iter_asv_lines(key_file, ((row, split_fields(line)) for row, line in key_file.iter_lines())):
            if (kind := _find_asv_kind(cells, subset)) and kinds.setdefault(tuple(cells[:2]), kind) != kind:
                raise key_file.build_error(row, f"'{' '.join(cells[:2])}' appears twice, with different keys.")
    groups, unscored = {kind: list[float]() for kind in _ASV_KINDS}, set(kinds)
    # ASVspoof 5 has the speaker, the trial, and the CM, ASV and SASV scores.
    lines = (
        (row, cells[:4] if len(cells) == 5 and not _find_asv_kind(cells) else cells)
        for row, cells in iter_numeric_lines(file)
    )
    for row, cells in _iter_asv_lines(file, lines):
        if not keys and not _find_asv_kind(cells):
            raise file.build_error(row, "no target, nontarget or spoof key. Pass the keys as --asv-keys.")
        if kind := kinds.get(tuple(cells[:2])) if keys else _find_asv_kind(cells, subset):
            unscored.discard(tuple(cells[:2]))
            groups[kind].append(file.parse_number(row, cells[-1], "ASV score"))
        else:
            file.counts.exclude_row(row, f"with no key in {subset}" if subset else "with no key")
    if unscored:
        raise CuratorError(f"{path} has no score for {len(unscored):,} keys, such as '{' '.join(min(unscored))}'.")
    file.counts.used = sum(map(len, groups.values()))
    file.counts.log_summary(path)
    if not all(groups.values()):
        raise CuratorError(f"{path} needs target, nontarget and spoof scores{f' in {subset}' if subset else ''}.")
    return {kind: np.array(values) for kind, values in groups.items()}


def read_outputs(path: Path) -> tuple[list[str], Floats, Floats]:
    """Return trial ids, (n, 1 or 2) outputs and (n, d) embeddings from a score file, a table of logits or an .npz."""
    if path.suffix.lower() == ".npz":
        return _read_arrays(path)
    source = open_source(path)
    is_log = isinstance(source, TextFile) and is_nii_log(source)
    table = None if is_log else find_table(source, ColumnRoles(_LOGIT_COLUMNS))
    rows: list[tuple[int, str, tuple[str, ...]]]
    if table and table.column_indices.keys() == _LOGIT_COLUMNS.keys():
        rows = [(row, cells["trial"], (cells["logit0"], cells["logit1"])) for row, cells in table.iter_rows()]
    else:
        score_rows, _ = _read_score_rows(source, None)
        rows = [(row, cells["trial"], _split_outputs(cells["score"])) for row, cells in score_rows]
    outputs_by_trial: dict[str, list[float]] = {}
    for row, trial, cells in rows:
        outputs = [source.parse_number(row, cell, "score") for cell in cells]
        if len(outputs) != len(rows[0][2]):
            raise source.build_error(row, f"it has {len(outputs)} outputs, but the first row has {len(rows[0][2])}.")
        if trial in outputs_by_trial:
            source.counts.exclude_row(row, "duplicate")
        if outputs_by_trial.setdefault(trial, outputs) != outputs:
            raise source.build_error(row, f"'{trial}' appears twice, with different values.")
    if not outputs_by_trial:
        raise CuratorError(f"{source} holds no scores. Expected rows of 'trial score'.")
    ids = CountedRows(outputs_by_trial, source.counts)
    ids.counts.log_summary(source)
    return ids, np.array(list(outputs_by_trial.values()), np.float32), np.zeros((len(ids), 0), np.float32)


def _split_outputs(cell: str) -> tuple[str, ...]:
    pair = _LOGIT_PAIR.fullmatch(cell)
    return pair.groups() if pair else (cell,)


def _read_arrays(path: Path) -> tuple[list[str], Floats, Floats]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            ids = arrays["trial"].astype(str).tolist()
            outputs = arrays["logits" if "logits" in arrays else "scores"].reshape(len(ids), -1).astype(np.float32)
            embeddings = arrays["embeddings"] if "embeddings" in arrays else np.zeros((len(ids), 0))
    except (KeyError, ValueError, OSError) as error:
        raise CuratorError(
            f"{path} needs a text array 'trial' and a numeric 'scores' or 'logits' ({error})."
        ) from error
    if embeddings.ndim != 2 or len(embeddings) != len(ids):
        raise CuratorError(f"{path} has {len(ids)} trials but embeddings of shape {embeddings.shape}.")
    if not (np.isfinite(outputs).all() and np.isfinite(embeddings).all()):
        raise CuratorError(f"{path} holds NaN or infinite values.")
    return ids, outputs, embeddings.astype(np.float32)
