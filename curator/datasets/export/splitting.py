"""Train and validation splits that share no recording and no speaker."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from curator.datasets.export.rows import VALIDATION_SPLIT, ExportRow
from curator.errors import CuratorError
from curator.types import Trial

DEFAULT_VALIDATION_FRACTION = 0.2
_SPEAKER_COLUMNS = ("speaker", "caller", "agent")  # in order of preference
_PLACEHOLDER_VALUES = {"", "-", "unknown", "none", "n/a", "na"}

_Stratum = tuple[bool, str | None]
"""Whether the rows come from a train set, and their label."""


def get_speaker(trial: Trial) -> str | None:
    return next(filter(None, (_get_value(trial, column) for column in _SPEAKER_COLUMNS)), None)


def assign_splits(
    rows: Sequence[ExportRow], fraction: float = DEFAULT_VALIDATION_FRACTION, group_by: Sequence[str] = ()
) -> list[ExportRow]:
    """Move whole groups to validation, until it has about `fraction` of each label of the pool and of the base data.

    Ties are broken by digest, so the result needs no seed. Train always keeps some of each stratum.
    """
    groups = _group_rows(rows, [column.lower() for column in group_by])
    totals = Counter(map(_get_stratum, rows))
    # Groups with a rare label go first, so that the common labels that they bring do not overfill validation.
    groups.sort(key=lambda group: min(totals[_get_stratum(rows[index])] for index in group))
    sizes = [Counter(_get_stratum(rows[index]) for index in group) for group in groups]
    taken: Counter[_Stratum] = Counter()
    selected: set[int] = set()

    def compute_cost(counts: Counter[_Stratum], empty_penalty: float) -> float:
        if any(counts[stratum] == total for stratum, total in totals.items()):
            return float("inf")
        errors = ((counts[stratum] / total - fraction) ** 2 for stratum, total in totals.items())
        return sum(errors) + empty_penalty * sum(not counts[stratum] for stratum in totals)

    # The second pass gives each stratum that validation still lacks its smallest group, even an oversized one.
    smallest_first = sorted(range(len(groups)), key=lambda number: len(groups[number]))
    for order, empty_penalty in ((range(len(groups)), 0.0), (smallest_first, 1.0)) if fraction else ():
        for number in order:
            is_cheaper = compute_cost(taken + sizes[number], empty_penalty) < compute_cost(taken, empty_penalty)
            if is_cheaper and groups[number][0] not in selected:
                taken += sizes[number]
                selected.update(groups[number])
    return [replace(row, split=VALIDATION_SPLIT) if index in selected else row for index, row in enumerate(rows)]


def _get_stratum(row: ExportRow) -> _Stratum:
    return row.is_base, row.label


def _get_value(trial: Trial, column: str) -> str | None:
    value = trial.attributes.get(column, "").strip()
    return None if value.lower() in _PLACEHOLDER_VALUES else value


def _group_rows(rows: Sequence[ExportRow], columns: Sequence[str]) -> list[list[int]]:
    """Return the row indices of each connected group: rows that share a file, a speaker or a value of `columns`."""
    available = {column for row in rows for column in row.trial.attributes}
    if missing := [column for column in columns if column not in available]:
        names = ", ".join(sorted(available)) or "none"
        raise CuratorError(f"There is no column '{missing[0]}' for --group-by. The columns are: {names}.")
    components = DisjointSet(range(len(rows)))
    first_indices: dict[tuple[str, str], int] = {}
    for index, row in enumerate(rows):
        links = [("digest", row.trial.digest), ("speaker", get_speaker(row.trial))]
        links += [(column, _get_value(row.trial, column)) for column in ("recording", *columns)]
        for column, value in links:
            if value:
                components.merge(index, first_indices.setdefault((column, value.casefold()), index))
    groups = defaultdict(list)
    for index in sorted(range(len(rows)), key=lambda index: rows[index].trial.digest):
        groups[components[index]].append(index)
    return list(groups.values())
