"""One recording's segment scores over time, with a panel for each channel."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MultipleLocator

from curator.figures.style import BONAFIDE_COLOUR, SPOOF_COLOUR, escape_text, render_png, style_axes
from curator.types import Floats

_TICK_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200)  # Tick steps that are round clock times.
_SEGMENT_ALPHA = 0.5  # Segments are paler than the regions that are drawn over them.
_MAX_TICKS = 12  # Display limit on the ticks of the time axis.


def _format_time(seconds: float, _tick_index: object = None, *, decimals: int = 0) -> str:
    minutes, second = divmod(round(seconds, decimals), 60)
    hours, minute = divmod(int(minutes), 60)
    second_text = f"{second:0{3 + decimals if decimals else 2}.{decimals}f}"
    return f"{hours}:{minute:02}:{second_text}" if hours else f"{minute}:{second_text}"


def draw_timeline(segments: Floats, regions: Floats, threshold: float, title: str) -> bytes:
    """Return a PNG in which each segment and each region is a bar from `threshold` to its score.

    A row of `segments` or `regions` is a channel, a start, an end and a score. The first region gets a caption.
    """
    channels, duration = np.unique(segments[:, 0]), segments[:, 2].max()
    figure = Figure((10, 1.3 + 1.9 * len(channels)), layout="constrained")
    panels = figure.subplots(len(channels), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, channel in zip(map(style_axes, panels), channels, strict=True):
        for spans, alpha in ((segments, _SEGMENT_ALPHA), (regions[regions[:, 3] <= threshold], 1.0)):
            _, starts, ends, scores = spans[spans[:, 0] == channel].T
            colours = np.where(scores > threshold, BONAFIDE_COLOUR, SPOOF_COLOUR)
            axes.bar(starts, scores - threshold, ends - starts, threshold, align="edge", color=colours, alpha=alpha)
        axes.axhline(threshold, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(y=0.2)
        axes.set_ylabel(f"Channel {channel:.0f}\nCM score" if len(channels) > 1 else "CM score")

    channel, start, end, score = regions[0]
    panels[np.searchsorted(channels, channel)].annotate(
        f"{_format_time(start, decimals=1)} to {_format_time(end, decimals=1)}",
        ((start + end) / 2, min(score, threshold)),
        (0, -3),
        textcoords="offset points",
        ha="center",
        va="top",
    )
    step = next((step for step in _TICK_SECONDS if duration / step <= _MAX_TICKS), _TICK_SECONDS[-1])
    panels[-1].xaxis.set(major_locator=MultipleLocator(step), major_formatter=_format_time)
    panels[-1].set(xlim=(0, duration), xlabel="Time in the recording")
    panels[0].set_title(escape_text(title), loc="left")
    keys = [
        Patch(color=BONAFIDE_COLOUR, alpha=_SEGMENT_ALPHA, label="segment above the threshold"),
        Patch(color=SPOOF_COLOUR, alpha=_SEGMENT_ALPHA, label="segment below it"),
        Patch(color=SPOOF_COLOUR, label="spoofed region"),
    ]
    figure.legend(handles=keys, loc="outside lower right", ncols=len(keys), frameon=False)
    return render_png(figure)
