"""A scatter plot of score against confidence for each estimator, and their risk-coverage curves."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from curator.figures.style import (
    BONAFIDE_COLOUR,
    SPOOF_COLOUR,
    cycle_series_styles,
    escape_text,
    render_png,
    style_axes,
)
from curator.types import BONAFIDE, Bools, Floats, Ints

_MAX_POINTS = 1500  # Display limit on the points of one series.
_MAX_COLUMNS = 3  # Display limit on the panels in one row.


def draw_estimator_comparison(
    scores: Floats,
    classes: Ints,
    is_known: Bools,
    confidences: Mapping[str, Floats],
    risk_coverage: Mapping[str, Sequence[tuple[float, float]]],
) -> bytes:
    panel_count = len(confidences) + 1
    row_count, column_count = math.ceil(panel_count / _MAX_COLUMNS), min(panel_count, _MAX_COLUMNS)
    figure = Figure((4.2 * column_count, 3.5 * row_count + 0.5), layout="constrained")
    panels = [style_axes(figure.add_subplot(row_count, column_count, index + 1)) for index in range(panel_count)]
    for axes, (name, confidence) in zip(panels, confidences.items(), strict=False):
        for known in (False, True):
            for bonafide, colour, marker in ((False, SPOOF_COLOUR, "^"), (True, BONAFIDE_COLOUR, "o")):
                rows = np.flatnonzero((is_known == known) & ((classes == BONAFIDE) == bonafide))
                rows = rows[:: 1 + len(rows) // _MAX_POINTS]
                label = f"{'known' if known else 'unknown'} {'bona fide' if bonafide else 'spoof'}"
                face, edge, alpha = (colour, "black", 0.9) if known else ("none", colour, 0.45)
                points = axes.scatter(scores[rows], confidence[rows], 16, marker=marker, label=label)
                points.set(facecolor=face, edgecolor=edge, linewidth=0.5, alpha=alpha)
        low, high = np.quantile(confidence, 0.01), confidence.max()  # Low outliers would compress the axis.
        axes.set(title=escape_text(name), xlabel="CM score", ylabel="Confidence")
        if high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    axes = panels[-1]
    for (name, curve), (colour, marker) in zip(risk_coverage.items(), cycle_series_styles(), strict=False):
        coverage, risk = 100 * np.array(curve).T
        axes.plot(coverage, risk, color=colour, marker=marker, markevery=8, markersize=4, label=escape_text(name))
    axes.set(title="Risk and coverage", xlabel="Trials answered (%)", ylabel="Errors among them (%)", ylim=(0, None))
    axes.legend(frameon=False, fontsize=8)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False, markerscale=2)
    return render_png(figure, 100)
