"""Figures for analysis: several models on one clip, and a whole set by attack."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from curator.explain.evidence import compute_class_attribution
from curator.explain.heatmap import CLASS_COLORS, NYQUIST_KHZ, compute_color_scale, normalize_spectrogram
from curator.explain.values import Explanation
from curator.types import SAMPLE_RATE, Floats

_LINE_STYLES: tuple[dict[str, Any], ...] = (
    {"color": CLASS_COLORS[0], "linestyle": "-", "label": "for spoof"},
    {"color": CLASS_COLORS[1], "linestyle": (0, (3, 1.2)), "label": "for bona fide"},
)
_DIVERGING = LinearSegmentedColormap.from_list("evidence", [CLASS_COLORS[0], "white", CLASS_COLORS[1]])


def _encode_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def draw_comparison(explanations: Mapping[str, Explanation]) -> bytes:
    figure = Figure((11, 1.9 + 2.5 * len(explanations)), layout="constrained")
    heights = [3, *[3, 1.3] * len(explanations)]
    axes = figure.subplots(len(heights), 1, sharex=True, height_ratios=heights)
    first = next(iter(explanations.values()))
    extent = (0, len(first.wave) / SAMPLE_RATE, 0, NYQUIST_KHZ)
    axes[0].imshow(normalize_spectrogram(first).T, "Greys", origin="lower", aspect="auto", extent=extent)
    axes[0].set_title("Spectrogram", loc="left")
    for (name, explanation), map_axes, profile_axes in zip(explanations.items(), axes[1::2], axes[2::2], strict=True):
        attribution = compute_class_attribution(explanation)
        signed_map = (attribution.maps[1] - attribution.maps[0]).T / compute_color_scale(attribution)
        map_axes.imshow(signed_map, _DIVERGING, origin="lower", aspect="auto", extent=extent, vmin=-1, vmax=1)
        map_axes.set_title(f"{name}: score {explanation.score:+.2f}", loc="left")
        for curve, style in zip(attribution.temporal_profile, _LINE_STYLES, strict=True):
            profile_axes.plot(np.linspace(0, extent[1], len(curve)), curve, **style)
        profile_axes.set(yticks=[], ylabel="Average")
    for map_axes in (axes[0], *axes[1::2]):
        map_axes.set_ylabel("kHz")
    axes[-1].set_xlabel("Time (s)")
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return _encode_png(figure)


def draw_summary(groups: list[str], bands: Floats, evidence_in_speech: Floats, time_in_speech: Floats) -> bytes:
    """`bands` is (groups, bands) of mean values; the fractions have one entry for each group."""
    figure = Figure((11, 1.8 + 0.36 * len(groups)), layout="constrained")
    band_axes, speech_axes = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    limit, rows = float(np.abs(bands).max()) or 1.0, np.arange(len(groups))
    extent = (0, NYQUIST_KHZ, len(groups) - 0.5, -0.5)
    image = band_axes.imshow(bands, _DIVERGING, aspect="auto", extent=extent, vmin=-limit, vmax=limit)
    for (row, band), value in np.ndenumerate(bands):
        x, color = (band + 0.5) * NYQUIST_KHZ / bands.shape[1], "white" if abs(value) > 0.7 * limit else "black"
        band_axes.text(x, row, f"{value:+.1f}", ha="center", va="center", size=9, color=color)
    band_axes.set_yticks(rows, groups, parse_math=False)
    band_axes.set(xlabel="Sub-band (kHz)", title="Mean contribution to the score")
    figure.colorbar(image, ax=band_axes, label="for spoof  <  0  <  for bona fide")
    speech_axes.barh(rows, 100 * evidence_in_speech, 0.6, color="#999999", label="of the evidence")
    speech_axes.plot(100 * time_in_speech, rows, "D", color="black", label="of the time")
    speech_axes.set(xlim=(0, 100), xlabel="%", title="Share that lies in speech")
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return _encode_png(figure)
