"""The keyword options that `Workspace.select` and `Workspace.watch` share."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from curator.rounds.filters import PoolFilters
from curator.workspace.base import Names, check_keywords, to_list

_SELECTION_SETTINGS = ("strategy", "estimator", "votes", "known", "audit")


class RoundOptions(TypedDict, total=False):
    """None, or an omitted key, takes the value from the config's `[selection]` section if it has one."""

    strategy: str | None
    """The selection strategy."""
    estimator: str | None
    """The confidence estimator that the strategy reads."""
    seed: int
    """The same seed gives the same picks from the same workspace. Default: 0."""
    votes: int | None
    """Votes required for each trial."""
    known: int | None
    """Gold items to add, in addition to the budget."""
    audit: float | None
    """The fraction of the budget to draw as a random sample."""
    set: Names
    """Pick only from these pool sets."""
    where: Names
    """Pick only trials that meet these conditions, such as `"day >= 2027-01-01"`."""
    max_per: Mapping[str, int] | None
    """The maximum number of trials for each value of a column, such as `{"caller": 3}`."""
    heatmaps: bool
    """Draw a SHAP heatmap for each trial. Default: True."""


def split_round_options(**options: Unpack[RoundOptions]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `[selection]` overrides, and the `seed`, `filters` and `heatmaps` arguments of a round."""
    check_keywords(options, RoundOptions.__optional_keys__)
    sets, conditions = to_list(options.get("set", ())), to_list(options.get("where", ()))
    filters = PoolFilters(sets=sets, where=conditions, max_per=options.get("max_per") or {})
    arguments = {"seed": options.get("seed", 0), "filters": filters, "heatmaps": options.get("heatmaps", True)}
    return {name: options.get(name) for name in _SELECTION_SETTINGS}, arguments
