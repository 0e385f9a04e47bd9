"""Learning curves: EER against the number of labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from curator.figures.style import create_plot, cycle_series_styles, escape_text, render_png

_MAX_TICKS = 8  # Display limit: up to this many label counts each get a tick.


class LearningCurve(NamedTuple):
    """EERs and their intervals are fractions."""

    label_counts: Sequence[int]
    eers: Sequence[float]
    intervals: Sequence[tuple[float, float]]


def plot_curves(axes: Axes, curves: Iterable[LearningCurve], y_label: str) -> None:
    ticks: set[int] = set()
    for (counts, eers, intervals), (colour, marker) in zip(curves, cycle_series_styles(), strict=False):
        axes.plot(counts, 100 * np.array(eers), color=colour, marker=marker, clip_on=False)
        axes.fill_between(counts, *(100 * np.array(intervals).clip(0, 1).T), color=colour, alpha=0.13, linewidth=0)
        ticks.update(counts)
    axes.set(xlabel="Pool trials labelled", ylabel=escape_text(y_label), ylim=(0, None))
    if len(ticks) <= _MAX_TICKS:
        axes.set_xticks(sorted(ticks))


def draw_learning_curves(
    label_counts: Sequence[int],
    curves: Mapping[str, tuple[Sequence[float], Sequence[tuple[float, float]]]],
    y_label: str,
) -> bytes:
    """Return a PNG. Each value of `curves` is the EERs and their intervals, as fractions."""
    figure, axes = create_plot(7.5, 4.6)
    plot_curves(axes, (LearningCurve(label_counts, *curve) for curve in curves.values()), y_label)
    axes.legend(axes.lines, map(escape_text, curves), frameon=False)
    return render_png(figure)
