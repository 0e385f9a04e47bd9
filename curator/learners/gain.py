"""Whether the latest labels reduced the EER, for `status`, `watch` and the report. No model is loaded."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, Literal, cast

from curator.context import Context
from curator.metrics.intervals import EerChange, Interval
from curator.metrics.validation import EerComparison
from curator.store import lineage
from curator.store.lineage import ComparisonDetails, ModelRecord

# Labels over which the gain is measured: a round of 100, less unusable trials. One wave's gain is too small to measure.
_WINDOW_LABEL_COUNT = 80
_PLATEAU_EER_GAIN = 0.01  # a plateau if the interval excludes a larger EER reduction; a heuristic
_PLATEAU_DECISION_CHANGE_RATE = 0.01  # or if every refit changed a smaller fraction of pool decisions; a heuristic

GainStatus = Literal["worth another round", "cannot tell yet", "plateau", "labels are not helping"]


@dataclass(frozen=True)
class LabellingGain:
    answer: GainStatus
    why: str
    still_paying: bool | None = None


def dump_comparisons(comparisons: list[EerComparison]) -> list[ComparisonDetails]:
    return [cast(ComparisonDetails, asdict(comparison)) for comparison in comparisons]


def read_comparisons(record: ModelRecord) -> list[EerComparison]:
    stored: Any = record.details.get("comparisons", [])
    return [EerComparison(**row | {"change": row["change"] and Interval(*row["change"])}) for row in stored]


def measure_gain(context: Context, excluded_models: Collection[str] = ()) -> LabellingGain:
    """Return the gain up to the latest candidate that `retrain` validated, adopted or not."""
    with context.db.read() as tx:
        records = [record for record in lineage.list_models(tx) if record.name not in excluded_models]
        candidates = [record for record in records if "change" in record.details]
        candidates.sort(key=lambda record: record.details["history"])  # undoing labels restores an earlier candidate
        ancestry = lineage.get_ancestry(tx, candidates[-1].name) if candidates else []
    return compute_lineage_gain(ancestry)


def compute_lineage_gain(ancestry: list[ModelRecord]) -> LabellingGain:
    """Return the gain over the latest labels. `ancestry` is a candidate followed by its ancestors."""
    if not ancestry:
        return LabellingGain("cannot tell yet", "No retraining has been measured.")
    if issue := ancestry[0].details["doubt"]:
        if issue["kind"] == "too few":
            return LabellingGain("cannot tell yet", issue["reason"])
        return LabellingGain("labels are not helping", issue["reason"], False)
    refits, changes, label_count = [], [], 0
    for record, parent in pairwise(ancestry):  # the fewest validated refits that span the window
        if not (change := record.details.get("change")) or label_count >= _WINDOW_LABEL_COUNT:
            break
        refits.append(record)
        changes.append(EerChange(*change))
        label_count = ancestry[0].details["labels"] - parent.details.get("labels", 0)
    if label_count <= 0:
        return LabellingGain("cannot tell yet", "The last retraining had no new labels, or no validation set.")
    standard_error = math.hypot(*(change.standard_error for change in changes))
    total = EerChange(sum(change.estimate for change in changes), standard_error, changes[0].effective_size)
    low, high = total.interval
    set_names = " and ".join(comparison.set for comparison in read_comparisons(refits[0]) if comparison.role != "base")
    reason = f"With the last {label_count:,} labels, on {set_names}, {total.format_interval()}."
    if high < 0:
        return LabellingGain("worth another round", reason, True)
    if low > 0:
        return LabellingGain("labels are not helping", reason, False)
    is_stable = all((record.details["decisions_changed"] or 0) < _PLATEAU_DECISION_CHANGE_RATE for record in refits)
    if label_count >= _WINDOW_LABEL_COUNT and (low > -_PLATEAU_EER_GAIN or is_stable):
        reason += " Hardly any of the pool's decisions changed." if is_stable else ""
        return LabellingGain("plateau", reason, False)
    return LabellingGain("cannot tell yet", reason)
