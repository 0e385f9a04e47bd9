"""Accounting for every row that a reader reads."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from curator.progress import format_count, log_info

Row = TypeVar("Row")


@dataclass
class RowCounts:
    """`read` equals `used` plus the sum of `left_out`. A header or a blank line is not a row."""

    read: int = 0
    used: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    """The number of rows for each reason. `first_rows` has the row number of the first, or 0 if it is unknown."""
    first_rows: dict[str, int] = field(default_factory=dict)

    def exclude_row(self, row: int, reason: str, *, was_used: bool = False) -> None:
        self.used -= was_used
        self.left_out[reason] = self.left_out.get(reason, 0) + 1
        self.first_rows.setdefault(reason, row)

    def __add__(self, other: "RowCounts") -> "RowCounts":
        left_out = dict(Counter(self.left_out) + Counter(other.left_out))
        return RowCounts(self.read + other.read, self.used + other.used, left_out, other.first_rows | self.first_rows)

    def log_summary(self, source: object) -> None:
        positions = {reason: f" (first: row {row})" for reason, row in self.first_rows.items() if row}
        reasons = ", ".join(f"{count:,} {reason}{positions.get(reason, '')}" for reason, count in self.left_out.items())
        suffix = f", {sum(self.left_out.values()):,} left out: {reasons}" if reasons else ""
        log_info(f"{source}: {format_count(self.read, 'row')} read, {self.used:,} used{suffix}.")


class CountedRows(list[Row]):
    """The rows that were used, with the counts of their source."""

    def __init__(self, rows: Iterable[Row], counts: RowCounts) -> None:
        super().__init__(rows)
        self.counts, counts.used = counts, len(self)
