"""The columns of pool trials that `--where` and `--max-per` read: the user's own, and the built-in ones."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from curator.context import Context
from curator.errors import CuratorError
from curator.store import catalog
from curator.types import Bools, Trial

ScoreTrials = Callable[[Sequence[Trial]], dict[str, float]]
"""Returns scores by content key, omitting the trials that fail."""

_PAGE_SIZE = 50_000  # memory limit: trials loaded at once
_SCORE = "score"
_BUILT_IN_COLUMNS: dict[str, Callable[[Trial], object]] = {
    "trial": lambda trial: trial.name,
    "recording": lambda trial: trial.recording,
    "set": lambda trial: trial.set,
    "path": lambda trial: trial.span.location,
    "audio_channel": lambda trial: "" if trial.span.channel is None else trial.span.channel,
    "start": lambda trial: trial.span.start,
    "seconds": lambda trial: trial.seconds,
}
_SEGMENT_COLUMNS = {"trial", "start", "seconds", _SCORE}


@dataclass(frozen=True)
class ColumnTable:
    """One row for each usable trial of some pool sets, in order of id."""

    ids: list[int]
    content_keys: list[str]
    passes_conditions: Bools
    cells: dict[str, list[str]]
    """By column name as it was requested; "" if missing."""
    uses_model: bool
    """Whether a column holds the model's scores."""

    @property
    def varies_by_segment(self) -> bool:
        """Whether a column can differ between the segments of one channel."""
        return not _SEGMENT_COLUMNS.isdisjoint(map(_normalize_name, self.cells))


def read_column_table(
    context: Context,
    set_names: Sequence[str],
    where: Sequence[str],
    score_trials: ScoreTrials,
    other_columns: Sequence[str] = (),
) -> ColumnTable:
    """Evaluate `where` on the named pool sets, or on all. `score_trials` is called only for the `score` column.

    A user's column takes precedence over a built-in one of the same name.
    """
    from curator.conditions import evaluate_conditions, parse_condition  # slow to import, and most rounds have none

    conditions = list(map(parse_condition, where))
    columns = [*other_columns, *(column for condition in conditions for column in condition.columns)]
    cells, pool_columns = {column: list[str]() for column in columns}, dict.fromkeys([*_BUILT_IN_COLUMNS, _SCORE])
    ids, content_keys, user_columns = list[int](), list[str](), set[str]()
    for page in _iter_trial_pages(context, set_names):
        ids += (trial.id for trial in page)
        content_keys += (trial.content_key for trial in page)
        page_columns = dict.fromkeys(name for trial in page for name in trial.attributes)
        user_columns.update(map(_normalize_name, page_columns))
        pool_columns |= page_columns
        for column, values in cells.items():
            aliases = [name for name in pool_columns if _normalize_name(name) == _normalize_name(column)]
            values += _iter_cells(page, aliases)
    if missing := [column for column in columns if _normalize_name(column) not in map(_normalize_name, pool_columns)]:
        raise CuratorError(f"The pool has no column '{missing[0]}'. Its columns are: {', '.join(pool_columns)}.")
    if score_columns := [name for name in cells if _normalize_name(name) == _SCORE and _SCORE not in user_columns]:
        scores = {key: s for page in _iter_trial_pages(context, set_names) for key, s in score_trials(page).items()}
        cells |= {name: [str(scores.get(key, "")) for key in content_keys] for name in score_columns}
    return ColumnTable(ids, content_keys, evaluate_conditions(conditions, cells, len(ids)), cells, bool(score_columns))


def _normalize_name(column: str) -> str:
    return re.sub(r"[\W_]+", "", column.casefold())


def _iter_trial_pages(context: Context, set_names: Sequence[str]) -> Iterator[list[Trial]]:
    with context.db.read() as tx:
        sets = [info for name in set_names for info in catalog.find_sets(tx, name)]
        sets = sets or [info for info in catalog.list_sets(tx) if info.role == "pool"]
    if invalid := next((info for info in sets if info.role != "pool"), None):
        raise CuratorError(f"'{invalid.name}' is a {invalid.role} set. --set expects a pool set.")
    last_id = 0
    while True:  # One transaction for each page, since the caller may write between pages.
        with context.db.read() as tx:
            page = context.catalog.read_page(tx, sets, last_id, _PAGE_SIZE)
        if not page:
            return
        last_id = page[-1].id
        yield [trial for trial in page if not trial.problem]


def _iter_cells(trials: list[Trial], aliases: list[str]) -> Iterator[str]:
    get_default = next((_BUILT_IN_COLUMNS[name] for name in aliases if name in _BUILT_IN_COLUMNS), lambda _: "")
    for trial in trials:
        yield next((trial.attributes[name] for name in aliases if name in trial.attributes), str(get_default(trial)))
