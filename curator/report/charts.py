"""The report's charts. The browser renders their text and legends, so names in any script need no bundled font."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

from curator.figures.learning_curves import LearningCurve, plot_curves
from curator.figures.style import GREY, MARKER_GLYPHS, create_plot, cycle_series_styles
from curator.metrics.detection import compute_det_curve
from curator.report.scorecard import SetResults
from curator.types import Floats

_CHART_INCHES = 4.8, 3.3  # Small, so that the text stays legible on a phone.
_DET_TICK_PERCENTS = np.array([0.1, 1, 5, 20, 50, 80])
_DET_AXIS_RANGE = 0.0007, 0.9  # Just beyond the outer ticks.
_MAX_CURVES = 4  # Display limit on the sets in the learning-curve chart.
_MIN_DET_RATE = 1e-4  # Keeps the probit of rates 0 and 1 finite, and outside the axis range.


@dataclass(frozen=True)
class Chart:
    svg: bytes
    legend: list[tuple[str, str, str]]
    """The name, colour and marker glyph of each series."""


@dataclass(frozen=True)
class ResultCharts:
    learning: Chart | None
    det: Chart
    det_set: str


def draw_result_charts(sets: Sequence[SetResults]) -> ResultCharts | None:
    """Sets with too few trials are not drawn."""
    if not (sets := [results for results in sets if results.current.is_conclusive]):
        return None
    curves = {
        results.name: LearningCurve(
            [model.label_count for model in results.models],
            [model.evaluation.eer for model in results.models],
            [model.evaluation.eer_interval for model in results.models],
        )
        for results in sets[:_MAX_CURVES]
        if len(results.models) > 1
    }
    models = sets[0].models
    scores = {model.name: model.scores.scores_by_class for model in (models[-1], models[0], models[len(models) // 2])}
    return ResultCharts(_draw_learning_chart(curves) if curves else None, _draw_det_chart(scores), sets[0].name)


def _render_chart(figure: Figure, names: Iterable[str]) -> Chart:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg", metadata={"Creator": None, "Date": None, "Type": None})
    series = zip(names, cycle_series_styles(), strict=False)
    return Chart(buffer.getvalue(), [(name, colour, MARKER_GLYPHS[marker]) for name, (colour, marker) in series])


def _draw_learning_chart(curves: Mapping[str, LearningCurve]) -> Chart:
    figure, axes = create_plot(*_CHART_INCHES)
    plot_curves(axes, curves.values(), "EER (%)")
    return _render_chart(figure, curves)


def _draw_det_chart(scores_by_model: Mapping[str, tuple[Floats, Floats]]) -> Chart:
    """Each value of `scores_by_model` is the bona fide scores and the spoof scores."""
    figure, axes = create_plot(*_CHART_INCHES)
    for scores, (colour, marker) in zip(scores_by_model.values(), cycle_series_styles(), strict=False):
        curve = compute_det_curve(*scores)
        x, y = (ndtri(rate.clip(_MIN_DET_RATE, 1 - _MIN_DET_RATE)) for rate in (curve.false_alarm, curve.miss))
        axes.plot(x, y, color=colour, marker=marker, markevery=[curve.eer_index])
    limits = tuple(ndtri(_DET_AXIS_RANGE))
    axes.plot(limits, limits, color=GREY, linewidth=0.7, linestyle=":")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ndtri(_DET_TICK_PERCENTS / 100), [f"{percent:g}" for percent in _DET_TICK_PERCENTS])
    axes.set(xlim=limits, ylim=limits, xlabel="Spoofs accepted (%)", ylabel="Bona fide rejected (%)")
    return _render_chart(figure, scores_by_model)
