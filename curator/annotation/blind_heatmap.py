"""The heatmap that annotators see, and the audio excerpt that they replay.

The heatmap shows where the attribution is large but not which class it favours, so it cannot bias a vote. It is
normalized per clip, so a gold item, on which the model is confident, is indistinguishable from other items.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from PIL.PngImagePlugin import PngInfo

from curator.annotation.clips import join_segments
from curator.explain.evidence import ClassAttribution, find_top_intervals
from curator.explain.heatmap import NYQUIST_KHZ, compute_color_scale, normalize_spectrogram
from curator.explain.raster import Canvas, Palette, convert_to_pixels, look_up_pairs
from curator.explain.values import Explanation
from curator.types import SAMPLE_RATE, Floats, Ints

WIDTH, _MAP_HEIGHT, _BAR_HEIGHT = 1100, 200, 8  # pixels
_LABEL_WIDTH, _LABEL_HEIGHT, _LABEL_SIZE = 38, 14, 12  # pixels
_AMBER, _BACKGROUND = "#FFBE28", "#141414"
_MAX_GREY_LEVEL = 150  # of 255, so that the attribution is visible over the loudest speech; a heuristic
_EVIDENCE_GAMMA = 1.5  # opacity exponent: above 1, weak attribution does not obscure the spectrogram; a heuristic
_LABELLED_KHZ = (2, 4, 6)
_SPANS_KEY = "stretches"  # the PNG text chunk with the marked intervals; stored heatmaps depend on this value


def _blend_colors(opacities: Floats, level_count: int) -> Floats:
    """Return (opacities, levels, 3): amber over the spectrogram's grey."""
    grey = np.linspace(0, _MAX_GREY_LEVEL, level_count)[None, :, None]
    return grey + opacities[:, None, None] * (np.array(ImageColor.getrgb(_AMBER)) - grey)


@cache
def _build_palette() -> tuple[Palette, Ints]:
    """Return the palette, and the table from (attribution, level) to an index into it."""
    colors = [
        np.linspace((0, 0, 0), (255, 255, 255), 40),
        _blend_colors(np.linspace(0.04, 0.32, 8), 14),
        _blend_colors(np.linspace(0.37, 0.72, 8), 10),
        _blend_colors(np.linspace(0.77, 1, 6), 4),
    ]
    palette = Palette(np.concatenate([entries.reshape(-1, 3) for entries in colors]), _BACKGROUND)
    blend = _blend_colors(np.linspace(0, 1, 256) ** _EVIDENCE_GAMMA, 64)
    return palette, palette.find_nearest(blend).repeat(256 // 64, 1)


def draw_blind_heatmap(explanation: Explanation, attribution: ClassAttribution) -> bytes:
    """Return a PNG without margins, so that its time axis matches the player's. Bars mark the top intervals."""
    spectrogram, (palette, table) = normalize_spectrogram(explanation), _build_palette()
    levels = convert_to_pixels(spectrogram, WIDTH, _MAP_HEIGHT)
    magnitude = convert_to_pixels(attribution.maps.sum(0) / compute_color_scale(attribution), WIDTH, _MAP_HEIGHT)
    canvas = Canvas(np.pad(look_up_pairs(table, magnitude, levels), ((0, _BAR_HEIGHT), (0, 0))), palette)
    canvas.fill_box((0, _MAP_HEIGHT, WIDTH, _BAR_HEIGHT), _BACKGROUND)
    for kilohertz in _LABELLED_KHZ:
        y = round(_MAP_HEIGHT * (1 - kilohertz / NYQUIST_KHZ))
        canvas.fill_box((0, y - _LABEL_HEIGHT // 2, _LABEL_WIDTH, _LABEL_HEIGHT), _BACKGROUND)
        canvas.draw_text((4, y), f"{kilohertz} kHz", "white", _LABEL_SIZE)
    duration = len(explanation.wave) / SAMPLE_RATE
    # Weight the attribution by loudness, so that the excerpt does not replay silence.
    intervals = find_top_intervals(ClassAttribution(attribution.maps * spectrogram), duration)
    for start, end in intervals:
        left, right = (round(WIDTH * time / duration) for time in (start, end))
        canvas.fill_box((left, _MAP_HEIGHT + 2, right - left, _BAR_HEIGHT), _AMBER)
    metadata = PngInfo()
    metadata.add_text(_SPANS_KEY, json.dumps(intervals))
    return canvas.encode_png(metadata)


def build_excerpt(wave: Floats, heatmap_path: Path) -> Floats:
    """Concatenate the intervals of `wave` that the blind heatmap marks, each followed by a pause."""
    with Image.open(heatmap_path) as image:
        intervals = json.loads(image.info[_SPANS_KEY])
    return join_segments(wave[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)] for start, end in intervals)
