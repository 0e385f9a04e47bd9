"""The `--where` language: comparisons of a column with a value, combined with and, or, not and parentheses.

An expression is never run as Python or SQL. A value that is a number or a date is compared as one.
"""

import operator
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import translate
from typing import Any

import numpy as np
import pandas as pd
from lark import Lark, Token, Transformer_NonRecursive, Tree, UnexpectedCharacters, UnexpectedToken
from lark.exceptions import VisitError
from pandas.tseries.api import guess_datetime_format

from curator.errors import CuratorError
from curator.types import Bools

_GRAMMAR = r"""
?disjunction: conjunction (("or"i | "|" | "||") conjunction)*
?conjunction: term (("and"i | "&" | "&&") term)*
?term: comparison | "(" disjunction ")" | _NOT term -> negation
comparison: column [negated] (RELATION value | LIKE value | IN ("(" | "[") value ("," value)* (")" | "]"))
negated: _NOT
column: QUOTED | WORD+
value: QUOTED | WORD+

_NOT: "not"i
IN: "in"i
LIKE: "like"i
RELATION: /[<>=!]=|<>|[<>=]/
QUOTED: /'[^']*'|"[^"]*"|`[^`]*`/
WORD: /[^\s<>=!()\[\],&|'"`]+/i
%ignore /\s+/
"""
# The basic lexer reserves the keywords in every position.
_PARSER = Lark(_GRAMMAR, start="disjunction", parser="lalr", lexer="basic")
# A syntax error reports the first of these terminals that the parser would have accepted.
_EXPECTATIONS = {
    "IN": "one of = != < <= > >= in like",
    "_NOT": "a column",
    "QUOTED": "a value",
    "RPAR": "a closing bracket",
    "LSQB": "a list in brackets",
}

_MAX_CHARACTERS = 100_000  # resource limit on the length of one expression
_DATE_SAMPLE_SIZE = 20  # cells from which date formats are guessed; a heuristic
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_QUANTITY = re.compile(r"-?(0|[1-9]\d{0,5})(\.\d+)?(e[-+]?\d\d?)?")  # an id is longer or has leading zeros
_DECIMAL_COMMA = r"^([-+]?\d+),(\d{1,2}|\d{4,}|\d+[eE][-+]?\d+)$"  # in 1,234 the comma may group thousands
_ISO_DATE = re.compile(r"\d{4}-\d\d?-\d\d?([T ]\d.*)?")
_NON_ISO_DATE = re.compile(r"\d+([/.-])\d+\1\d+")


@dataclass(frozen=True)
class Condition:
    columns: list[str]
    tree: Tree[Token]


def parse_condition(text: str) -> Condition:
    if len(text) > _MAX_CHARACTERS:
        raise CuratorError(f"--where has {len(text):,} characters; expected at most {_MAX_CHARACTERS:,}.")
    try:
        tree = _PARSER.parse(text)
    except (UnexpectedToken, UnexpectedCharacters) as error:
        accepted = error.interactive_parser.accepts()
        expected = next((name for terminal, name in _EXPECTATIONS.items() if terminal in accepted), "`and` or `or`")
        actual = str(error.token) if isinstance(error, UnexpectedToken) else error.char
        raise CuratorError(
            f'Cannot parse --where "{text}": expected {expected}, but found {repr(actual) if actual else "the end"}. '
            "Write it like: day >= 2027-01-01 and (line = mobile or caller in (ann, 'bo li'))."
        ) from None
    return Condition([_join_tokens(node.children) for node in tree.find_data("column")], tree)


def evaluate_conditions(conditions: Sequence[Condition], cells: Mapping[str, list[str]], row_count: int) -> Bools:
    """Return a mask of the rows that meet every condition. `cells` maps each column to its values, "" if missing."""
    evaluator = _MaskEvaluator(pd.DataFrame(cells, dtype=str))
    try:
        masks = [evaluator.transform(condition.tree) for condition in conditions]
    except VisitError as error:
        raise error.orig_exc from None
    return np.logical_and.reduce([np.ones(row_count, bool), *masks])


def _join_tokens(tokens: Sequence[Any]) -> str:
    return str(tokens[0][1:-1]) if tokens[0].type == "QUOTED" else " ".join(tokens)


class _MaskEvaluator(Transformer_NonRecursive[Token, Bools]):
    """Reduces a parse tree to a row mask. Lark calls each method for the grammar rule of the same name."""

    def __init__(self, table: pd.DataFrame) -> None:
        super().__init__()
        self._table = table

    column = value = staticmethod(_join_tokens)
    disjunction = staticmethod(np.logical_or.reduce)
    conjunction = staticmethod(np.logical_and.reduce)

    def negation(self, masks: list[Bools]) -> Bools:
        return ~masks[0]

    def comparison(self, children: list[Any]) -> Bools:
        column, negated, relation, *values = children
        cells = self._table[column]
        distinct = pd.Series(cells.unique(), dtype=str)
        mask = cells.isin(distinct[_compare_cells(column, distinct, relation.lower(), values)]).to_numpy(bool)
        return ~mask if (negated is not None) != (relation in ("!=", "<>")) else mask


def _compare_cells(column: str, cells: pd.Series, relation: str, values: list[str]) -> pd.Series:
    if relation == "like":
        return cells.str.casefold().map(re.compile(translate(values[0].casefold().replace("%", "*"))).match).notna()
    if relation in _ORDERINGS:
        operands, value = _convert_operands(column, cells, values[0])
        if isinstance(value, str) and _NON_ISO_DATE.match(value):
            raise CuratorError(f"Write the date '{values[0]}' in --where as year-month-day, such as 2027-01-31.")
        return _ORDERINGS[relation](operands, value) & (cells != "")
    # Ids such as 007 and 7 differ, so a value is converted to a number or a date only if it equals no cell as text.
    literals = {value.casefold() for value in values}
    mask = cells.str.casefold().isin(literals)
    for unmatched in literals.difference(cells.str.casefold()):
        if _QUANTITY.fullmatch(unmatched) or _ISO_DATE.fullmatch(unmatched.upper()):
            mask |= operator.eq(*_convert_operands(column, cells, unmatched.upper(), strict=False))
    return mask


def _convert_operands(column: str, cells: pd.Series, value: str, *, strict: bool = True) -> tuple[pd.Series, Any]:
    """Return `cells` and `value` converted to the type of `value`: number, date or text."""
    if _NUMBER.fullmatch(value):
        numbers = pd.to_numeric(cells.str.replace(_DECIMAL_COMMA, r"\1.\2", regex=True), "coerce")
        if strict and len(invalid := cells[numbers.isna() & (cells != "")]):
            raise CuratorError(
                f"--where compares '{column}' with {value}, but it holds '{invalid.iloc[0]}', not a number."
            )
        return numbers, float(value)
    if not _ISO_DATE.fullmatch(value):
        return cells.str.casefold(), value.casefold()
    timestamp = pd.to_datetime(value, format="ISO8601", utc=True, errors="coerce")
    if not isinstance(timestamp, datetime) or pd.isna(timestamp):
        raise CuratorError(f"'{value}' in --where is not a date. Expected year-month-day, such as 2027-01-31.")
    dates = _parse_dates(column, cells[cells != ""]).reindex(cells.index)
    return (dates if ":" in value else dates.dt.normalize()), timestamp


def _parse_dates(column: str, cells: pd.Series) -> pd.Series:
    """Parse `cells` with the one date format that fits them all. Cell by cell, 01/02 would be ambiguous."""
    candidates: dict[tuple[datetime, ...], pd.Series] = {}
    with warnings.catch_warnings(action="ignore"):
        sample = cells[:_DATE_SAMPLE_SIZE]
        guesses = (guess_datetime_format(cell, dayfirst=dayfirst) for cell in sample for dayfirst in (False, True))
        # Year-day-month is excluded, since it is not in use.
        date_formats = {"ISO8601", *(guess for guess in guesses if guess and not re.match(r"%Y\W?%d", guess))}
    for date_format in date_formats:
        dates = pd.to_datetime(cells, format=date_format, utc=True, errors="coerce")
        if dates.notna().all():
            candidates[tuple(dates)] = dates
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    problem = "could have the day or the month first" if candidates else "are not all dates in one format"
    raise CuratorError(
        f"The cells of '{column}', such as '{cells.iloc[0]}', {problem}. Write them as 2027-01-31, and add them again."
    )
