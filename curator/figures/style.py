"""The colours, axis style and PNG output of all result figures."""

import io
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette. Each colour has its own marker, so that colour is never the only cue.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKER_GLYPHS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "<": "◀", "P": "✚"}
BONAFIDE_COLOUR, SPOOF_COLOUR, GREY = _COLOURS[0], _COLOURS[1], "#8a8f98"


def cycle_series_styles() -> "cycle[tuple[str, str]]":
    """Return an endless iterator of (colour, marker)."""
    return cycle(zip(_COLOURS, MARKER_GLYPHS, strict=True))


def style_axes(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.grid(color="#e6e8eb", linewidth=0.7)
    axes.set_axisbelow(True)
    return axes


def create_plot(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, style_axes(figure.subplots())


def escape_text(text: str) -> str:
    """Escape `text` for Matplotlib, which parses '$' as maths and hides labels that start with '_'."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def render_png(figure: Figure, dpi: int = 130) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
