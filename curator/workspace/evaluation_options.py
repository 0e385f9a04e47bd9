"""The keyword options that `Workspace.evaluate` and `evaluate_scores` share."""

from typing import Any, TypedDict, Unpack

from curator.workspace.base import Location, Names, check_keywords, to_list, to_path


class MetricOptions(TypedDict, total=False):
    """Rates are fractions from 0 to 1."""

    by: Names
    """Columns to break results down by. Default: the set and the attack."""
    by_recording: bool
    """Give each recording one score and one label."""
    false_alarm: float
    """Give the fraction of bona fide speech rejected when this fraction of spoofs is accepted. Default: 0.01."""
    reject_real: float | None
    """Give the fraction of spoofs accepted when this fraction of bona fide speech is rejected."""
    asv_scores: Location | None
    """ASV scores, for min t-DCF."""
    asv_keys: Location | None
    """Their keys, in the ASVspoof 2021 layout."""
    subset: str | None
    """ASVspoof 2021's eval (the default), progress, hidden, or all."""


def normalize_metric_options(**options: Unpack[MetricOptions]) -> dict[str, Any]:
    """Return `options` with `by` as a list, and the locations as paths."""
    check_keywords(options, MetricOptions.__optional_keys__)
    paths = {"asv_scores": to_path(options.get("asv_scores")), "asv_keys": to_path(options.get("asv_keys"))}
    return {**options, **paths, "by": to_list(options.get("by", ()))}
